"""A run's record of itself: progress, lines of metrics, evaluations and the ranking of checkpoints."""

import dataclasses
from collections.abc import Callable
from typing import Any

from spmd_asr.models.parameters import Params
from spmd_asr.reporting.metrics_file import MetricsFile
from spmd_asr.reporting.progress import Display
from spmd_asr.storage import Location
from spmd_asr.training import cluster
from spmd_asr.training.calendar import Calendar
from spmd_asr.training.evaluator import Evaluator
from spmd_asr.training.history import History
from spmd_asr.training.ranking import Ranking, Score


@dataclasses.dataclass
class Journal:
    """Every host keeps one, and reaches the same scores. Only the leader's is written."""

    calendar: Calendar
    metrics: MetricsFile
    ranking: Ranking
    display: Display
    evaluator: Evaluator | None
    predictions: Location
    clips_per_epoch: int | None
    peak_flops: float | None

    def log(self, history: History, params: Params, *, saved: bool, between_batches: Callable[[], None]) -> None:
        """Writes the line of `history.step`, after evaluating if that is due."""
        step, steps = history.step, self.calendar.steps
        line: dict[str, Any] = history.close_interval(self.clips_per_epoch, steps, self.peak_flops)
        if line:
            self.display.logged(step, steps, line)
        if self.evaluator and self.calendar.evaluates(step):

            def on_progress(done: int, total: int) -> None:
                self.display.evaluated(done, total)
                if done < total:
                    between_batches()

            outcome = self.evaluator(params, on_progress)
            if cluster.is_leader():
                outcome.write(self.predictions / str(step))
            self.display.scored(outcome.name, step, outcome.results)
            line |= {f"eval/{outcome.name}/{key}": value for key, value in outcome.results.items()}
            if saved and (value := outcome.results[self.evaluator.metric]) is not None:
                self.ranking.add(Score(step, self.evaluator.metric, value, self.evaluator.basis))
        self.metrics.append(step, line)
