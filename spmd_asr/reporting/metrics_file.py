"""`metrics.jsonl`: one line for each logged step, however often the run restarts."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spmd_asr import storage


class MetricsFile:
    def __init__(self, path: Path, last_step: int) -> None:
        """Drops the lines after `last_step`, whose steps will be taken again."""
        self._path = path
        lines = [line for line in read_metrics(path) if line["step"] <= last_step]
        storage.write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
        self.last_step: int | None = lines[-1]["step"] if lines else None

    def append(self, step: int, metrics: Mapping[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        self.last_step = step


def read_metrics(path: Path) -> list[dict[str, Any]]:
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue  # cut short by a kill
    return lines
