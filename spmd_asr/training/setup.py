"""Joins a run's parts. All that can be checked is checked here, before anything is compiled or written."""

import functools
from typing import Any

import jax

from spmd_asr import storage
from spmd_asr.families.registry import make_family
from spmd_asr.input_pipeline.index import Index, cache_file, load_index, report_dropped, save_index
from spmd_asr.input_pipeline.plan import Plan
from spmd_asr.models.files import files_in
from spmd_asr.settings import Settings
from spmd_asr.training import cluster, resume
from spmd_asr.training.evaluator import Evaluator
from spmd_asr.training.program import Program, global_batch_size, mesh_for
from spmd_asr.training.ranking import Ranking
from spmd_asr.training.source import ModelSource, open_source
from spmd_asr.training.workdir import Workdir


class Setup:
    """Making one only reads, except that of several hosts the first leaves the index in the workdir for the rest."""

    def __init__(self, settings: Settings, workdir: Workdir) -> None:
        self.settings, self.workdir, run = settings, workdir, settings.run
        self._described_model = resume.describe_model(settings.model, settings.optimizer)
        with cluster.together():
            self.resumption = resume.Resumption(workdir, settings.checkpoints)
            self.ranking = Ranking(workdir.ranking, writes=cluster.is_leader())
            self.source = self._open_source()
            self.family = make_family(self.source.files, settings.model, settings.targets)
        self.mesh = mesh_for(self.family, settings.mesh, jax.devices())
        stored_size = self.resumption.resolved_before("batch_size", "per_device_batch_size", run.per_device_batch_size)
        batch_size = global_batch_size(run, self.mesh, stored_size)
        self.program = Program(self.family, self.mesh, settings.optimizer, run.accumulation_steps)

        self.index = self._load_index("Data.train", str(settings.data.train))
        cluster.on_leader(functools.partial(report_dropped, self.index))
        self.described_data = resume.describe_data(self.index, run.seed, batch_size, settings.targets, settings.packing)
        self.resumption.check_data(self.described_data)
        self.plan = Plan(self.index, self.family.rows.limits, settings.packing, batch_size, run.seed)
        stored_steps = self.resumption.resolved_before("steps", "epochs", run.epochs)
        self.steps = run.steps or stored_steps or self.plan.steps_in(run.epochs)
        self.train_step = self.program.train_step(self.steps)

        self.eval_index = self._load_index("Data.eval", settings.data.eval) if settings.data.eval else None
        self.evaluator = None
        if self.eval_index:
            self.evaluator = Evaluator(self.family, self.eval_index, self.mesh, settings.evaluation, settings.data)
        self.source.fetch()

    def describe(self) -> dict[str, Any]:
        """The run, as its checkpoints record it."""
        run = self.settings.run
        size = {
            "steps": self.steps,
            "epochs": None if run.steps else run.epochs,
            "batch_size": self.plan.batch_size,
            "per_device_batch_size": None if run.batch_size else run.per_device_batch_size,
        }
        model = self.resumption.run.get("model", self._described_model)
        restore_step = self.settings.checkpoints.restore_step
        return {"model": model, "data": self.described_data, "size": size, "restore_step": restore_step}

    def _open_source(self) -> ModelSource:
        if self.resumption:
            self.resumption.check_model(self._described_model)
            return ModelSource(files_in(self.workdir.model_files, str(self.workdir.model_files)))
        self.workdir.check_unused()
        return open_source(self.settings.model)

    def _load_index(self, binding: str, name: str) -> Index:
        manifest, rows, cache = storage.locate(name), self.family.rows, self.workdir.index
        load = functools.partial(load_index, manifest, rows, self.settings.data, cache)
        if not cluster.is_alone():
            with cluster.together():
                content = cache_file(cache, manifest, rows).stem
            cluster.check_agreement({f"the content of {binding}": content}, "Give every host the same manifest.")
            cluster.on_leader(lambda: save_index(load(), rows, cache))
        with cluster.together():
            return load()
