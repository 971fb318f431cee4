"""Fine-tune speech recognisers with one `jax.jit` program over a device mesh.

The stable interface is the command line, the gin bindings and the files that a run writes. The modules are internal.
"""

__all__: list[str] = []
