"""Cross-entropy on token ids."""

import jax
import jax.numpy as jnp


def next_token_loss(
    logits: jax.Array,
    tokens: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    vocab_size: int,
    label_smoothing: float = 0.0,
) -> jax.Array:
    """Each row's loss, summed over `counts` predictions from the position `starts` on.

    `logits` are float32 [batch, length, padded vocabulary], and those at a position predict the next of `tokens`.
    """
    real = jnp.arange(logits.shape[-1]) < vocab_size
    targets = jnp.roll(tokens, -1, axis=1)
    expected = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    if label_smoothing:
        mean = jnp.where(real, logits, 0).sum(axis=-1) / vocab_size
        expected = (1 - label_smoothing) * expected + label_smoothing * mean
    losses = jax.nn.logsumexp(jnp.where(real, logits, -jnp.inf), axis=-1) - expected
    past_start = jnp.arange(tokens.shape[1]) - starts[:, None]
    return jnp.where((past_start >= 0) & (past_start < counts[:, None]), losses, 0).sum(axis=1)
