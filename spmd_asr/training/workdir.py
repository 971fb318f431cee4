"""The layout of a workdir, and the lock that gives it to one run at a time."""

import contextlib
import fcntl
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from spmd_asr import storage
from spmd_asr.errors import InputError

log = logging.getLogger(__name__)


class Workdir:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.config = self.root / "config.gin"
        self.metrics = self.root / "metrics.jsonl"
        self.ranking = self.root / "ranking.json"
        self.checkpoints = self.root / "checkpoints"
        self.model_files = self.root / "model_files"
        self.index = self.root / "index"
        self.predictions = self.root / "predictions"
        self.export = self.root / "export"

    def holds_a_run(self) -> bool:
        return self.config.is_file() and self.model_files.is_dir()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock when the process dies, so a dead run never blocks a restart."""
        is_new = not self.root.exists()
        storage.make_folder(self.root)
        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            self._lock(descriptor)
            yield
        finally:
            os.close(descriptor)
            if is_new and not any(self.root.iterdir()):
                self.root.rmdir()

    def check_unused(self) -> None:
        """For a run that starts at step 0: refuses to write over anything but an attempt that never saved."""
        ours = [self.metrics, self.ranking, self.predictions, self.model_files]
        for path in [self.export] if self.holds_a_run() else [self.export, *ours]:
            if path.exists():
                raise InputError(
                    f"{self.root} has no checkpoint to resume from, and a new run would replace {path}. "
                    "Choose another workdir, or move that away."
                )

    def write_config(self, text: str) -> None:
        """Earlier settings that differ are kept under `set_aside/`."""
        if self.config.exists():
            if self.config.read_bytes() == text.encode():
                return
            self.keep_copy(self.config)
        storage.write_text(self.config, text)

    def keep_copy(self, file: Path) -> None:
        self._place_aside(file.name).write_bytes(file.read_bytes())

    def set_aside(self, path: Path) -> None:
        place = self._place_aside(f"{path.parent.name}-{path.name}")
        path.rename(place)
        log.warning("Moved %s to %s.", path, place)

    def _place_aside(self, name: str) -> Path:
        folder = self.root / "set_aside"
        storage.make_folder(folder)
        return next(place for count in itertools.count(1) if not (place := folder / f"{count}-{name}").exists())

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is using {self.root}. Stop it, or choose another workdir.") from None
        except OSError as error:
            log.warning("Cannot lock %s (%s). Take care to start only one run there.", self.root, error.strerror)
