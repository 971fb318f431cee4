"""Greedy search, for any model that gives logits one position at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Step = Callable[[jax.Array, jax.Array, Any], tuple[jax.Array, Any]]
"""(tokens [batch], their position, cache) to (logits [batch, vocabulary], cache)."""


class TokenRules(NamedTuple):
    end: int
    allowed: np.ndarray  # [vocabulary] bool
    allowed_first: np.ndarray  # the same, for the token that follows the prefix


class _Search(NamedTuple):
    position: jax.Array
    tokens: jax.Array
    ended: jax.Array
    cache: Any


def greedy_search(
    step: Step, cache: Any, prefix: jax.Array, active: jax.Array, rules: TokenRules, max_new_tokens: int
) -> jax.Array:
    """Continues each row of `prefix`, and stops as soon as every `active` row has ended.

    Returns the new tokens, [batch, max_new_tokens], filled out with the end token.
    """
    prefix_length = prefix.shape[1]
    tokens = jnp.pad(prefix, ((0, 0), (0, max_new_tokens)), constant_values=rules.end)

    def unfinished(search: _Search) -> jax.Array:
        return (search.position + 1 < tokens.shape[1]) & ~search.ended.all()

    def extend(search: _Search) -> _Search:
        logits, cache = step(search.tokens[:, search.position], search.position, search.cache)
        position = search.position + 1
        allowed = jnp.where(position == prefix_length, rules.allowed_first, rules.allowed)
        best = jnp.where(allowed, logits, -jnp.inf).argmax(axis=-1)
        settled = search.ended | (position < prefix_length)
        token = jnp.where(settled, search.tokens[:, position], best)
        return _Search(position, search.tokens.at[:, position].set(token), search.ended | (token == rules.end), cache)

    return jax.lax.while_loop(unfinished, extend, _Search(jnp.int32(0), tokens, ~active, cache)).tokens[
        :, prefix_length:
    ]
