"""The `export` job: a checkpoint as a folder that Transformers loads."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Literal

import jax
from jax.experimental import multihost_utils

from spmd_asr import settings, storage
from spmd_asr.errors import InputError
from spmd_asr.families.family import Family
from spmd_asr.families.registry import make_family
from spmd_asr.models.files import CARD, CONFIG, files_in
from spmd_asr.models.parameters import Params
from spmd_asr.reporting.model_card import card_metadata, write_card
from spmd_asr.storage import Location
from spmd_asr.training import cluster
from spmd_asr.training.checksums import checksums
from spmd_asr.training.program import mesh_for
from spmd_asr.training.source import open_source
from spmd_asr.training.workdir import Workdir

log = logging.getLogger(__name__)

STAMP = "spmd_asr.json"


def export(workdir: Workdir, step: int | Literal["best"] | None, output: Location, mesh: settings.Mesh) -> None:
    model = settings.Model(name=str(workdir.root), step=step)
    with cluster.together():
        if not workdir.holds_a_run():
            raise InputError(f"{workdir.root} is not a workdir. Give the folder that `train` had as --workdir.")
        if output.is_file() or storage.names_in(output):
            raise InputError(f"{output} already exists. Choose a new or empty folder as --output.")
        if storage.absolute(output) == Path.cwd():
            raise InputError("--output is the current folder, which an export would replace. Name a new folder.")
        source = open_source(model)
        family = make_family(source.files, model, settings.Targets())
    source.fetch()
    params, loaded_step = source.load_params(family, mesh_for(family, mesh, jax.devices()))
    write_export(storage.absolute(output), family, params, workdir, loaded_step or 0)


def finish_run(family: Family, params: Params, workdir: Workdir, step: int) -> None:
    """Leaves these weights in the workdir's export. Users add to that folder, so it is never written over."""
    folder, stamp = workdir.export, _stamp(params, step)
    whole = cluster.is_leader() and (folder / CONFIG).exists() and (folder / STAMP).exists()
    if cluster.gather(whole and (folder / STAMP).read_text() == stamp)[0]:
        log.info("%s already holds step %d.", folder, step)
        return
    cluster.on_leader(lambda: workdir.set_aside(folder) if storage.names_in(folder) else None)
    write_export(folder, family, params, workdir, step)


def write_export(output: Location, family: Family, params: Params, workdir: Workdir, step: int) -> None:
    """The folder appears whole or not at all. Its configs are those that the run recorded when it started."""
    whole, stamp = params if cluster.is_alone() else _gather_on_leader(params), _stamp(params, step)

    def write() -> None:
        files = files_in(workdir.model_files, str(workdir.root))
        results_file = workdir.predictions / str(step) / "results.json"
        results = json.loads(results_file.read_bytes()) if results_file.exists() else {}
        with storage.staged_folder(output, marker=CONFIG) as staged:
            for name, path in files.paths.items():
                (staged / name).write_bytes(path.read_bytes())
            family.write_weights(staged, whole)
            write_card(staged / CARD, card_metadata(files), step, results)
            (staged / STAMP).write_text(stamp)

    cluster.on_leader(write)
    log.info("Exported step %d to %s.", step, output)


def _stamp(params: Params, step: int) -> str:
    weights = hashlib.sha256(json.dumps(checksums(params), sort_keys=True).encode()).hexdigest()
    return json.dumps({"format_version": 1, "step": step, "weights": weights}) + "\n"


def _gather_on_leader(params: Params) -> Params:
    """One tensor at a time, so that no device holds the whole model. Other hosts take part, and keep nothing."""
    whole = {}
    for name, value in params.items():
        gathered = multihost_utils.process_allgather(value, tiled=True)
        if cluster.is_leader():
            whole[name] = gathered
    return whole
