"""A checkpoint's tokenizer: plain text in and out, and its special tokens by name."""

import functools
import hashlib
import itertools
import json
import random
import re
from collections.abc import Iterable
from typing import Any

import tokenizers

from spmd_asr.errors import InputError
from spmd_asr.families.whisper.bpe_dropout import DroppingEncoder
from spmd_asr.models.files import GENERATION_CONFIG, ModelFiles

_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")
_MOST_WORDS_REMEMBERED = 1_000_000
_FIRST_MULTILINGUAL_SIZE = 51865


class Vocabulary:
    def __init__(self, files: ModelFiles, size: int) -> None:
        self._name = files.name
        definition = _tokenizer_definition(files)
        self._special = {token["content"]: token["id"] for token in definition["added_tokens"]}
        # Without its added tokens, the tokenizer reads a literal "<|endoftext|>" as the text that it is.
        bare: dict[str, Any] = {"added_tokens": [], "post_processor": None, "truncation": None, "padding": None}
        plain = definition | bare
        serialised = json.dumps(plain | {"model": definition["model"] | {"dropout": None}})
        self._tokenizer = tokenizers.Tokenizer.from_str(serialised)
        splitter = definition.get("pre_tokenizer") or {}
        self._splits_at_spaces = splitter.get("type") == "ByteLevel" and splitter.get("use_regex", True)
        self._word_lengths: dict[str, int] = {}

        self.end = self.special("<|endoftext|>")
        self.start = self.special("<|startoftranscript|>")
        self.no_timestamps = self.special("<|notimestamps|>")
        self.first_timestamp = self.no_timestamps + 1  # older tokenizers do not list the timestamps
        self.no_speech = self.special("<|nospeech|>" if "<|nospeech|>" in self._special else "<|nocaptions|>")
        if self.no_timestamps >= size or max(self._special.values()) >= size:
            raise InputError(
                f"The tokenizer of {files.name} has ids up to {max(self._special.values())}, but the model has only "
                f"{size} tokens. Use the model's own tokenizer."
            )

        generation = files.json(GENERATION_CONFIG)
        # English-only tokenizers list language tokens too, but their models never saw them.
        self.multilingual: bool = generation.get("is_multilingual", size != _FIRST_MULTILINGUAL_SIZE - 1)
        tokens = self._special | generation.get("lang_to_id", {})  # an export lists its aliases there
        self.languages = {match[1]: id_ for token, id_ in tokens.items() if (match := _LANGUAGE_TOKEN.fullmatch(token))}
        self.fingerprint = hashlib.sha256(repr((serialised, self._special, self.multilingual)).encode()).hexdigest()

    def special(self, token: str) -> int:
        if token not in self._special:
            raise InputError(f"The tokenizer of {self._name} has no {token}. Set Model.tokenizer to a Whisper's.")
        return int(self._special[token])

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def lengths(self, texts: list[str]) -> list[int]:
        """The tokens in each text, which starts with a space. No token spans words, so each word is encoded once."""
        known = self._word_lengths if len(self._word_lengths) < _MOST_WORDS_REMEMBERED else {}
        words = [
            text[1:].split(" ") if self._splits_at_spaces and text.isprintable() and "  " not in text else [text[1:]]
            for text in texts
        ]
        new = list(set(itertools.chain.from_iterable(words)).difference(known))
        encoded = self._tokenizer.encode_batch_fast([word and " " + word for word in new], add_special_tokens=False)
        known.update(zip(new, map(len, encoded), strict=True))
        self._word_lengths = known
        return [sum(map(known.__getitem__, own)) for own in words]

    def encode_dropping(self, rate: float, draw: random.Random, text: str) -> list[int]:
        words = (word for word, _ in self._tokenizer.pre_tokenizer.pre_tokenize_str(text))
        return self._dropping.encode(words, rate, draw)

    def spell(self, id_: int) -> str:
        if id_ >= self.first_timestamp:
            return f"<|{(id_ - self.first_timestamp) / 50:.2f}|>"
        named = [token for token, special in self._special.items() if special == id_]
        return named[0] if named else str(self._tokenizer.decode([id_]))

    @functools.cached_property
    def _dropping(self) -> DroppingEncoder:
        model = json.loads(self._tokenizer.to_str())["model"]
        return DroppingEncoder(model["vocab"], model["merges"])

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._tokenizer.decode([id_ for id_ in ids if id_ < self.end]))


def _tokenizer_definition(files: ModelFiles) -> dict[str, Any]:
    if "tokenizer.json" in files.paths:
        definition = files.json("tokenizer.json")
        if not {"model", "added_tokens"} <= definition.keys():
            raise InputError(f"{files.paths['tokenizer.json']} is not a tokenizer. Download the model again.")
        return definition
    if not {"vocab.json", "merges.txt"} <= files.paths.keys():
        raise InputError(
            f"{files.name} has no tokenizer. Name a model that has the right one, as in "
            "Model.tokenizer = 'openai/whisper-small'."
        )
    from transformers import WhisperTokenizer  # slow to import, and needed for this older layout alone

    tokenizer = WhisperTokenizer.from_pretrained(files.paths["vocab.json"].parent)
    return dict(json.loads(tokenizer.backend_tokenizer.to_str()))
