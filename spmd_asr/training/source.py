"""Opens what `--model` names: a Hub model, a model folder, or a workdir."""

import dataclasses

from jax.sharding import Mesh

from spmd_asr import settings
from spmd_asr.errors import InputError
from spmd_asr.families.family import Family
from spmd_asr.models import files as model_files
from spmd_asr.models.parameters import Params, sharded_shapes
from spmd_asr.storage import Location
from spmd_asr.training import checkpoints, cluster
from spmd_asr.training.ranking import Ranking
from spmd_asr.training.workdir import Workdir


@dataclasses.dataclass(frozen=True)
class ModelSource:
    files: model_files.ModelFiles
    pretrained: settings.Model | None = None  # where there are weights in files
    workdir: Workdir | None = None
    steps: tuple[int, ...] = ()  # the workdir's checkpoints to try, in order

    def fetch(self) -> None:
        """Downloads the weights, which may take long, and sees that all hosts have the same model."""
        with cluster.together():
            weights = model_files.find_weights(self.pretrained) if self.pretrained else []
        if not cluster.is_alone():
            found = {path.name: model_files.sample_digest(path) for path in (*self.files.paths.values(), *weights)}
            cure = "Give every host the same model: pin Model.revision for a Hub model, and --step for a workdir."
            cluster.check_agreement(found | {"the model's checkpoints": list(self.steps)}, cure)

    def load_params(self, family: Family, mesh: Mesh, seed: int = 0) -> tuple[Params, int | None]:
        """The weights, already sharded, and the step of the checkpoint if they come from one."""
        shapes = sharded_shapes(family.parameters, mesh)
        if self.workdir is None:
            with cluster.together():
                return family.initial_params(shapes, seed), None

        def read(checkpoint: Location) -> tuple[Params, int]:
            return checkpoints.read_params(checkpoint, shapes), int(checkpoint.name)

        return checkpoints.newest_readable(self.workdir.checkpoints, self.steps, read)


def open_source(model: settings.Model) -> ModelSource:
    name = settings.required(model.name, "--model", "Model.name")
    workdir = Workdir(name)
    if not workdir.holds_a_run():
        if model.step is not None:
            raise InputError(f"A step was given, but {name} is not a workdir. Leave the step out.")
        return ModelSource(model_files.find_files(model), None if model.from_scratch else model)
    files = model_files.find_files(dataclasses.replace(model, name=str(workdir.model_files)))
    files = dataclasses.replace(files, name=name)
    return ModelSource(files) if model.from_scratch else ModelSource(files, None, workdir, _steps(workdir, model.step))


def _steps(workdir: Workdir, step: int | str | None) -> tuple[int, ...]:
    saved = checkpoints.saved_steps(workdir.checkpoints)
    if not saved:
        raise InputError(f"{workdir.root} has no checkpoint yet. Train there until the first save.")
    if step is None:
        return tuple(saved)
    if step == "best":
        best = Ranking(workdir.ranking).best()
        if best is None:
            raise InputError(f"{workdir.root} has no best step: it had no --eval-data. Choose from {saved[::-1]}.")
        step = best.step
    if step not in saved:
        raise InputError(f"{workdir.root} has no checkpoint of step {step}. Choose from {saved[::-1]}.")
    return (int(step),)
