"""What a benchmark is given."""

import dataclasses
from pathlib import Path

TINY = "openai/whisper-tiny"


class BenchmarkError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Options:
    data: Path | None
    scratch: Path  # an empty folder, removed afterwards
    rounds: int | None
    model: str | None  # in place of the benchmark's own
    older_python: Path
    torch_compile: bool

    def corpus(self, name: str) -> Path:
        if self.data is None:
            raise BenchmarkError(f"It needs {name}. Give the folder that holds that as --data, or as DATA to make.")
        if not (self.data / name).exists():
            raise BenchmarkError(f"{self.data / name} is missing. Give the folder that holds {name} as --data.")
        return (self.data / name).resolve()
