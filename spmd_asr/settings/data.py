"""What is read, and how it becomes rows."""

import dataclasses
from typing import Literal

from spmd_asr.settings.validation import (
    Count,
    Group,
    Rate,
    Share,
    Text,
)


@dataclasses.dataclass(frozen=True)
class Data(Group):
    """The manifests, and how they are read."""

    train: Text | None = None
    """The training manifest."""
    eval: Text | None = None
    """The manifest that is scored: the validation set of `train`, or the data of `evaluate`."""
    max_unreadable_share: Share = 0.01
    """The share of clips that may be missing or corrupt before the command stops with status 2."""
    read_threads: Count = 8
    """Threads that decode audio."""
    prefetch_batches: Count = 2
    """Batches that wait on the devices."""


@dataclasses.dataclass(frozen=True)
class Targets(Group):
    """What the decoder is taught to write."""

    language: Text | None = None
    """The language of rows that name none: a code, an English name or a locale (`sv`, `Swedish`, `sv-SE`)."""
    task: Literal["transcribe", "translate"] | None = None
    """The task of rows that name none. None is `transcribe`, or in `evaluate` the task that the model was tuned for."""
    language_aliases: dict[Text, Text] = dataclasses.field(default_factory=dict)
    """Lends an existing token to a language that has none: `{'tw': 'sw'}`."""
    empty_text_is_silence: bool = False
    """Train on rows with an empty transcript as no-speech rows. Otherwise they are dropped and counted."""
    buckets: tuple[Count, ...] = (64, 128, 256)
    """Lengths, in tokens, that batches are padded to. The decoder's full length is always added. Each bucket in
    use is compiled once."""
    label_smoothing: Rate = 0.0
    """The share of each target's probability that is spread over the vocabulary, in training only."""


@dataclasses.dataclass(frozen=True)
class Packing(Group):
    """Joining short clips into one row, so that a step sees speech where it would see padding."""

    enabled: bool = True
    """False gives every clip its own row."""
    single_share: Share = 0.25
    """The share of rows that keep a single clip, so that the model still meets short clips followed by silence."""
    max_tokens: Count = 256
    """A packed row stays within this many tokens. A single clip may use the decoder's full length."""
