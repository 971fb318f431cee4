"""Attention in plain JAX. It holds the scores of one head at a time, and recomputes them for the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

_RESULT = "xla_attention"
keeps_results = jax.checkpoint_policies.save_only_these_names(_RESULT)

PerHead = jax.Array | None

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    counts: PerHead,
    head_keys: PerHead,
    *,
    causal: bool,
    rate: float,
) -> jax.Array:
    """`counts` of real keys, and `head_keys` for dropout at `rate`, are [batch, heads], or None for none."""
    return _attention(causal, rate, query, key, value, counts, head_keys)


def attend_cached(query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array | None) -> jax.Array:
    """Attention for the one query of a decoding step. `visible` marks the cache positions that are filled."""
    weights = jax.nn.softmax(_product("bhqd,bhkd->bhqk", query, key), where=visible)
    return _product("bhqk,bhkd->bhqd", weights.astype(value.dtype), value).astype(value.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(
    causal: bool, rate: float, query: jax.Array, key: jax.Array, value: jax.Array, counts: PerHead, head_keys: PerHead
) -> jax.Array:
    return _forward(causal, rate, query, key, value, counts, head_keys)[0]


def _forward(
    causal: bool, rate: float, query: jax.Array, key: jax.Array, value: jax.Array, counts: PerHead, head_keys: PerHead
) -> tuple[jax.Array, tuple[Any, ...]]:
    def one_head(q: jax.Array, k: jax.Array, v: jax.Array, count: PerHead, head_key: PerHead) -> tuple[jax.Array, ...]:
        scores = _scores(q, k, count, causal)
        peak = scores.max(axis=-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(axis=-1, keepdims=True)
        output = _product("qk,kd->qd", _dropper(weights.shape, rate, head_key)(weights).astype(v.dtype), v) / total
        return output.astype(v.dtype), (peak + jnp.log(total))[:, 0]

    output, log_total = checkpoint_name(_over_heads(one_head, query, key, value, counts, head_keys), _RESULT)
    return output, (query, key, value, counts, head_keys, output, log_total)


def _backward(causal: bool, rate: float, residuals: tuple[Any, ...], d_output: jax.Array) -> tuple[Any, ...]:
    def one_head(
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        count: PerHead,
        head_key: PerHead,
        output: jax.Array,
        log_total: jax.Array,
        d_out: jax.Array,
    ) -> tuple[jax.Array, ...]:
        weights = jnp.exp(_scores(q, k, count, causal) - log_total[:, None])
        drop = _dropper(weights.shape, rate, head_key)
        d_weights = drop(_product("qd,kd->qk", d_out, v))
        # The softmax gradient needs sum(weights * d_weights) over keys, which equals this far shorter sum.
        mean = (d_out.astype(jnp.float32) * output).sum(axis=-1, keepdims=True)
        d_scores = (weights * (d_weights - mean)).astype(q.dtype)
        d_q = _product("qk,kd->qd", d_scores, k)
        d_k = _product("qk,qd->kd", d_scores, q)
        d_v = _product("qk,qd->kd", drop(weights).astype(v.dtype), d_out)
        return tuple(gradient.astype(q.dtype) for gradient in (d_q, d_k, d_v))

    return (*_over_heads(one_head, *residuals, d_output), None, None)


_attention.defvjp(_forward, _backward)


def _scores(q: jax.Array, k: jax.Array, count: PerHead, causal: bool) -> jax.Array:
    scores = _product("qd,kd->qk", q, k)
    if count is not None:
        scores = jnp.where(jnp.arange(len(k)) < count, scores, -jnp.inf)
    return jnp.where(jnp.tri(len(q), len(k), dtype=bool), scores, -jnp.inf) if causal else scores


def _dropper(shape: tuple[int, ...], rate: float, head_key: PerHead) -> Callable[[jax.Array], jax.Array]:
    if head_key is None:
        return lambda weights: weights
    kept = jax.random.bernoulli(head_key, 1 - rate, shape)
    return lambda weights: jnp.where(kept, weights / (1 - rate), 0)


def _over_heads(one_head: Callable[..., Any], *arrays: jax.Array | None) -> Any:
    """Maps over the leading [batch, heads]. A CPU takes one row at a time, and an accelerator all rows at once."""
    batch, heads = jax.tree.leaves(arrays)[0].shape[:2]

    def row_by_row(*arrays: jax.Array | None) -> Any:
        flat = jax.tree.map(lambda x: x.reshape(batch * heads, *x.shape[2:]), arrays)
        results = jax.lax.map(lambda parts: one_head(*parts), flat)
        return jax.tree.map(lambda x: x.reshape(batch, heads, *x.shape[1:]), results)

    def rows_together(*arrays: jax.Array | None) -> Any:
        heads_first = jax.tree.map(lambda x: x.swapaxes(0, 1), arrays)
        results = jax.lax.map(lambda parts: jax.vmap(one_head)(*parts), heads_first)
        return jax.tree.map(lambda x: x.swapaxes(0, 1), results)

    return jax.lax.platform_dependent(*arrays, cpu=row_by_row, default=rows_together)
