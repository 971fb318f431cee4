"""Every setting. A class is a gin name and a field a binding; docs/settings.md is made from the docstrings."""

import dataclasses
import typing

from spmd_asr.errors import InputError
from spmd_asr.settings.ctc import Ctc
from spmd_asr.settings.data import Augmentation, Data, Packing, Targets
from spmd_asr.settings.decoding import Decoding
from spmd_asr.settings.distillation import Distillation
from spmd_asr.settings.hardware import Cluster, Hardware, Mesh
from spmd_asr.settings.labelling import Labelling
from spmd_asr.settings.lora import Lora
from spmd_asr.settings.model import Model
from spmd_asr.settings.reporting import Hub, Tracking
from spmd_asr.settings.source import Source
from spmd_asr.settings.training import Checkpoints, Evaluation, Optimizer, Profile, Run

__all__ = [
    "GROUPS",
    "Augmentation",
    "Checkpoints",
    "Cluster",
    "Ctc",
    "Data",
    "Decoding",
    "Distillation",
    "Evaluation",
    "Hardware",
    "Hub",
    "Labelling",
    "Lora",
    "Mesh",
    "Model",
    "Optimizer",
    "Packing",
    "Profile",
    "Run",
    "Settings",
    "Source",
    "Targets",
    "Tracking",
    "required",
]


@dataclasses.dataclass(frozen=True)
class Settings:
    """All groups. Only the code that wires a job together sees this; the rest takes the groups it uses."""

    run: Run = dataclasses.field(default_factory=Run)
    model: Model = dataclasses.field(default_factory=Model)
    lora: Lora = dataclasses.field(default_factory=Lora)
    distillation: Distillation = dataclasses.field(default_factory=Distillation)
    mesh: Mesh = dataclasses.field(default_factory=Mesh)
    hardware: Hardware = dataclasses.field(default_factory=Hardware)
    cluster: Cluster = dataclasses.field(default_factory=Cluster)
    data: Data = dataclasses.field(default_factory=Data)
    source: Source = dataclasses.field(default_factory=Source)
    targets: Targets = dataclasses.field(default_factory=Targets)
    packing: Packing = dataclasses.field(default_factory=Packing)
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)
    ctc: Ctc = dataclasses.field(default_factory=Ctc)
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    checkpoints: Checkpoints = dataclasses.field(default_factory=Checkpoints)
    decoding: Decoding = dataclasses.field(default_factory=Decoding)
    evaluation: Evaluation = dataclasses.field(default_factory=Evaluation)
    tracking: Tracking = dataclasses.field(default_factory=Tracking)
    hub: Hub = dataclasses.field(default_factory=Hub)
    labelling: Labelling = dataclasses.field(default_factory=Labelling)
    profile: Profile = dataclasses.field(default_factory=Profile)


GROUPS: dict[str, type] = typing.get_type_hints(Settings)
"""Each group, by its field of `Settings`."""


def required(value: str | None, flag: str, binding: str) -> str:
    if value is None:
        raise InputError(f"{flag} is missing. Give it, or bind {binding}.")
    return value
