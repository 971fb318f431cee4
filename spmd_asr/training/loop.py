"""The training loop."""

import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from spmd_asr import settings
from spmd_asr.errors import DivergedError, PreemptedError
from spmd_asr.input_pipeline.batches import Batch
from spmd_asr.input_pipeline.index import Index, check_unreadable
from spmd_asr.input_pipeline.plan import Cursor
from spmd_asr.reporting.metrics_file import MetricsFile
from spmd_asr.reporting.progress import Display
from spmd_asr.training.evaluator import Evaluator
from spmd_asr.training.history import History, Interval
from spmd_asr.training.monitor import Monitor
from spmd_asr.training.ranking import Ranking, Score
from spmd_asr.training.state import TrainState
from spmd_asr.training.step import StepReport
from spmd_asr.training.workdir import Workdir

log = logging.getLogger(__name__)

# The share of unreadable clips is judged on at least this many, so that one early bad file does not end a run.
_FEWEST_CLIPS_TO_JUDGE = 10_000


@dataclasses.dataclass(frozen=True)
class Calendar:
    """What is due after each step."""

    steps: int
    log_every: int
    save_every: int
    evaluation: settings.Evaluation | None

    def evaluates(self, step: int) -> bool:
        if self.evaluation is None:
            return False
        return self.evaluation.at_start if step == 0 else self._due(step, self.evaluation.every)

    def logs(self, step: int) -> bool:
        return self._due(step, self.log_every) or self.evaluates(step)

    def saves(self, step: int) -> bool:
        return self._due(step, self.save_every) or self.evaluates(step)

    def _due(self, step: int, every: int) -> bool:
        return step > 0 and (step % every == 0 or step == self.steps)


@dataclasses.dataclass
class Loop:
    train_step: Callable[[TrainState, Batch], tuple[TrainState, StepReport]]
    save: Callable[[TrainState, History], None]
    evaluator: Evaluator | None
    calendar: Calendar
    history: History
    workdir: Workdir
    ranking: Ranking
    display: Display
    stop: threading.Event
    index: Index
    data: settings.Data
    max_nonfinite_steps: int

    def run(self, state: TrainState, batches: Iterator[tuple[Batch, Cursor]]) -> TrainState:
        calendar, history = self.calendar, self.history
        metrics = self._reopen_metrics(state)
        monitor = Monitor(history, self._after_step)
        for step, (batch, cursor) in enumerate(batches, start=history.step + 1):
            state, report = self.train_step(state, batch)
            monitor.submit(report, cursor)
            if not (calendar.logs(step) or calendar.saves(step) or self.stop.is_set()):
                continue
            monitor.catch_up()
            stopping = self.stop.is_set() and step < calendar.steps
            # Checkpoints from a run of non-finite steps would push out those from before the trouble.
            saving = (calendar.saves(step) and not history.nonfinite_in_a_row) or stopping or step == calendar.steps
            if saving:
                self.save(state, history)
            if stopping:
                raise self._preempted()
            if calendar.logs(step):
                self._log(state, metrics, saved=saving)
            monitor.restart_clock()
        return state

    def _reopen_metrics(self, state: TrainState) -> MetricsFile:
        """A step is saved before it is evaluated and logged, so a resumed run may owe its first line."""
        step = self.history.step
        self.ranking.forget_after(step)
        metrics = MetricsFile(self.workdir.metrics, last_step=step or -1)
        if metrics.last_step == step:
            self.history.interval = Interval()
        elif self.calendar.logs(step):
            self._log(state, metrics, saved=step > 0)
        return metrics

    def _after_step(self, report: StepReport, seconds: float) -> None:
        history = self.history
        loss = None if report.skipped else float(report.loss_sum / report.loss_count)
        self.display.stepped(history.step, self.calendar.steps, loss, seconds, float(report.audio_seconds))
        if report.nonfinite:
            log.warning("Step %d was skipped: its loss or gradient is not finite.", history.step)
        if history.nonfinite_in_a_row >= self.max_nonfinite_steps:
            raise DivergedError(
                f"Training diverged: the {history.nonfinite_in_a_row} steps up to {history.step} were not finite. "
                f"The checkpoints in {self.workdir.checkpoints} are from before that. Run again with a lower "
                "--learning-rate, a longer warm-up or a wider Model.dtype."
            )
        if report.unreadable:
            clips = max(history.clips + history.unreadable, min(len(self.index), _FEWEST_CLIPS_TO_JUDGE))
            check_unreadable(history.unreadable, clips, self.data, self.index.manifest, "They are named above. ")

    def _log(self, state: TrainState, metrics: MetricsFile, *, saved: bool) -> None:
        step = self.history.step
        line: dict[str, Any] = self.history.close_interval(len(self.index.kept))
        if line:
            self.display.logged(step, self.calendar.steps, line)
        if self.evaluator and self.calendar.evaluates(step):
            outcome = self.evaluator(state.params, functools.partial(self._while_evaluating, saved or not step))
            outcome.write(self.workdir.predictions / str(step))
            self.display.scored(outcome.name, step, outcome.results)
            line |= {f"eval/{outcome.name}/{key}": value for key, value in outcome.results.items()}
            if saved and (value := outcome.results[self.evaluator.metric]) is not None:
                self.ranking.add(Score(step, self.evaluator.metric, value, self.evaluator.basis))
        metrics.append(step, line)

    def _while_evaluating(self, may_stop: bool, done: int, total: int) -> None:
        self.display.evaluated(done, total)
        if may_stop and self.stop.is_set() and done < total:
            raise self._preempted()

    def _preempted(self) -> PreemptedError:
        return PreemptedError(f"Stopped on request at step {self.history.step}. Run the same command to carry on.")
