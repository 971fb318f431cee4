"""The `export` job: a checkpoint as a folder that Transformers loads."""

import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
from jax.experimental import multihost_utils

from spmd_asr import settings, storage
from spmd_asr.errors import InputError
from spmd_asr.families.family import Family
from spmd_asr.families.registry import make_family
from spmd_asr.models.files import CARD, CONFIG, ModelFiles, files_in
from spmd_asr.models.parameters import Params
from spmd_asr.reporting.metrics_file import read_metrics
from spmd_asr.reporting.model_card import Recipe, card_metadata, card_text
from spmd_asr.scoring.outcome import read_results
from spmd_asr.storage import Location
from spmd_asr.training import cluster
from spmd_asr.training.adapter import adapter_of, marker_of
from spmd_asr.training.checksums import digest
from spmd_asr.training.program import mesh_for
from spmd_asr.training.source import open_source
from spmd_asr.training.workdir import Workdir

log = logging.getLogger(__name__)

STAMP = "spmd_asr.json"


def export(
    workdir: Workdir, step: int | Literal["best"] | None, output: Location, mesh: settings.Mesh, *, adapter: bool
) -> None:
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
    trained = source.load_trained(family, mesh_for(family, mesh, jax.devices()))
    family, params, loaded_step, _ = adapter_of(trained, workdir) if adapter else trained
    write_export(storage.absolute(output), family, params, workdir, loaded_step)


def finish_run(family: Family, params: Params, workdir: Workdir, step: int) -> None:
    """Leaves these weights in the workdir's export. Users add to that folder, so it is never written over."""
    folder, stamp = workdir.export, _stamp(params, step)
    stored = _stored_stamp(folder) if cluster.is_leader() else {}
    if cluster.gather(stamp.items() <= stored.items())[0]:
        log.info("%s already holds step %d.", folder, step)
        cluster.on_leader(lambda: _renew_card(workdir, step, stored))
        return
    cluster.on_leader(lambda: workdir.set_aside(folder) if storage.names_in(folder) else None)
    write_export(folder, family, params, workdir, step)


def write_export(output: Location, family: Family, params: Params, workdir: Workdir, step: int) -> None:
    write = model_writer(family, params, workdir, step)
    cluster.on_leader(lambda: write(output))
    log.info("Exported step %d to %s.", step, output)


def model_writer(family: Family, params: Params, workdir: Workdir, step: int) -> Callable[[Location], None]:
    """Every host calls this, and the leader alone what it returns.

    The folder appears whole or not at all. Its configs are those that the run recorded when it started.
    """
    whole, stamp = params if cluster.is_alone() else _gather_on_leader(params), _stamp(params, step)

    def write(output: Location) -> None:
        files = files_in(workdir.model_files, str(workdir.root))
        with storage.staged_folder(output, marker=marker_of(family)) as staged:
            for name, path in files.paths.items():
                (staged / name).write_bytes(path.read_bytes())
            family.write_weights(staged, whole)
            _write_card(staged, _card(files, workdir, step), stamp)

    return write


def _card(files: ModelFiles, workdir: Workdir, step: int) -> str:
    results = read_results(workdir.predictions / str(step))
    return card_text(card_metadata(files), Recipe.read(workdir.card), step, results, read_metrics(workdir.metrics))


def _write_card(folder: Location, card: str, stamp: dict[str, Any]) -> None:
    storage.write_text(folder / CARD, card)
    storage.write_text(folder / STAMP, json.dumps(stamp | {"card": _digest(card.encode())}) + "\n")


def _renew_card(workdir: Workdir, step: int, stamp: dict[str, Any]) -> None:
    """A finished run may be given a licence or a repository later. A card that the user has edited stays."""
    card, path = _card(files_in(workdir.model_files, str(workdir.root)), workdir, step), workdir.export / CARD
    if (wanted := _digest(card.encode())) == stamp.get("card"):
        return
    if not path.exists() or _digest(path.read_bytes()) in (stamp.get("card"), wanted):
        _write_card(workdir.export, card, stamp)
    else:
        log.warning("%s stays as it is, since it may have been edited. Delete it to get one with these settings.", path)


def _stamp(params: Params, step: int) -> dict[str, Any]:
    return {"format_version": 1, "step": step, "weights": digest(params)}


def _stored_stamp(folder: Location) -> dict[str, Any]:
    """Empty unless the folder is a whole export."""
    try:
        return dict(json.loads((folder / STAMP).read_bytes())) if (folder / CONFIG).exists() else {}
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _gather_on_leader(params: Params) -> Params:
    """One tensor at a time, so that no device holds the whole model. Other hosts take part, and keep nothing."""
    whole = {}
    for name, value in params.items():
        gathered = multihost_utils.process_allgather(value, tiled=True)
        if cluster.is_leader():
            whole[name] = gathered
    return whole
