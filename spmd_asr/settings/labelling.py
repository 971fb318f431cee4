"""Which rows `label` keeps."""

import dataclasses
from typing import Literal

from spmd_asr.settings.data import Entry
from spmd_asr.settings.validation import Count, Group, NonNegative, Share


@dataclasses.dataclass(frozen=True)
class Labelling(Group):
    """What `label` reads and keeps. Running it again with other thresholds filters anew, and decodes nothing."""

    data: Entry | None = None
    """The corpus: a path or Hub name, or a dict with fields of `Source`. Of several splits, `train` is the default."""
    text: Literal["given", "hypothesis"] = "given"
    """What becomes the `text` of a row that has a transcript. Rows without one always get the hypothesis."""
    max_wer: NonNegative | None = 50.0
    """Drop rows whose hypothesis differs from the given text by more, in percent of its words, or of its characters in
    a language without spaces. `Evaluation.normalizer` applies."""
    max_cer: NonNegative | None = None
    """The same, in characters for every language."""
    min_confidence: Share | None = None
    """Drop rows where the geometric mean of the hypothesis's token probabilities is lower."""
    save_every: Count = 20
    """Batches between saves, or more where recordings have more windows than this. A kill loses the unsaved ones."""
