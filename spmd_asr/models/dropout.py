"""Dropout whose masks depend on the step and the row, and never on the mesh or the micro-batch."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp


class Keys(NamedTuple):
    """Random keys for one place in the network. Evaluation passes None in its stead."""

    rows: jax.Array  # [batch]
    shared: jax.Array  # one key for decisions that hold for all rows

    @classmethod
    def for_rows(cls, step_key: jax.Array, rows: jax.Array) -> Self:
        """`rows` are positions in the global batch."""
        per_row, shared = jax.random.split(step_key)
        return cls(jax.vmap(jax.random.fold_in, (None, 0))(per_row, rows), shared)


def fold(keys: Keys | None, place: int | jax.Array) -> Keys | None:
    """Independent keys for the numbered place below this one."""
    if keys is None:
        return None
    return Keys(jax.vmap(jax.random.fold_in, (0, None))(keys.rows, place), jax.random.fold_in(keys.shared, place))


def dropout(x: jax.Array, rate: float, keys: Keys | None) -> jax.Array:
    """`x` is [batch, ...]."""
    if keys is None or rate == 0:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys.rows)
    return jnp.where(keep, x / (1 - rate), 0)


def layer_drop(before: jax.Array, after: jax.Array, rate: float, keys: Keys | None) -> jax.Array:
    """A layer's output, or with chance `rate` its input."""
    if keys is None or rate == 0:
        return after
    return jnp.where(jax.random.bernoulli(keys.shared, rate), before, after)
