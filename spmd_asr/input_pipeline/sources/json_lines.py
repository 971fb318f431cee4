"""JSON Lines: our own manifest, NeMo's and WeNet's. A file that holds one JSON list of rows is read too."""

import json
import re
from collections.abc import Iterator
from typing import Any

from spmd_asr.errors import InputError
from spmd_asr.input_pipeline.sources import text_files, values
from spmd_asr.input_pipeline.sources.reader import RawRow
from spmd_asr.storage import Location

MAX_LIST_CHARACTERS = 200_000_000
_EXAMPLE = '{"audio": "clips/1.wav", "text": "..."}'
_DECODER = json.JSONDecoder(parse_float=values.Number, object_pairs_hook=values.row_of, strict=False)
_LIST = re.compile(r"\s*\[\s*[{\]]")
_AFTER_ITEM = re.compile(r"\s*,?\s*")


class JsonLinesReader(text_files.TextReader):
    def rows(self) -> Iterator[RawRow]:
        for path in self.files:
            file = text_files.relative(path, self.root)
            for number, row in objects(path):
                yield RawRow(row, file, number)


def objects(path: Location, limit: int = text_files.MAX_LINE_CHARACTERS) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with the line that it starts on."""
    return _listed(path) if _LIST.match(text_files.start_of(path, 1024)) else _one_a_line(path, limit)


def _one_a_line(path: Location, limit: int) -> Iterator[tuple[int, dict[str, Any]]]:
    decode = _DECODER.raw_decode
    for number, line in text_files.lines(path, limit):
        if not (line := line.strip()) or line[0] == "#":
            continue
        try:
            row, end = decode(line)
            if end < len(line) and line[end:] != ",":
                raise json.JSONDecodeError("More follows the object", line, end)
        except (ValueError, RecursionError) as error:
            raise text_files.bad_line(path, number, _problem(error)) from None
        if type(row) is not dict:
            raise _no_object(path, number)
        yield number, row


def _listed(path: Location) -> Iterator[tuple[int, dict[str, Any]]]:
    text = text_files.start_of(path, MAX_LIST_CHARACTERS + 1)
    if len(text) > MAX_LIST_CHARACTERS:
        raise InputError(f"{path} is a JSON list of over {MAX_LIST_CHARACTERS:,} characters. Save it as JSON Lines.")
    text = text.rstrip("\x1a \t\n")
    position, counted, number = len(text) - len(text.lstrip()[1:].lstrip()), 0, 1
    while position != len(text) - 1 or text[position] != "]":
        number, counted = number + text.count("\n", counted, position), position
        try:
            row, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise text_files.bad_line(path, getattr(error, "lineno", number), _problem(error)) from None
        if type(row) is not dict:
            raise _no_object(path, number)
        yield number, row
        if after := _AFTER_ITEM.match(text, position):
            position = after.end()


def _problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "its JSON is nested too deeply. Remove the nested column."
    reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "a number too long"
    return f"it is not JSON ({reason}). A manifest has one whole object a line, as in {_EXAMPLE}."


def _no_object(path: Location, number: int) -> InputError:
    problem = f"it is not a JSON object. A manifest has one object a line, as in {_EXAMPLE}."
    return text_files.bad_line(path, number, problem)
