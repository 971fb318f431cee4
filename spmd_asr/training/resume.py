"""Decides whether a command continues the run in its workdir, and from where.

A checkpoint describes its run: `model` and `data` must match for a resume, changes to `tuning` are reported, `size`
holds the values that are resolved only once, and `rewind` notes one that is already done.
"""

import dataclasses
import json
import logging
import os
from typing import Any, Literal

from spmd_asr import settings
from spmd_asr.errors import InputError, without_addresses
from spmd_asr.input_pipeline.feed import Feed
from spmd_asr.models.parameters import Params
from spmd_asr.training import checkpoints, cluster
from spmd_asr.training.checkpoints import DamagedCheckpointError
from spmd_asr.training.history import History
from spmd_asr.training.optimizer import hook_name
from spmd_asr.training.state import TrainState
from spmd_asr.training.workdir import Workdir

log = logging.getLogger(__name__)

_SOURCES = ("name", "config", "tokenizer", "feature_extractor")


def describe_model(model: settings.Model, optimizer: settings.Optimizer) -> dict[str, Any]:
    fields = (*_SOURCES, "revision", "step", "from_scratch", "config_overrides")
    described = {f"Model.{field}": getattr(model, field) for field in fields}
    described["Model.freeze"] = sorted(set(model.freeze))
    described["Optimizer.factory"] = optimizer.factory and hook_name(optimizer.factory)
    return described


def describe_method(lora: settings.Lora, distillation: settings.Distillation) -> dict[str, Any]:
    """The settings of a method that is off count for nothing."""
    lora = dataclasses.replace(lora, projections=tuple(sorted(lora.projections))) if lora.rank else settings.Lora()
    groups = lora, distillation if distillation.enabled else settings.Distillation()
    return {f"{type(group).__name__}.{field}": value for group in groups for field, value in vars(group).items()}


def describe_tuning(
    model: settings.Model, optimizer: settings.Optimizer, targets: settings.Targets, augmentation: settings.Augmentation
) -> dict[str, Any]:
    rates = {field: value for field, value in vars(model).items() if "drop" in field or field == "dtype"}
    described = {f"Model.{field}": value for field, value in rates.items()}
    for field, value in vars(optimizer).items():
        hook = callable(value) and f"@{hook_name(value)} {getattr(value, 'keywords', {})}"
        described[f"Optimizer.{field}"] = without_addresses(hook) if hook else value
    described |= {f"Augmentation.{field}": value for field, value in vars(augmentation).items() if "speed" not in field}
    return described | {"Targets.label_smoothing": targets.label_smoothing}


def describe_data(feed: Feed, seed: int, batch_size: int, targets: settings.Targets) -> dict[str, Any]:
    """All that decides the order and content of batches."""
    return {
        **feed.describe(),
        "its languages": feed.contents.languages,
        "its tasks": feed.contents.tasks,
        "Run.seed": seed,
        "Run.batch_size": batch_size,
        **{
            f"Targets.{name}": getattr(targets, name)
            for name in ("language_aliases", "lower_case", "remove_punctuation")
        },
    }


def describe_ctc(ctc: settings.Ctc, part: Literal["model", "data", "tuning"]) -> dict[str, Any]:
    """The feed tells of the buckets, and the rest of the settings leave the run as it is."""
    names = {
        "model": ["new_head", "word_delimiter", "unknown_token", "blank_token", "adapter", "freeze_feature_encoder"],
        "data": ["ignored_characters"],
        "tuning": ["loss_reduction", *(name for name in vars(ctc) if "dropout" in name or "mask" in name)],
    }
    return {f"Ctc.{name}": getattr(ctc, name) for name in names[part]}


class Resumption:
    """A workdir's checkpoints. Nothing is changed until `restore` has loaded one."""

    def __init__(self, workdir: Workdir, wishes: settings.Checkpoints, tuning: dict[str, Any]) -> None:
        self._workdir, self._wishes, self._tuning = workdir, wishes, tuning
        self._steps = checkpoints.saved_steps(workdir.checkpoints)
        if self._steps and not workdir.holds_a_run():
            raise InputError(
                f"{workdir.root} has checkpoints, but lacks config.gin or model_files. If they are another "
                "program's, choose another workdir. Otherwise restore what is missing."
            )
        self.run: dict[str, Any] = self._newest_run() if self._steps else {}
        self.rewind = {"step": wishes.rewind_to, "tuning": tuning} if wishes.rewind_to else self.run.get("rewind")
        self._rewinding = json.loads(json.dumps(self.rewind)) != self.run.get("rewind")
        if wishes.rewind_to and self._rewinding:
            if wishes.rewind_to not in self._steps:
                raise InputError(
                    f"Checkpoints.rewind_to is {wishes.rewind_to}, but {workdir.checkpoints} holds the steps "
                    f"{self._steps[::-1]}. Choose one of them, or remove the binding."
                )
            self._steps = [wishes.rewind_to]

    def __bool__(self) -> bool:
        return bool(self._steps)

    def resolved_before(self, name: str, source: str, value: float | None) -> int | None:
        """The stored `name`, unless the setting `source` now has another `value` than it was derived from."""
        size = self.run.get("size", {})
        return int(size[name]) if size and value in (None, size[source]) else None

    def check_model(self, model: dict[str, Any]) -> None:
        stored = self.run.get("model", {})
        if stored:  # runs from before there were other methods name none
            stored = json.loads(json.dumps(describe_method(settings.Lora(), settings.Distillation()))) | stored
        # A folder is recorded by its absolute path, but need no longer exist.
        same_paths = {
            key: stored[key]
            for key in (f"Model.{field}" for field in _SOURCES)
            if model[key] and stored.get(key) == os.path.abspath(model[key])
        }
        self._refuse(differences_between(stored, model | same_paths), "")

    def check_data(self, data: dict[str, Any]) -> None:
        if not self._wishes.allow_new_data_order:
            cure = " To carry on here with a new data order, set Checkpoints.allow_new_data_order = True."
            self._refuse(differences_between(self.run.get("data", {}), data), cure)

    def restore(
        self, abstract: TrainState, constants: Params, data: dict[str, Any], steps: int
    ) -> tuple[TrainState, History]:
        """Loads the newest good checkpoint, and moves any after it aside."""
        folder, cure = self._workdir.checkpoints, "Their view of the workdir may lag: try again in a minute."
        cluster.check_agreement({"the saved steps": self._steps}, cure)
        state, record = checkpoints.newest_readable(
            folder, self._steps, lambda at: checkpoints.read_state(at, abstract, constants)
        )
        history = record.history
        if history.step > steps:
            raise InputError(
                f"{self._workdir.root} is already at step {history.step}, past the {steps} asked for. "
                "Ask for more steps, or go back with Checkpoints.rewind_to."
            )
        cluster.on_leader(lambda: self._clear_way_after(history.step))
        log.info("Resuming from step %d.", history.step)
        if self._wishes.rewind_to and not self._rewinding:
            log.info("This run has already gone back to step %d with these settings.", self._wishes.rewind_to)
        before = record.run["tuning"] | {"Run.steps": record.run["size"]["steps"]}
        if changed := differences_between(before, self._tuning | {"Run.steps": steps}):
            log.warning("Settings differ from those of the checkpoint:\n%s", "".join(changed).rstrip())
        if differences_between(record.run["data"], data):
            log.warning("The data order has changed, and starts from its beginning.")
            history.cursor = None
        return state, history

    def _clear_way_after(self, restored: int) -> None:
        if self._rewinding and self._workdir.metrics.exists():
            self._workdir.keep_copy(self._workdir.metrics)
        for step in checkpoints.saved_steps(self._workdir.checkpoints):
            if step > restored:
                self._workdir.set_aside(self._workdir.checkpoints / str(step))

    def _newest_run(self) -> dict[str, Any]:
        for step in self._steps:
            try:
                return checkpoints.read_record(self._workdir.checkpoints / str(step)).run
            except DamagedCheckpointError:
                continue  # `restore` reports it
        return {}

    def _refuse(self, differences: list[str], further_cure: str) -> None:
        if differences:
            root = self._workdir.root
            raise InputError(
                f"These settings contradict the run in {root}:\n{''.join(differences)}"
                f"To resume it, use the settings in {self._workdir.config}. To start a new run from its weights, "
                f"give --model {root} and another --workdir.{further_cure}"
            )


def differences_between(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    wanted = json.loads(json.dumps(wanted))
    return [
        f"  {key}: {value!r} there, {wanted[key]!r} here\n"
        for key, value in stored.items()
        if wanted.get(key, value) != value
    ]
