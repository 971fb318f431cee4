"""The `train` job. It checks everything that it can before it compiles or writes anything."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from spmd_asr import partitioning
from spmd_asr.families.registry import make_family
from spmd_asr.input_pipeline.batches import training_batches
from spmd_asr.input_pipeline.index import Index, load_index, report_dropped, save_index
from spmd_asr.input_pipeline.manifest import check_manifest_exists
from spmd_asr.input_pipeline.plan import Plan
from spmd_asr.models.files import CARD, files_in
from spmd_asr.reporting import summary
from spmd_asr.reporting.model_card import derived_metadata, write_card
from spmd_asr.reporting.progress import Display
from spmd_asr.settings import Settings, required
from spmd_asr.training import resume
from spmd_asr.training.checkpoints import CheckpointWriter
from spmd_asr.training.compilation_cache import use_compilation_cache
from spmd_asr.training.evaluator import Evaluator
from spmd_asr.training.export import write_export
from spmd_asr.training.history import History
from spmd_asr.training.loop import Calendar, Loop
from spmd_asr.training.preemption import stop_requests
from spmd_asr.training.program import Program, global_batch_size, mesh_for
from spmd_asr.training.ranking import Ranking
from spmd_asr.training.source import ModelSource, open_source
from spmd_asr.training.state import TrainState, create_state
from spmd_asr.training.step import Requests
from spmd_asr.training.workdir import Workdir

log = logging.getLogger(__name__)


def train(settings: Settings, render_config: Callable[[Settings], str]) -> None:
    """Trains, or carries on from the workdir's last checkpoint. `render_config` gives the text of `config.gin`."""
    workdir = Workdir(required(settings.run.workdir, "--workdir", "Run.workdir"))
    required(settings.model.name, "--model", "Model.name")
    check_manifest_exists(Path(required(settings.data.train, "--train-data", "Data.train")))
    with workdir.locked():
        job = _Job(settings, workdir)
        use_compilation_cache(settings.run.compilation_cache)
        with jax.set_mesh(job.mesh):
            state, history = job.starting_point()
            job.record(render_config)
            state = job.run(state, history)
            write_export(workdir.export, job.family, state.params, workdir, job.steps)
    best = job.ranking.best()
    if best and best.step != job.steps:
        log.info("Step %d had the best %s (%.2f): `spmd-asr export --step best` writes it.", *best[:3])


class _Job:
    """A run's parts, joined. Making one only reads."""

    def __init__(self, settings: Settings, workdir: Workdir) -> None:
        self.settings, self.workdir, run = settings, workdir, settings.run
        self.resumption = resume.Resumption(workdir, settings.checkpoints)
        self.described_model = resume.describe_model(settings.model, settings.optimizer)
        self.source = self._open_source()
        self.family = make_family(self.source.files, settings.model, settings.targets)
        self.mesh = mesh_for(self.family, settings.mesh, jax.devices())
        stored_size = self.resumption.resolved_before("batch_size", "per_device_batch_size", run.per_device_batch_size)
        batch_size = global_batch_size(run, self.mesh, stored_size)
        self.program = Program(self.family, self.mesh, settings.optimizer, run.accumulation_steps)

        self.index = self._load_index(str(settings.data.train))
        report_dropped(self.index)
        self.described_data = resume.describe_data(self.index, run.seed, batch_size, settings.targets, settings.packing)
        self.resumption.check_data(self.described_data)
        self.plan = Plan(self.index, self.family.rows.limits, settings.packing, batch_size, run.seed)
        stored_steps = self.resumption.resolved_before("steps", "epochs", run.epochs)
        self.steps = run.steps or stored_steps or self.plan.steps_in(run.epochs)
        self.train_step = self.program.train_step(self.steps)

        self.eval_index = self._load_index(settings.data.eval) if settings.data.eval else None
        self.evaluator = None
        if self.eval_index:
            self.evaluator = Evaluator(self.family, self.eval_index, self.mesh, settings.evaluation, settings.data)
        self.ranking = Ranking(workdir.ranking)

    def starting_point(self) -> tuple[TrainState, History]:
        if self.resumption:
            return self.resumption.restore(self.program.abstract, self.described_data, self.steps)
        params, _ = self.source.load_params(self.family, self.mesh, self.settings.run.seed)
        return create_state(params, self.family.parameters, self.program.optimizer, self.program.abstract), History()

    def record(self, render_config: Callable[[Settings], str]) -> None:
        """Gives the workdir all that resuming and exporting need beside a checkpoint."""
        workdir, languages = self.workdir, sorted(self.index.languages())
        run = dataclasses.replace(self.settings.run, steps=self.steps, batch_size=self.plan.batch_size)
        workdir.write_config(render_config(dataclasses.replace(self.settings, run=run)))
        card = derived_metadata(self.source.files, languages)
        self.family.write_configs(workdir.model_files, languages[0] if len(languages) == 1 else None)
        write_card(workdir.model_files / CARD, card, step=0, results={})
        for index in filter(None, (self.index, self.eval_index)):
            save_index(index, self.family.rows, workdir.index)
        summary.log_summary(self.family, self.mesh, self.index, self.plan, run, self.settings.optimizer.warmup_steps)

    def run(self, state: TrainState, history: History) -> TrainState:
        settings, run = self.settings, self.settings.run
        requests = partitioning.from_each_host(self.mesh, np.array(Requests()))
        key = jax.random.key(run.seed)
        evaluation = settings.evaluation if self.evaluator else None
        remaining = self.steps - history.step
        writer = CheckpointWriter(self.workdir.checkpoints, settings.checkpoints.keep, self.ranking.protected_steps)
        batches = training_batches(
            self.index, self.family.rows, self.plan, history.cursor, remaining, self.mesh, settings.data
        )
        with stop_requests() as stop, contextlib.closing(writer), batches as stream, Display() as display:
            loop = Loop(
                train_step=lambda state, batch: self.train_step(state, batch, requests, key),
                save=functools.partial(writer.save, run=self._describe()),
                evaluator=self.evaluator,
                calendar=Calendar(self.steps, run.log_every, settings.checkpoints.every, evaluation),
                history=history,
                workdir=self.workdir,
                ranking=self.ranking,
                display=display,
                stop=stop,
                index=self.index,
                data=settings.data,
                max_nonfinite_steps=run.max_nonfinite_steps,
            )
            return loop.run(state, stream)

    def _open_source(self) -> ModelSource:
        if self.resumption:
            self.resumption.check_model(self.described_model)
            return ModelSource(files_in(self.workdir.model_files, str(self.workdir.model_files)))
        self.workdir.check_unused()
        return open_source(self.settings.model)

    def _load_index(self, manifest: str) -> Index:
        return load_index(Path(manifest), self.family.rows, self.settings.data, self.workdir.index)

    def _describe(self) -> dict[str, Any]:
        run = self.settings.run
        size = {
            "steps": self.steps,
            "epochs": None if run.steps else run.epochs,
            "batch_size": self.plan.batch_size,
            "per_device_batch_size": None if run.batch_size else run.per_device_batch_size,
        }
        model = self.resumption.run.get("model", self.described_model)
        restore_step = self.settings.checkpoints.restore_step
        return {"model": model, "data": self.described_data, "size": size, "restore_step": restore_step}
