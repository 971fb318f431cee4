"""The characters of a CTC head, as `Wav2Vec2CTCTokenizer` stores them."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

from spmd_asr import settings
from spmd_asr.errors import InputError
from spmd_asr.models.files import ModelFiles

VOCABULARY = "vocab.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of Persian, Sinhala and Malayalam
_USUAL_TOKENS = {
    "pad_token": "<pad>",
    "unk_token": "<unk>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "word_delimiter_token": "|",
}


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    ids: Mapping[str, int]
    tokens: Mapping[str, str | None]  # those with a role, by their keys in the tokenizer's config
    writes_lower_case: bool = False  # although its letters are capitals

    @classmethod
    def read(cls, files: ModelFiles, ids: Any) -> Self:
        """`ids` is the content of the model's `vocab.json`, or one language's part of it."""
        config = files.json(TOKENIZER_CONFIG) | files.json("special_tokens_map.json")
        if config.get("tokenizer_class") not in (None, "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer"):
            raise InputError(
                f"{files.name} has a {config['tokenizer_class']}, and only tokenizers of characters are supported. "
                "Choose another model, or train a new head with Ctc.new_head = True."
            )
        given = {role: config.get(role, usual) for role, usual in _USUAL_TOKENS.items()}
        tokens = {role: token.get("content") if isinstance(token, dict) else token for role, token in given.items()}
        if not all(type(id_) is int and id_ >= 0 for id_ in ids.values()) or len(set(ids.values())) < len(ids):
            raise InputError(f"{files.paths[VOCABULARY]} must give each token a number of its own. Correct it.")
        if tokens["pad_token"] not in ids:
            raise InputError(
                f"{files.paths[VOCABULARY]} lacks {tokens['pad_token']!r}, the pad token that is CTC's blank. Add it, "
                f"or name another as pad_token in {TOKENIZER_CONFIG}."
            )
        return cls(ids, tokens, bool(config.get("do_lower_case")))

    @classmethod
    def of_texts(cls, texts: Iterable[str], ctc: settings.Ctc) -> Self:
        """In the order of their code points, which does not depend on that of the rows."""
        characters: set[str] = set()
        for text in texts:
            characters.update(text)
        special = [ctc.blank_token, ctc.unknown_token, ctc.word_delimiter]
        letters = sorted(one for one in characters - {" ", *special} if one.isprintable() or one in _JOINERS)
        if not letters:
            raise InputError("The training data has no text to build a vocabulary from. Give it transcripts.")
        roles = dict(zip(("pad_token", "unk_token", "word_delimiter_token"), special, strict=True))
        return cls({token: id_ for id_, token in enumerate(special + letters)}, dict.fromkeys(_USUAL_TOKENS) | roles)

    @property
    def size(self) -> int:
        return max(self.ids.values()) + 1

    @property
    def blank(self) -> int:
        return self.ids[self.tokens["pad_token"] or ""]

    @property
    def unknown(self) -> int | None:
        return self.ids.get(self.tokens["unk_token"] or "")

    @functools.cached_property
    def characters(self) -> dict[str, int]:
        """The ids that text can have. The space has the delimiter's, if there is one."""
        found = {token: id_ for token, id_ in self.ids.items() if len(token) == 1 and token not in self.tokens.values()}
        delimiter = self.ids.get(self.tokens["word_delimiter_token"] or "")
        return found if delimiter is None else found | {" ": delimiter}

    def spellings(self, size: int) -> list[str]:
        """What each of a head's `size` outputs writes: nothing for the blank, and a space for the delimiter."""
        silent = dict.fromkeys((self.tokens[role] for role in ("pad_token", "bos_token", "eos_token")), "")
        special = silent | {self.tokens["word_delimiter_token"]: " "}
        written = {id_: special.get(token, token) for token, id_ in self.ids.items()}
        spelt = [written.get(id_, "") for id_ in range(size)]
        return [text.lower() for text in spelt] if self.writes_lower_case else spelt
