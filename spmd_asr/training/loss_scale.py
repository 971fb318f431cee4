"""Dynamic loss scaling, which keeps float16 gradients from rounding to zero."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

LOWEST = 1.0
_INITIAL, _HIGHEST = 2.0**15, 2.0**24
_GROWTH_INTERVAL = 2000


class LossScale(NamedTuple):
    """Part of the state under every dtype, so that a run can resume under another."""

    scale: jax.Array
    steady_steps: jax.Array

    @classmethod
    def initial(cls) -> Self:
        return cls(jnp.float32(_INITIAL), jnp.int32(0))

    def after(self, finite: jax.Array) -> "LossScale":
        """Halved by an overflow, and doubled by a long run without one."""
        steady = jnp.where(finite, self.steady_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(steady >= _GROWTH_INTERVAL, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(self.scale * factor, LOWEST, _HIGHEST), steady % _GROWTH_INTERVAL)
