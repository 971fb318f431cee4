"""Reads the native manifest: JSON Lines, one utterance a line."""

import codecs
import dataclasses
import io
import json
import math
import re
from collections.abc import Iterator
from typing import IO, Any, cast

from spmd_asr import storage
from spmd_asr.errors import InputError
from spmd_asr.storage import Location

MAX_LINE_CHARACTERS = 1_000_000
_COLUMNS = ("audio", "text", "id", "offset", "duration", "speaker", "language", "task")
_EXAMPLE = '{"audio": "clips/1.wav", "text": "..."}'
_NOT_UNICODE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Utterance:
    id: str
    audio: str  # as written in the manifest
    text: str
    line: int
    offset: float = 0.0  # seconds
    duration: float | None = None  # None: to the end of the file
    speaker: str | None = None
    language: str | None = None
    task: str | None = None


def read_manifest(path: Location) -> Iterator[Utterance]:
    encoding = _encoding(path)
    # Undecodable bytes come through as surrogates, so that the message can name their line.
    with io.TextIOWrapper(cast(IO[bytes], path.open("rb")), encoding, "surrogateescape") as file:
        number = 0
        try:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                # Files joined with `cat` have a byte-order mark in the middle, and DOS editors end with Ctrl-Z.
                if content := line.strip().strip("\ufeff\x1a"):
                    yield _parse(content, number, too_long=len(line) > MAX_LINE_CHARACTERS)
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not valid {encoding} after line {number}. Save it as UTF-8.") from error
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from error


def check_manifest_exists(path: Location) -> None:
    _encoding(path)


def audio_path(manifest: Location, audio: str) -> Location:
    """Audio is relative to the manifest. Backslashes separate folders, unless a file really has them in its name."""
    if storage.in_bucket(audio):
        return storage.locate(audio)
    path = storage.locate(manifest.parent / audio)
    return storage.locate(manifest.parent / audio.replace("\\", "/")) if "\\" in audio and not path.exists() else path


def _encoding(path: Location) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        if storage.is_network_error(error):
            raise
        reason = error.strerror or ("No such file" if isinstance(error, FileNotFoundError) else error)
        raise InputError(
            f"Cannot read the manifest {path}: {reason}. Give a JSON Lines file with lines like {_EXAMPLE}."
        ) from error
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"


def _parse(line: str, number: int, *, too_long: bool) -> Utterance:
    if too_long:
        raise ValueError(f"it is over {MAX_LINE_CHARACTERS:,} characters long. Put one JSON object on each line.")
    row = _columns(line)
    for column in ("audio", "text"):
        if row.get(column) is None:
            found = "is null" if column in row else f"is missing (the line has {', '.join(row) or 'no columns'})"
            raise ValueError(f"the column '{column}' {found}. Each line needs both, as in {_EXAMPLE}.")
    audio, offset = _string(row, "audio").strip(), _seconds(row, "offset") or 0.0
    if not audio:
        raise ValueError("'audio' is empty. Give the path of a file, relative to the manifest.")
    return Utterance(
        id=_string(row, "id") or (f"{audio}@{offset}" if offset else audio),
        audio=audio,
        text=_string(row, "text"),
        line=number,
        offset=offset,
        duration=_seconds(row, "duration"),
        speaker=_string(row, "speaker") or None,
        language=_string(row, "language").strip() or None,
        task=_string(row, "task").strip().lower() or None,
    )


def _columns(line: str) -> dict[str, Any]:
    """Numbers stay as typed, so that the transcript 3.10 keeps its zero. Objects come as tuples of pairs."""
    try:
        pairs = json.loads(line, parse_int=str, parse_float=str, object_pairs_hook=tuple)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply. Remove the nested column.") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg} at column {error.colno}). A manifest has one whole object a line, "
            f"as in {_EXAMPLE}."
        ) from None
    if not isinstance(pairs, tuple):
        raise ValueError(f"it is not a JSON object. A manifest has one object a line, as in {_EXAMPLE}.")
    row: dict[str, Any] = {}
    for key, value in pairs:
        column = key.strip().lower()
        if column in row and column in _COLUMNS and row[column] != value:
            raise ValueError(f"the column '{column}' has two values. Remove one.")
        row[column] = value
    return row


def _string(row: dict[str, Any], column: str) -> str:
    value = row.get(column)
    if value is not None and not isinstance(value, str):
        raise ValueError(f"'{column}' must be a string. Write its value in double quotes.")
    if value and _NOT_UNICODE.search(value):
        raise ValueError(f"'{column}' is not valid Unicode. Save the manifest as UTF-8.")
    return value or ""


def _seconds(row: dict[str, Any], column: str) -> float | None:
    value = row.get(column)
    if value is None or value == "":
        return None
    try:
        seconds = float(value) if isinstance(value, str) else math.nan
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise ValueError(f"'{column}' is {value!r}. Give seconds as a number of 0 or more, such as 2.5.")
    return seconds
