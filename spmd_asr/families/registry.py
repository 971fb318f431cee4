"""Picks the family that a model's config asks for."""

from spmd_asr import settings
from spmd_asr.errors import InputError
from spmd_asr.families.family import Family
from spmd_asr.families.whisper.family import WhisperFamily
from spmd_asr.models.files import CONFIG, ModelFiles

_FAMILIES = {"whisper": WhisperFamily}


def make_family(files: ModelFiles, model: settings.Model, targets: settings.Targets) -> Family:
    model_type = files.json(CONFIG).get("model_type")
    if model_type not in _FAMILIES:
        raise InputError(
            f"{files.name} has the model_type {model_type!r}. Choose a model of type {' or '.join(_FAMILIES)}."
        )
    return _FAMILIES[model_type](files, model, targets)
