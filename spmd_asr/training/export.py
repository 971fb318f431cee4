"""The `export` job: a checkpoint as a folder that Transformers loads."""

import json
import logging
from pathlib import Path
from typing import Literal

import jax

from spmd_asr import settings, storage
from spmd_asr.errors import InputError
from spmd_asr.families.family import Family
from spmd_asr.families.registry import make_family
from spmd_asr.models.files import CARD, files_in
from spmd_asr.models.parameters import Params
from spmd_asr.reporting.model_card import card_metadata, write_card
from spmd_asr.training.program import mesh_for
from spmd_asr.training.source import open_source
from spmd_asr.training.workdir import Workdir

log = logging.getLogger(__name__)


def export(workdir: Workdir, step: int | Literal["best"] | None, output: Path, mesh: settings.Mesh) -> None:
    if not workdir.holds_a_run():
        raise InputError(f"{workdir.root} is not a workdir. Give the folder that `train` had as --workdir.")
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output} already exists. Choose a new or empty folder as --output.")
    model = settings.Model(name=str(workdir.root), step=step)
    source = open_source(model)
    family = make_family(source.files, model, settings.Targets())
    params, loaded_step = source.load_params(family, mesh_for(family, mesh, jax.devices()))
    write_export(output.resolve(), family, params, workdir, loaded_step or 0)


def write_export(output: Path, family: Family, params: Params, workdir: Workdir, step: int) -> None:
    """The folder appears whole or not at all. Its configs are those that the run recorded when it started."""
    files = files_in(workdir.model_files, str(workdir.root))
    results_file = workdir.predictions / str(step) / "results.json"
    results = json.loads(results_file.read_bytes()) if results_file.exists() else {}
    with storage.staged_folder(output) as staged:
        for name, path in files.paths.items():
            (staged / name).write_bytes(path.read_bytes())
        family.write_weights(staged, params)
        write_card(staged / CARD, card_metadata(files), step, results)
    log.info("Exported step %d to %s.", step, output)
