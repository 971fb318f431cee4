"""cuDNN's flash attention, for NVIDIA GPUs."""

from typing import Any

import jax
import jax.extend


def attend(query: jax.Array, key: jax.Array, value: jax.Array, *, causal: bool) -> jax.Array:
    length_first = (array.swapaxes(1, 2) for array in (query, key, value))
    mixed = jax.nn.dot_product_attention(*length_first, scale=1.0, is_causal=causal, implementation="cudnn")
    return mixed.swapaxes(1, 2)


def keeps_results(primitive: jax.extend.core.Primitive, *_: Any, **__: Any) -> bool:
    """By primitive: the backward pass also needs the softmax statistics, which JAX gives no way to name."""
    return primitive.name.startswith("dot_product_attention_fwd")
