"""Which rows `label` keeps."""

import dataclasses
from typing import Literal

from spmd_asr.settings.validation import Count, Group, NonNegative, Share


@dataclasses.dataclass(frozen=True)
class Labelling(Group):
    """What `label` keeps. Running it again with other values here filters anew, and decodes nothing."""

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
    """Batches between saves. A kill costs at most about this many."""
