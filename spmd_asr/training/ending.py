"""What follows a run's last step: choosing the weights to ship, their test scores, and the export."""

import json
import logging
from typing import cast

from spmd_asr import storage
from spmd_asr.models.parameters import Params, Shapes
from spmd_asr.reporting.metrics_file import read_metrics
from spmd_asr.reporting.progress import Display
from spmd_asr.scoring.outcome import RESULTS, write_outcomes
from spmd_asr.training import checkpoints, cluster
from spmd_asr.training.export import finish_run
from spmd_asr.training.preemption import StopRequest
from spmd_asr.training.setup import Setup
from spmd_asr.training.watchdog import Watchdog

log = logging.getLogger(__name__)


def end_run(setup: Setup, params: Params, last_step: int, stop: StopRequest, watchdog: Watchdog) -> int:
    """Returns the step that is exported."""
    evaluation, best, step = setup.settings.evaluation, setup.ranking.best(), last_step
    wants_best = bool(evaluation.patience) if evaluation.export_best is None else evaluation.export_best
    if wants_best and best and best.step != last_step:
        step, shapes = best.step, cast(Shapes, setup.program.abstract.params)
        params = checkpoints.newest_readable(
            setup.workdir.checkpoints, [step], lambda checkpoint: checkpoints.read_params(checkpoint, shapes)
        )
    _write_test_results(setup, params, step, stop, watchdog)
    finish_run(setup.family, params, setup.workdir, step)
    if best and cluster.is_leader():
        _report_best(setup, step)
    return step


def _write_test_results(setup: Setup, params: Params, step: int, stop: StopRequest, watchdog: Watchdog) -> None:
    """Scores the test sets first, if they were not scored at `step`."""
    evaluator, folder = setup.evaluator, setup.workdir.predictions / str(step)
    if evaluator is None or not (names := [one.name for one in evaluator.sets if one.role == "test"]):
        return
    known = json.loads((folder / RESULTS).read_bytes()) if cluster.is_leader() and (folder / RESULTS).exists() else {}
    if not cluster.gather(known.keys() >= set(names))[0]:
        with Display() as display:

            def on_progress(done: int, total: int) -> None:
                display.evaluated(done, total)
                watchdog.feed()
                stop.honour(step)

            outcomes = evaluator(params, ["test"], on_progress)
            for outcome in outcomes:
                display.scored(outcome.name, step, outcome.results)
        cluster.on_leader(lambda: write_outcomes(folder, outcomes, keep_others=True))
        known |= {outcome.name: outcome.results for outcome in outcomes}
    cluster.on_leader(
        lambda: storage.write_json(setup.workdir.test_results, {name: {"step": step, **known[name]} for name in names})
    )


def _report_best(setup: Setup, exported: int) -> None:
    best = setup.ranking.best()
    if best is None or setup.evaluator is None:
        return
    if best.step != exported:
        log.info("Step %d had the best %s (%.2f): `spmd-asr export --step best` writes it.", *best[:3])
    first = read_metrics(setup.workdir.metrics)[0]
    baseline = setup.evaluator.score(0, first) if first["step"] == 0 else None
    if baseline and baseline.comparable_to(best) and baseline.cost <= best.cost:
        log.warning("No checkpoint has a better %s than the model had before training (%.2f).", *baseline[1:3])
