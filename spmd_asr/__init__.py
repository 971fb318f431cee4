"""Fine-tune speech recognisers with one `jax.jit` program over a device mesh.

The stable interface is the command line, the gin bindings, the files that a run writes and the names in `__all__`.
The modules are internal.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spmd_asr.cli.inspection import inspect_data

__all__ = ["inspect_data"]


def __getattr__(name: str) -> Any:
    """JAX takes seconds to import, and `import spmd_asr` should not wait for it."""
    if name == "inspect_data":
        from spmd_asr.cli.inspection import inspect_data

        return inspect_data
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
