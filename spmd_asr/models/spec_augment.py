"""SpecAugment's masks (Park et al., 2019), drawn for each row on the device."""

import jax
import jax.numpy as jnp

from spmd_asr import settings
from spmd_asr.models.dropout import Keys, fold


def spec_augment(features: jax.Array, frames: jax.Array, chosen: settings.Augmentation, keys: Keys | None) -> jax.Array:
    """`features` are [batch, frames, bins], of which each row's first `frames` are audio and the rest padding."""
    batch, length, bins = features.shape
    if chosen.time_masks and (own := fold(keys, 0)):
        features = jnp.where(
            _masks(own, length, frames, chosen.time_masks, chosen.time_mask_share)[..., None], 0, features
        )
    if chosen.frequency_masks and (own := fold(keys, 1)):
        bands = _masks(own, bins, jnp.full(batch, bins), chosen.frequency_masks, chosen.frequency_mask_share)
        features = jnp.where(bands[:, None] & (jnp.arange(length) < frames[:, None])[..., None], 0, features)
    return features


def _masks(keys: Keys, size: int, used: jax.Array, count: int, widest_share: float) -> jax.Array:
    """[batch, size]: `count` stretches within each row's first `used`."""
    draws = jax.vmap(lambda key: jax.random.uniform(key, (2, count, 1)))(keys.rows)
    room = used[:, None, None]
    widths = jnp.floor(draws[:, 0] * (jnp.floor(widest_share * room) + 1))
    starts = jnp.floor(draws[:, 1] * (room - widths + 1))
    places = jnp.arange(size)
    return ((places >= starts) & (places < starts + widths)).any(axis=1)
