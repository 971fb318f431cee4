"""A log on disk or in a bucket."""

import time

from spmd_asr import storage
from spmd_asr.storage import Location

_SECONDS_BETWEEN_REWRITES = 30


class GrowingFile:
    """A bucket cannot append, so there the file is written anew at intervals, and by `flush`."""

    def __init__(self, path: Location, content: bytes, *, stored: bool = False) -> None:
        """`stored` says that the file holds just `content` already. Nothing is written until `append` or `flush`."""
        self._path, self._content = path, bytearray(content)
        self._stale, self._written_at = not stored, time.monotonic()

    def append(self, data: bytes) -> None:
        self._content += data
        stale, self._stale = self._stale, True  # and so it stays if the write fails
        if storage.in_bucket(self._path):
            if time.monotonic() - self._written_at > _SECONDS_BETWEEN_REWRITES:
                self.flush()
        elif stale:
            self.flush()
        else:
            with self._path.open("ab") as file:
                file.write(data)
            self._stale = False

    def flush(self) -> None:
        if self._stale:
            with storage.staged_file(self._path) as scratch:
                scratch.write_bytes(self._content)
            self._stale, self._written_at = False, time.monotonic()
