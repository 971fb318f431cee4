"""The `evaluate` job."""

import json

import jax

from spmd_asr import storage
from spmd_asr.errors import InputError
from spmd_asr.families.registry import make_family
from spmd_asr.reporting.progress import Display
from spmd_asr.settings import Settings
from spmd_asr.storage import Location
from spmd_asr.training import cluster
from spmd_asr.training.compilation_cache import use_compilation_cache
from spmd_asr.training.corpora import Indexer, open_scored_corpus
from spmd_asr.training.evaluator import Evaluator, Outcome
from spmd_asr.training.program import mesh_for
from spmd_asr.training.source import open_source


def evaluate(settings: Settings, output: Location) -> Outcome:
    """Writes `results.json` and `predictions.jsonl` in `output`."""
    with cluster.together():
        corpus = open_scored_corpus(settings)
        _check_no_other_results(output / "results.json", corpus.name)
        source = open_source(settings.model)
        targets = source.files.with_own_defaults(settings.targets)
        family = make_family(source.files, settings.model, targets)
        mesh = mesh_for(family, settings.mesh, jax.devices())
    indexer = Indexer(settings, family.rows, cache=None)
    evaluator = Evaluator(family, indexer.load(corpus, training=False), mesh, settings.evaluation, settings.data)
    cluster.on_leader(indexer.save)
    source.fetch()
    cluster.on_leader(lambda: storage.make_folder(output))
    use_compilation_cache(settings.run.compilation_cache)
    with jax.set_mesh(mesh), Display() as display:
        params, _ = source.load_params(family, mesh, settings.run.seed)
        outcome = evaluator(params, display.evaluated)
    cluster.on_leader(lambda: outcome.write(output))
    return outcome


def _check_no_other_results(results: Location, name: str) -> None:
    try:
        ours = not results.exists() or list(json.loads(results.read_bytes())) == [name]
    except (ValueError, TypeError):
        ours = False
    if not ours:
        raise InputError(f"{results} holds the results of other data. Choose another --output.")
