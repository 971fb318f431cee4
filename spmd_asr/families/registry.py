"""Picks the family that a model's config asks for."""

from pathlib import Path

import jax

from spmd_asr import settings
from spmd_asr.errors import InputError
from spmd_asr.families.family import Family, Objective
from spmd_asr.families.whisper.family import WhisperFamily
from spmd_asr.families.whisper.objective import WhisperObjective
from spmd_asr.models.files import CONFIG, ModelFiles

_FAMILIES = {"whisper": WhisperFamily}
_OBJECTIVES = {"whisper": WhisperObjective}
_NONE = settings.Augmentation()
_PUBLISHED = Path(__file__).with_name("published")


def make_family(
    files: ModelFiles, model: settings.Model, targets: settings.Targets, augmentation: settings.Augmentation = _NONE
) -> Family:
    """For this process's devices."""
    return _FAMILIES[_model_type(files)](files, model, targets, augmentation, jax.local_devices()[0])


def make_objective(
    files: ModelFiles,
    model: settings.Model,
    targets: settings.Targets,
    device: jax.Device,
    augmentation: settings.Augmentation = _NONE,
) -> Objective:
    """The part of the family that needs only `config.json`, for a device that need not be here."""
    return _OBJECTIVES[_model_type(files)](files, model, targets, augmentation, device)


def published_config(model: settings.Model) -> ModelFiles | None:
    """The sizes of a Hub model that `gin/models/` names, without asking the Hub."""
    if model.name is None or model.config or model.revision:
        return None
    known = {f"{path.parent.name}/{path.stem}": path for path in _PUBLISHED.glob("*/*.json")}
    return ModelFiles(model.name, {CONFIG: known[model.name]}) if model.name in known else None


def _model_type(files: ModelFiles) -> str:
    model_type = files.json(CONFIG).get("model_type")
    if model_type not in _FAMILIES:
        raise InputError(
            f"{files.name} has the model_type {model_type!r}. Choose a model of type {' or '.join(_FAMILIES)}."
        )
    return str(model_type)
