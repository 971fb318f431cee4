"""Runs a side in a process of its own, which sleeps between its turns.

A side is a generator: it gives a description of its device, and then an answer for each turn. This file needs only the
standard library, as the older script's environment runs it too.
"""

import contextlib
import functools
import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.speed.options import BenchmarkError

Answer = dict[str, Any]
Turns = Iterator[Answer]

_ROOT = Path(__file__).resolve().parents[2]
_STARTED = "BENCHMARK_SIDE_STARTED"


class Side:
    """The process starts at its first turn."""

    def __init__(self, turns: Callable[..., Turns], *, python: Path | str = sys.executable, **arguments: Any) -> None:
        self._name, self._process = f"{turns.__module__}:{turns.__name__}", None
        self._command = [python, "-m", __name__, self._name, json.dumps(arguments, default=str)]
        self.device: Answer = {}

    def take_turn(self) -> Answer:
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(self._command, env=_environment(), text=True, bufsize=1, **pipes)
            self.device = self._ask()
        return self._ask()

    def close(self) -> None:
        if self._process:
            self._process.communicate()
            self._process = None

    def _ask(self) -> Answer:
        self._process.stdin.write("\n")
        if not (line := self._process.stdout.readline()):
            raise BenchmarkError(f"{self._name} ended with status {self._process.wait()}. Its output is above.")
        return json.loads(line)


class FreshSide(Side):
    """Takes each turn in a new process."""

    def take_turn(self) -> Answer:
        with contextlib.closing(self):
            return super().take_turn()


def in_turn(sides: Mapping[str, Side], rounds: int, optional: Collection[str] = ()) -> dict[str, list[Answer]]:
    """Each side's answers, with its device. Every other round goes backwards, against drift.

    An `optional` side that fails is left out, and the others go on.
    """
    answers: dict[str, list[Answer]] = {name: [] for name in sides}
    with contextlib.ExitStack() as stack:
        for side in sides.values():
            stack.callback(side.close)
        for number in range(rounds):
            for name in list(answers)[:: -1 if number % 2 else 1]:
                try:
                    answers[name].append(sides[name].take_turn() | sides[name].device)
                    check_alike({other: turns[0] for other, turns in answers.items() if turns})
                except BenchmarkError as error:
                    if name not in optional:
                        raise
                    print(error, file=sys.stderr)
                    del answers[name]
                    sides[name].close()
    return answers


def once(turns: Callable[..., Turns], **arguments: Any) -> Answer:
    """One turn in a new process."""
    side = FreshSide(turns, **arguments)
    return side.take_turn() | side.device


def check_alike(answers: Mapping[str, Answer]) -> None:
    found = {name: (answer["platform"], answer["dtype"]) for name, answer in answers.items()}
    if len(set(found.values())) > 1:
        raise BenchmarkError(f"The sides do not compute alike: {found}. Install each library's build for this machine.")


def age() -> float:
    """In a side: the seconds since its process was started."""
    return time.time() - float(os.environ[_STARTED])


def _environment() -> dict[str, str]:
    # Without bytecode, every start would compile the libraries' sources.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {
        "PYTHONPATH": str(_ROOT),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the sides share the GPU
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        _STARTED: repr(time.time()),
    }


def _serve(name: str, arguments: str) -> None:
    answer = functools.partial(print, file=os.fdopen(os.dup(1), "w"), flush=True)
    os.dup2(2, 1)  # what libraries print is no answer
    module, function = name.split(":")
    with contextlib.closing(getattr(importlib.import_module(module), function)(**json.loads(arguments))) as turns:
        for _ in sys.stdin:
            answer(json.dumps(next(turns)))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
