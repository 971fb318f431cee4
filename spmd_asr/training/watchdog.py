"""Ends a hung run with stack traces, so that it is restarted and does not bill for idle chips."""

import faulthandler
import logging
import threading
from typing import Self

from spmd_asr.errors import CRASHED
from spmd_asr.training import cluster
from spmd_asr.training.compiles import CompileTimer

log = logging.getLogger(__name__)

# Silence is counted in checks, not read off a clock, so that a suspended process is not taken for a hung one.
_CHECKS = 10


class Watchdog:
    def __init__(self, seconds: float | None, compiles: CompileTimer) -> None:
        self._seconds, self._compiles = seconds, compiles
        self._fed, self._done = threading.Event(), threading.Event()

    def feed(self) -> None:
        self._fed.set()

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        silent, compiled = 0, self._compiled()
        while self._seconds and not self._done.wait(self._seconds / _CHECKS):
            before, compiled = compiled, self._compiled()
            silent = 0 if self._fed.is_set() or compiled != before else silent + 1
            self._fed.clear()
            if silent >= _CHECKS:
                log.error(
                    "No step, decoded batch or compile for %g s, so this run counts as hung. If it is only slow, "
                    "raise Run.watchdog_seconds. Its threads stand here:",
                    self._seconds,
                )
                faulthandler.dump_traceback(file=2)
                cluster.abort(CRASHED)

    def _compiled(self) -> object:
        """Changes while any host compiles: one that found the program in its cache waits for those that did not."""
        seconds = self._compiles.seconds
        cluster.post("compiled", repr(seconds))
        return seconds, cluster.postings("compiled")
