"""What has been decoded so far: a file for each span of the order in which rows are taken, which appears whole."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from spmd_asr import storage
from spmd_asr.errors import InputError, check_format
from spmd_asr.storage import Location
from spmd_asr.training.resume import differences_between

FORMAT_VERSION = 1
Decoded = dict[str, Any] | None
"""A row's `hypothesis`, `language`, `confidence` and `timestamps`; None if its audio is unreadable."""

_PART = re.compile(r"(\d{10})-(\d{10})-(\d+)\.jsonl")


class Span(NamedTuple):
    first: int
    end: int
    unreadable: int = 0


class Parts:
    def __init__(self, output: Location) -> None:
        self._output, self._folder = output, output / "decoded"
        self._description = self._folder / "description.json"

    def check_own(self) -> None:
        if not self._description.exists() and any(
            not name.startswith(".") and name not in ("decoded", "index", "heartbeat.json")
            for name in storage.names_in(self._output)
        ):
            raise InputError(f"{self._output} is not empty, and `label` did not make it. Choose a new or empty folder.")

    def claim(self, description: Mapping[str, Any]) -> None:
        """Refuses to mix what different models, data or settings decoded."""
        if not self._description.exists():
            storage.write_json(self._description, {"format_version": FORMAT_VERSION, **description})
            return
        stored = self._read(self._description, whole=True)[0]
        check_format(self._description, stored.pop("format_version"), FORMAT_VERSION)
        if lines := "".join(differences_between(stored, dict(description))):
            raise InputError(f"{self._output} was labelled otherwise:\n{lines}Choose another --output.")
        for folder in (self._output, self._folder):
            storage.remove_scratch(folder)

    def spans(self) -> list[Span]:
        """In order."""
        matches = filter(None, map(_PART.fullmatch, storage.names_in(self._folder)))
        return [Span(*map(int, match.groups())) for match in matches]

    def write(self, span: Span, rows: Sequence[Decoded]) -> None:
        storage.write_text(self._path(span), "".join(json.dumps(row) + "\n" for row in rows))

    def __iter__(self) -> Iterator[tuple[Span, list[Decoded]]]:
        for span in self.spans():
            yield span, self._read(self._path(span), rows=span.end - span.first)

    def _path(self, span: Span) -> Location:
        return self._folder / f"{span.first:010}-{span.end:010}-{span.unreadable}.jsonl"

    def _read(self, path: Location, rows: int = 1, *, whole: bool = False) -> list[Any]:
        try:
            content = path.read_bytes()
            values = list(map(json.loads, [content] if whole else content.splitlines()))
        except ValueError:
            values = []
        if len(values) != rows:
            raise InputError(f"{path} is damaged. Delete it, and run the same command again.")
        return values
