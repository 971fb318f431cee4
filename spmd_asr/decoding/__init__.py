"""Search for the most likely tokens, under `jax.jit`."""
