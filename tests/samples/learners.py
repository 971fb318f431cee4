"""What `train` would train, without a run."""

import functools

from spmd_asr import settings
from spmd_asr.families.registry import make_family
from spmd_asr.training.learner import Learner
from spmd_asr.training.source import open_source


def learner_of(name, model=None, **groups):
    """`model` has further fields of `settings.Model`."""
    chosen = settings.Settings(model=settings.Model(name=str(name), **model or {}), **groups)
    source = open_source(chosen.model)
    return Learner(source, chosen, functools.partial(make_family, source.files, targets=chosen.targets))
