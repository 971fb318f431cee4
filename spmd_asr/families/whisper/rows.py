"""Utterances to Whisper's rows: a window of audio, and `start language task [notimestamps] text end`."""

import re
from collections.abc import Sequence

import numpy as np

from spmd_asr import settings
from spmd_asr.errors import InputError
from spmd_asr.families.whisper.languages import Languages, language_code
from spmd_asr.families.whisper.vocabulary import Vocabulary
from spmd_asr.input_pipeline.manifest import Utterance
from spmd_asr.input_pipeline.rows import Clip, Measure, Row, RowLimits
from spmd_asr.models.whisper.architecture import SAMPLE_RATE, Architecture

TASKS = ("transcribe", "translate")
EMPTY = "an empty transcript"
TOO_MANY_TOKENS = "more tokens than the decoder has positions"
LATE_TIMESTAMP = "a timestamp past the model's window"

_NO_SPEECH = ("<|nospeech|>", "<|nocaptions|>")
_TIMESTAMP = re.compile(r"<\|(\d{1,9}\.\d+)\|>")
_TIMESTAMP_MILLISECONDS = 20


def spoken_text(transcript: str) -> str:
    return "" if transcript.strip() in _NO_SPEECH else _TIMESTAMP.sub(" ", transcript)


class WhisperRows:
    def __init__(self, vocabulary: Vocabulary, arch: Architecture, targets: settings.Targets) -> None:
        self._vocabulary, self._targets, self._vocab_size = vocabulary, targets, arch.vocab_size
        self.languages = Languages(vocabulary.languages, targets.language_aliases)
        if targets.language:
            self._language_and_task(targets.language, None)
        self._prefix_length = 4 if vocabulary.multilingual else 2
        positions = arch.max_target_positions
        shorter = {bucket for bucket in targets.buckets if self._prefix_length < bucket < positions}
        self.limits = RowLimits(
            SAMPLE_RATE, arch.window_samples, (*sorted(shorter), positions), shared_tokens=self._prefix_length + 1
        )
        rules = (targets.language, targets.task, sorted(self.languages.tokens.items()), targets.empty_text_is_silence)
        self.fingerprint = repr((vocabulary.fingerprint, arch.window_samples, positions, *rules))

    def measure(self, utterance: Utterance) -> Measure:
        language, task = self._language_and_task(utterance.language, utterance.task)
        tokens, text = self.tokens([utterance]), utterance.text.strip()
        untrainable = None
        if not text and not self._targets.empty_text_is_silence:
            untrainable = EMPTY
        elif len(tokens) > self.limits.buckets[-1]:
            untrainable = TOO_MANY_TOKENS
        elif max(tokens) >= self._vocab_size:
            untrainable = LATE_TIMESTAMP
        return Measure(language, task, len(tokens), self._vocabulary.no_timestamps in tokens, untrainable)

    def tokens(self, utterances: Sequence[Utterance]) -> list[int]:
        """The whole row. Several utterances must share language and task, and have no timestamps."""
        first, vocabulary = utterances[0], self._vocabulary
        text = first.text.strip()
        if text in _NO_SPEECH or (not text and self._targets.empty_text_is_silence):
            return [vocabulary.start, vocabulary.no_speech, vocabulary.end]
        prefix = self._prefix(first)[:-1] if _TIMESTAMP.search(text) else self._prefix(first)
        return [*prefix, *(id_ for utterance in utterances for id_ in self._encode(utterance.text)), vocabulary.end]

    def training_row(self, clips: Sequence[Clip], bucket: int) -> Row:
        return self._row(clips, self.tokens([clip.utterance for clip in clips]) if clips else [], bucket)

    def evaluation_row(self, clip: Clip | None, bucket: int, *, with_loss: bool) -> Row:
        tokens = self.tokens([clip.utterance]) if clip and with_loss else []
        prefix = self._prefix(clip.utterance) if clip else [self._vocabulary.start] * self._prefix_length
        row = self._row([clip] if clip else [], tokens if max(tokens, default=0) < self._vocab_size else [], bucket)
        return row | {"prefix": np.array(prefix, np.int32)}

    def _row(self, clips: Sequence[Clip], tokens: Sequence[int], bucket: int) -> Row:
        audio, start = np.zeros(self.limits.max_samples, np.float32), 0
        for clip in clips:
            audio[start : start + len(clip.samples)] = clip.samples
            start += len(clip.samples)
        padded = np.full(bucket, self._vocabulary.end, np.int32)
        padded[: len(tokens)] = tokens
        # The padding is the end token, so only this count tells the two apart.
        return {"audio": audio, "tokens": padded, "loss_count": np.array(max(len(tokens) - 1, 0), np.int32)}

    def _prefix(self, utterance: Utterance) -> list[int]:
        """Built from ids, as the tokenizer's own prefix is state that threads would share."""
        vocabulary = self._vocabulary
        if not vocabulary.multilingual:
            return [vocabulary.start, vocabulary.no_timestamps]
        language, task = self._language_and_task(utterance.language, utterance.task)
        task_token = vocabulary.special(f"<|{task}|>")
        return [vocabulary.start, self.languages.tokens[language], task_token, vocabulary.no_timestamps]

    def _encode(self, text: str) -> list[int]:
        ids = []
        for place, part in enumerate(_TIMESTAMP.split(text)):
            if place % 2:
                milliseconds = round(float(part) * 1000) + _TIMESTAMP_MILLISECONDS // 2
                ids.append(self._vocabulary.first_timestamp + milliseconds // _TIMESTAMP_MILLISECONDS)
            elif part.strip():
                ids += self._vocabulary.encode(" " + part.strip())
        return ids

    def _language_and_task(self, language: str | None, task: str | None) -> tuple[str, str]:
        language, task = language or self._targets.language, task or self._targets.task or TASKS[0]
        if task not in TASKS:
            raise InputError(f"The task {task!r} is unknown. Use {' or '.join(map(repr, TASKS))}.")
        if not self._vocabulary.multilingual:
            if (language_code(language or "en"), task) != ("en", "transcribe"):
                raise InputError(
                    f"This model can only transcribe English, but was asked to {task} {language or 'en'!r}. "
                    "Choose a multilingual model, without .en in its name."
                )
            return "en", task
        if language is None:
            raise InputError("No language is given. Pass --language, or give each row a 'language' column.")
        return self.languages.resolve(language), task
