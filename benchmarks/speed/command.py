"""Runs the real `train` command in this process, with hooks to watch it and to end it early."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.speed.options import BenchmarkError


class Enough(Exception):
    """A hook raises it to end the command."""


def train(flags: Sequence[object], bindings: Sequence[str]) -> None:
    from spmd_asr.cli.main import main

    with contextlib.suppress(Enough):
        if status := main(["train", *map(str, flags), *(f"--gin_param={binding}" for binding in bindings)]):
            raise BenchmarkError(f"`train` ended with status {status}.")


def wrap(owner: type, method: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original method, and then its arguments."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments, **named: wrapper(original, *arguments, **named))


def wrap_steps(wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the loop's step function, and then the state, the batch and the requests."""
    from spmd_asr.training.loop import Loop

    def run(original: Callable[..., Any], loop: Loop, *arguments: Any) -> Any:
        train_step = loop.train_step
        loop.train_step = lambda *inputs: wrapper(train_step, *inputs)
        return original(loop, *arguments)

    wrap(Loop, "run", run)
