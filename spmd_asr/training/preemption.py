"""Turns SIGTERM and SIGINT into a request that the loop honours between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The event is set by the first signal. A second Ctrl-C ends the process at once, without a save."""
    requested = threading.Event()

    def request(number: int, frame: Any) -> None:
        requested.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, request) for number in _SIGNALS if on_main_thread}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
