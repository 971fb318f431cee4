"""Corpus-level word and character error rates."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jiwer

from spmd_asr.scoring.normalizers import Normalizer

_WRITTEN_WITHOUT_SPACES = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})


def error_rates(
    references: Sequence[str], hypotheses: Sequence[str], languages: Sequence[str], normalizer: Normalizer
) -> dict[str, float]:
    """Percentages: all edits over all reference words or characters. Exact rates only collapse white space.

    Where a language has no spaces between words, `cer` counts none: normalisers leave one for each punctuation mark.
    """

    def sides(prepare: Normalizer, spaces: Sequence[str]) -> list[list[str]]:
        return [
            [space.join(prepare(text).split()) for text, space in zip(texts, spaces, strict=True)]
            for texts in (references, hypotheses)
        ]

    spaced, as_written = [" "] * len(languages), ["" if code in _WRITTEN_WITHOUT_SPACES else " " for code in languages]
    return {
        "wer": _rate(jiwer.process_words, *sides(normalizer, spaced)),
        "cer": _rate(jiwer.process_characters, *sides(normalizer, as_written)),
        "exact_wer": _rate(jiwer.process_words, *sides(str, spaced)),
        "exact_cer": _rate(jiwer.process_characters, *sides(str, spaced)),
    }


def headline_metric(languages: Counter[str]) -> str:
    """`cer` if most rows are in a language whose words are not spaced, and else `wer`."""
    unspaced = sum(count for language, count in languages.items() if language in _WRITTEN_WITHOUT_SPACES)
    return "cer" if 2 * unspaced > languages.total() else "wer"


def _rate(align: Callable[..., Any], references: list[str], hypotheses: list[str]) -> float:
    counts = align(references, hypotheses)
    length = counts.hits + counts.substitutions + counts.deletions
    return float(100 * (counts.substitutions + counts.deletions + counts.insertions) / max(length, 1))
