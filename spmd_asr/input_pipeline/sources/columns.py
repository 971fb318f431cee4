"""Finds our columns among a corpus's own, and makes an utterance of a row."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from spmd_asr import settings
from spmd_asr.errors import InputError, did_you_mean
from spmd_asr.input_pipeline.containers import COMMAND
from spmd_asr.input_pipeline.sources import values
from spmd_asr.input_pipeline.sources.reader import Embedded, RawRow
from spmd_asr.input_pipeline.utterance import Utterance

# Our own name wins. Among the others, two for `audio` or `text` are an error, and elsewhere the earlier one wins.
USUAL_NAMES = {
    "audio": (
        *("audio_filepath", "audio_path", "audio_file", "audio_filename", "audio_file_name", "wav", "wav_path"),
        *("wav_file", "wav_filename", "path", "file_path", "filepath", "file_name", "filename", "file"),
    ),
    "audio_part": (),
    "text": ("sentence", "transcription", "transcript", "txt", "wrd"),
    "id": ("utterance_id", "utt_id", "key"),
    "offset": (),
    "duration": (),
    "end": (),
    "channel": (),
    "speaker": ("speaker_id", "client_id", "spk_id", "spk"),
    "language": ("locale", "lang"),
    "task": (),
    "previous_text": ("prev_text", "prev"),
    "segments": (),
}
_SPANS = (("start", "end"), ("start_time", "end_time"), ("offset", "end"))
# Read again from a manifest of ours, these would be taken for the audio, the text or a place in the audio.
_NEVER_OWN = {*USUAL_NAMES, *USUAL_NAMES["audio"], *USUAL_NAMES["text"], *(name for span in _SPANS for name in span)}


class _Layout(NamedTuple):
    """The corpus's own name for each of our columns."""

    audio: str
    audio_part: str | None
    text: str | None
    id: str | None
    offset: str | None
    duration: str | None
    end: str | None
    channel: str | None
    speaker: str | None
    language: str | None
    task: str | None
    previous_text: str | None
    segments: str | None
    twins: tuple[tuple[str, str], ...]  # names that differ only in spelling, whose values must agree


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """`File Name`, `fileName` and `file-name` are all `file_name`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip().strip("\ufeff")).lower()


def names_for(column: str, chosen: Mapping[str, str | None]) -> tuple[str, ...]:
    """The plain names that `column` may have, given `Source.columns`."""
    if column in chosen:
        return (plain(name),) if (name := chosen[column]) else ()
    taken = {plain(name) for name in chosen.values() if name}
    return tuple(name for name in (column, *USUAL_NAMES[column]) if name not in taken)


def time_names(chosen: Mapping[str, str | None]) -> set[str]:
    usual = {name for span in _SPANS for name in span}
    return usual.union(*(names_for(column, chosen) for column in ("offset", "duration", "end")))


def own_columns(row: Mapping[str, Any]) -> str | None:
    """The row's other texts, numbers and truth values, each as it was typed, in a JSON object."""
    own = {}
    for name, value in row.items():
        if isinstance(name, str) and value is not None and plain(name) not in _NEVER_OWN:
            with contextlib.suppress(ValueError):
                own[name] = json.dumps(value) if isinstance(value, bool | float) else values.string(value, name)
    return json.dumps(own) if own else None


class Columns:
    def __init__(self, source: settings.Source) -> None:
        for column in source.columns.keys() - USUAL_NAMES.keys():
            raise InputError(
                f"Source.columns has the key '{column}'.{did_you_mean(column, USUAL_NAMES)} Its keys are our names "
                f"({', '.join(USUAL_NAMES)}), and its values the corpus's, as in {{'text': 'sentence'}}."
            )
        self._source = source
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._seen: set[str] = set()

    def utterance(self, row: Mapping[str, Any], raw: RawRow) -> Utterance:
        """Its `audio` is as written, and its `id` empty if the row has none. Raises ValueError."""
        layout = self._layouts.get(tuple(row)) or self._add_layout(row)
        audio, part, text, id_, offset, duration, end, channel, speaker, language, task, previous, segments, _ = layout
        for name, twin in layout.twins:
            if row[name] != row[twin]:
                raise ValueError(f"the column '{name}' has two values, the other under '{twin}'. Remove one.")
        string, seconds = values.string, values.seconds
        utterance = Utterance(string(row[id_], id_).strip() if id_ else "", "", "", raw.line, raw.file)
        clip = row[audio]
        if part and (place := string(row[part], part)):
            clip = values.Command(clip) if place == COMMAND else Embedded(string(clip, audio), place)
        self._set_audio(utterance, clip, audio)
        if segments:
            utterance.segments = values.segments(row[segments], segments)
        if text and row[text] is not None:
            utterance.text = string(row[text], text)
        elif not (utterance.segments or self._source.optional_text):
            raise ValueError(f"the column '{text or segments}' is null or empty. Give a transcript, or remove the row.")
        if utterance.segments and not utterance.text.strip():
            utterance.text = " ".join(segment.text for segment in utterance.segments if segment.text)
        if offset:
            utterance.offset = seconds(row[offset], offset) or 0.0
        if duration:
            utterance.duration = values.duration(row[duration], duration)
        if end and (last := seconds(row[end], end)) is not None:
            if last < utterance.offset:
                raise ValueError(f"'{end}' is {last} s, before the start at {utterance.offset} s. Correct the times.")
            utterance.duration = round(last - utterance.offset, 9)
        if channel:
            utterance.channel = _channel(row[channel], channel)
        if speaker:
            utterance.speaker = string(row[speaker], speaker).strip() or None
        if previous:
            utterance.previous_text = string(row[previous], previous) or None
        utterance.language = (language and string(row[language], language).strip()) or self._source.language
        utterance.task = (task and string(row[task], task).strip().lower()) or self._source.task
        return utterance

    def _set_audio(self, utterance: Utterance, value: Any, column: str) -> None:
        if type(value) is Embedded:
            if value.part == COMMAND:
                raise ValueError(f"a clip cannot be named '{COMMAND}'. Rename it.")
            utterance.audio, utterance.part, utterance.data = value.container, value.part, value.data
            utterance.id = utterance.id or value.name or f"{value.container}#{value.part}"
        elif type(value) is values.Command:
            if not self._source.run_commands:
                raise ValueError(
                    f"its audio comes from the shell command `{value.line:.200}`, and data may not run code. "
                    "If you trust this corpus, set Source.run_commands=True. Otherwise give it audio files."
                )
            utterance.audio, utterance.part = values.string(value.line, column), COMMAND
        else:
            utterance.audio = path = values.string(value, column).strip()
            if not path or "\0" in path:
                found = "null" if value is None else "no path" if path else "empty"
                raise ValueError(f"'{column}' is {found}. Give the path of a file, relative to the manifest.")

    def _add_layout(self, row: Mapping[str, Any]) -> _Layout:
        chosen = self._source.columns
        spellings: dict[str, list[str]] = {}
        for name in row:
            spellings.setdefault(plain(str(name)), []).append(name)
        found = {column: [name for name in names_for(column, chosen) if name in spellings] for column in USUAL_NAMES}
        # Beside the clip itself, a path or a place in a recording only tells where the clip once came from.
        embedded = [name for name, (own, *_) in spellings.items() if type(row[own]) is Embedded]
        if embedded and "audio" not in chosen:
            found["audio"] = ["audio"] if "audio" in embedded else embedded
        if "end" not in chosen:
            span = next((span for span in _SPANS if set(span) <= spellings.keys()), None)
            found["end"] = []
            if span and not embedded and "offset" not in chosen and found["offset"] in ([], [span[0]]):
                found["offset"], found["end"] = [span[0]], [span[1]]
            elif "end" in spellings and chosen.get("offset") and not found["duration"]:
                found["end"] = ["end"]
        self._check(found, row)
        used = {column: spellings[names[0]] for column, names in found.items() if names}
        own: dict[str, Any] = {column: used[column][0] if column in used else None for column in USUAL_NAMES}
        layout = _Layout(**own, twins=tuple((names[0], twin) for names in used.values() for twin in names[1:]))
        if len(self._layouts) < 1024:
            self._layouts[tuple(row)] = layout
        return layout

    def _check(self, found: dict[str, list[str]], row: Iterable[str]) -> None:
        has = f"(the row has {', '.join(map(str, row)) or 'no columns':.500})"
        for column in ("audio", "text"):
            cure = f"as in Source.columns={{'{column}': '{next(iter(found[column]), 'its name')}'}}"
            if len(found[column]) > 1 and found[column][0] != column:
                raise ValueError(f"'{column}' may be {' or '.join(found[column])} {has}. Choose one, {cure}.")
            if (
                not found[column]
                and not self._source.columns.get(column)
                and (column == "audio" or not (found["segments"] or self._source.optional_text))
            ):
                raise ValueError(f"the column '{column}' is missing {has}. Add it, or name yours, {cure}.")
        # Later rows may leave out an optional column. One that even the first row lacks is more likely misspelt.
        for column, name in self._source.columns.items():
            if found[column]:
                self._seen.add(column)
            elif name and (column in ("audio", "text") or column not in self._seen):
                nearest = did_you_mean(name, map(str, row))
                raise ValueError(f"the column '{name}' is missing {has}.{nearest} Correct Source.columns['{column}'].")


def _channel(value: Any, column: str) -> int | None:
    typed = values.string(value, column).strip()
    if typed and not re.fullmatch(r"\d{1,4}(\.0*)?", typed):
        raise ValueError(
            f"'{column}' is {typed!r:.60}. Give the number of an audio channel, from 0, or ignore the column with "
            "Source.columns={'channel': None}."
        )
    return int(float(typed)) if typed else None
