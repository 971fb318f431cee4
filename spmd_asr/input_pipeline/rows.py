"""What the pipeline needs from a model family, so that it knows no model itself."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from spmd_asr.input_pipeline.manifest import Utterance

Row = dict[str, np.ndarray]
"""One row of a batch. Its `loss_count` is the number of terms that it adds to the loss: 0 for padding."""


class Clip(NamedTuple):
    utterance: Utterance
    samples: np.ndarray


class Measure(NamedTuple):
    """An utterance as a family sees it, judged without its audio."""

    language: str
    task: str
    tokens: int  # the length of a row that holds it alone
    packable: bool
    untrainable: str | None  # why training must drop it


@dataclasses.dataclass(frozen=True)
class RowLimits:
    sample_rate: int
    max_samples: int
    buckets: tuple[int, ...]  # ascending token lengths
    shared_tokens: int  # tokens that a row needs once, however many clips it holds

    def bucket_for(self, tokens: int) -> int:
        return next(bucket for bucket in self.buckets if bucket >= tokens)


class RowFormat(Protocol):
    @property
    def limits(self) -> RowLimits: ...

    @property
    def fingerprint(self) -> str:
        """Changes whenever `measure` could answer differently."""
        ...

    def measure(self, utterance: Utterance) -> Measure:
        """Raises InputError for a language or task that the model cannot serve."""
        ...

    def training_row(self, clips: Sequence[Clip], bucket: int) -> Row:
        """Joins the clips. With none, a padding row."""
        ...

    def evaluation_row(self, clip: Clip | None, bucket: int, *, with_loss: bool) -> Row: ...
