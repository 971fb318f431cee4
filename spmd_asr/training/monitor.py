"""Reads each step's report a fixed number of steps late, so that the devices always have work queued."""

import collections
import time
from collections.abc import Callable

import jax

from spmd_asr.input_pipeline.plan import Cursor
from spmd_asr.training.history import History
from spmd_asr.training.step import StepReport

LAG = 2


class Monitor:
    def __init__(self, history: History, on_step: Callable[[StepReport, float], None]) -> None:
        """`on_step` gets each report and its step's seconds, once `history` includes it."""
        self._history, self._on_step = history, on_step
        self._pending: collections.deque[tuple[StepReport, Cursor]] = collections.deque()
        self.restart_clock()

    def submit(self, report: StepReport, cursor: Cursor) -> None:
        self._pending.append((jax.copy_to_host_async(report), cursor))
        self._read_until(LAG)

    def catch_up(self) -> None:
        """Waits for every submitted step."""
        self._read_until(0)

    def restart_clock(self) -> None:
        """Leaves the time since the last step, spent saving or evaluating, out of the next one's."""
        self._since = time.perf_counter()

    def _read_until(self, pending: int) -> None:
        while len(self._pending) > pending:
            report, cursor = self._pending.popleft()
            report = jax.device_get(report)
            seconds = time.perf_counter() - self._since
            self.restart_clock()
            self._history.add(report, cursor, seconds)
            self._on_step(report, seconds)
