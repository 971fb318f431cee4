"""Word and character errors, counted for each example so that any part of a corpus can be summed."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jiwer
import numpy as np

from spmd_asr.scoring.normalizers import Normalizer
from spmd_asr.scoring.outcome import Edit

_WRITTEN_WITHOUT_SPACES = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})
_KINDS = ("substitute", "delete", "insert")


class Errors(NamedTuple):
    """Each is [examples]."""

    substitutions: np.ndarray
    deletions: np.ndarray
    insertions: np.ndarray
    length: np.ndarray  # of the reference

    @property
    def total(self) -> np.ndarray:
        return np.asarray(self.substitutions + self.deletions + self.insertions)

    @property
    def rate(self) -> float:
        """In percent: all edits over all reference words or characters."""
        return float(100 * self.total.sum() / max(self.length.sum(), 1))

    def of(self, examples: np.ndarray) -> "Errors":
        return Errors(*(counts[examples] for counts in self))


def count_errors(
    references: Sequence[str],
    hypotheses: Sequence[str],
    languages: Sequence[str],
    normalizer: Normalizer,
    *,
    exact: bool = True,
) -> dict[str, Errors]:
    """By metric. Exact ones only collapse white space.

    Where a language has no spaces between words, `cer` counts none: normalisers leave one for each punctuation mark.
    """
    words = [[" ".join(normalizer(text).split()) for text in texts] for texts in (references, hypotheses)]
    written = [list(map(_as_written, texts, languages)) for texts in words]
    errors = {"wer": _count(jiwer.process_words, *words), "cer": _count(jiwer.process_characters, *written)}
    if exact:
        typed = [[" ".join(text.split()) for text in texts] for texts in (references, hypotheses)]
        errors["exact_wer"] = _count(jiwer.process_words, *typed)
        errors["exact_cer"] = _count(jiwer.process_characters, *typed)
    return errors


def edits(reference: str, hypothesis: str, language: str, normalizer: Normalizer) -> list[Edit]:
    space = " " if is_spaced(language) else ""
    align: Callable[..., Any] = jiwer.process_words if space else jiwer.process_characters
    aligned = align(*([_as_written(" ".join(normalizer(text).split()), language)] for text in (reference, hypothesis)))
    (wanted,), (written,), (chunks,) = aligned.references, aligned.hypotheses, aligned.alignments
    return [
        Edit(
            chunk.type,
            space.join(wanted[chunk.ref_start_idx : chunk.ref_end_idx]),
            space.join(written[chunk.hyp_start_idx : chunk.hyp_end_idx]),
        )
        for chunk in chunks
    ]


def is_spaced(language: str) -> bool:
    return language not in _WRITTEN_WITHOUT_SPACES


def headline_metric(languages: Counter[str]) -> str:
    """`cer` if most rows are in a language whose words are not spaced, and else `wer`."""
    unspaced = sum(count for language, count in languages.items() if not is_spaced(language))
    return "cer" if 2 * unspaced > languages.total() else "wer"


def _as_written(text: str, language: str) -> str:
    return text if is_spaced(language) else text.replace(" ", "")


def _count(align: Callable[..., Any], references: list[str], hypotheses: list[str]) -> Errors:
    counts = np.zeros((4, len(references)), np.int64)
    for example, chunks in enumerate(align(references, hypotheses).alignments if references else ()):
        for chunk in chunks:
            wanted = chunk.ref_end_idx - chunk.ref_start_idx
            counts[3, example] += wanted
            if chunk.type in _KINDS:
                counts[_KINDS.index(chunk.type), example] += wanted or chunk.hyp_end_idx - chunk.hyp_start_idx
    return Errors(*counts)
