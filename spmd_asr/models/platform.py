"""Which kind of device is being compiled for."""

import jax


def on_cpu() -> bool:
    """By the mesh, which is not this process's own when `plan` compiles."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return bool((device.platform if device else jax.default_backend()) == "cpu")
