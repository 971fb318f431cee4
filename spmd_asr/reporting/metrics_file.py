"""`metrics.jsonl`: one line for each logged step, however often the run restarts."""

import json
import time
from collections.abc import Mapping
from typing import Any

from spmd_asr import storage
from spmd_asr.storage import Location

_SECONDS_BETWEEN_REWRITES = 30


class MetricsFile:
    """A bucket cannot append, so there the file is written anew at intervals, and by `flush`."""

    def __init__(self, path: Location, last_step: int, *, writes: bool = True) -> None:
        """Leaves out the lines after `last_step`, whose steps will be taken again. Only reads, until `flush`."""
        self._path, self._writes = path, writes
        kept = [line for line in read_metrics(path) if line["step"] <= last_step]
        self.last_step: int | None = kept[-1]["step"] if kept else None
        self._lines = [json.dumps(line) + "\n" for line in kept]
        self._stale, self._written_at = True, time.monotonic()

    def append(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.last_step = step
        if not self._writes:
            return
        self._lines.append(json.dumps({"step": step, **metrics}) + "\n")
        if storage.in_bucket(self._path):
            self._stale = True
            if time.monotonic() - self._written_at > _SECONDS_BETWEEN_REWRITES:
                self.flush()
        elif self._stale:
            self.flush()
        else:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(self._lines[-1])

    def flush(self) -> None:
        if self._stale and self._writes:
            storage.write_text(self._path, "".join(self._lines))
            self._stale, self._written_at = False, time.monotonic()


def read_metrics(path: Location) -> list[dict[str, Any]]:
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue  # cut short by a kill
    return lines
