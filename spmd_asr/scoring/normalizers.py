"""Text normalisers, applied alike to references and hypotheses."""

import re
import unicodedata
from collections.abc import Callable, Mapping

from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

Normalizer = Callable[[str], str]

# Apostrophes become one kind; a soft hyphen, zero-width space, word joiner or direction mark is not text.
_TYPOGRAPHY = str.maketrans("’‘ʼ", "'''", "\u00ad\u200b\u200e\u200f\u2060\ufeff")
_OUTER_APOSTROPHES = re.compile(r"(?<!\S)['’]+|['’]+(?!\S)")


def normalize(text: str) -> str:
    """Lower case in NFC, without punctuation or symbols. Combining marks and apostrophes inside words stay."""
    return without_punctuation(
        unicodedata.normalize("NFC", unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY).lower())
    )


def without_punctuation(text: str) -> str:
    text = "".join(" " if char not in "'’" and unicodedata.category(char)[0] in "PS" else char for char in text)
    return " ".join(_OUTER_APOSTROPHES.sub("", text).split())


def make_normalizer(name: str, english_spellings: Mapping[str, str]) -> Normalizer:
    """`english_spellings` is a Whisper's `normalizer.json`, which maps British spellings to American ones."""
    normalizers: dict[str, Callable[[], Normalizer]] = {
        "default": lambda: normalize,
        "basic": BasicTextNormalizer,
        "english": lambda: EnglishTextNormalizer(english_spellings),
    }
    return normalizers[name]()
