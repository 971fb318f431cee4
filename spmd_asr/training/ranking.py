"""Which checkpoint is best. Scores are kept beside the checkpoints, so that saving need not wait for them."""

import json
from typing import NamedTuple

from spmd_asr import storage
from spmd_asr.errors import InputError
from spmd_asr.storage import Location

FORMAT_VERSION = 1


class Score(NamedTuple):
    step: int
    metric: str
    value: float
    basis: str  # the data and normaliser; scores compare only on the same basis


class Ranking:
    def __init__(self, path: Location, *, writes: bool = True) -> None:
        self._path, self._writes = path, writes
        try:
            stored = json.loads(path.read_bytes())["scores"] if path.exists() else []
            self._scores = [Score(**score) for score in stored]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged. Restore it, or delete it to forget which step was best.") from error

    def add(self, score: Score) -> None:
        # A run that was killed between ranking a step and logging it evaluates the step again.
        self._write([*(other for other in self._scores if other != score), score])

    def forget_after(self, step: int) -> None:
        if any(score.step > step for score in self._scores):
            self._write([score for score in self._scores if score.step <= step])

    def best(self) -> Score | None:
        """By the latest evaluation's measure. Of equal scores, the earliest."""
        return self._best_like(self._scores[-1]) if self._scores else None

    def protected_steps(self) -> set[int]:
        """The best by every measure that the run has used: changing the validation set deletes nothing."""
        measures = {(score.metric, score.basis): score for score in self._scores}
        return {self._best_like(score).step for score in measures.values()}

    def _best_like(self, other: Score) -> Score:
        comparable = (score for score in self._scores if (score.metric, score.basis) == (other.metric, other.basis))
        return min(comparable, key=lambda score: score.value)

    def _write(self, scores: list[Score]) -> None:
        self._scores = scores
        if self._writes:
            stored = {"format_version": FORMAT_VERSION, "scores": [score._asdict() for score in scores]}
            storage.write_json(self._path, stored)
