"""Decodes the rows that no part holds yet, on all hosts, and then writes the manifests on one."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spmd_asr import storage
from spmd_asr.decoding.recognizer import Recording
from spmd_asr.decoding.transcriber import Job, Transcriber
from spmd_asr.errors import InputError
from spmd_asr.input_pipeline.examples import PAST_THE_END
from spmd_asr.input_pipeline.index import Index, check_unreadable
from spmd_asr.input_pipeline.sources.corpus import Corpus, open_corpus
from spmd_asr.labelling.manifest import Judge, Tally
from spmd_asr.labelling.parts import Decoded, Parts
from spmd_asr.models.parameters import Params
from spmd_asr.reporting.progress import Display
from spmd_asr.reporting.transcript_formats import phrase_json
from spmd_asr.settings import Settings
from spmd_asr.storage import Location
from spmd_asr.training import cluster, locks
from spmd_asr.training.checksums import checksums
from spmd_asr.training.compiles import CompileTimer
from spmd_asr.training.corpora import Indexer
from spmd_asr.training.evaluator import make_transcriber, normalizer_for
from spmd_asr.training.loaded_model import LoadedModel
from spmd_asr.training.preemption import StopRequest, stop_requests
from spmd_asr.training.scored_set import Heard, collect
from spmd_asr.training.transcribe import for_people
from spmd_asr.training.watchdog import Watchdog
from spmd_asr.training.workdir import check_shared

log = logging.getLogger(__name__)

MANIFEST, DROPPED, SUMMARY = "manifest.jsonl", "dropped.jsonl", "summary.json"


def label(settings: Settings, output: Location) -> dict[str, Any] | None:
    """The leader gets the summary."""
    settings, parts = for_people(settings, timestamps=True), Parts(output)
    with stop_requests() as stop, contextlib.ExitStack() as stack:
        with stop.interrupting():
            with cluster.together():
                corpus = _open_corpus(settings)
                parts.check_own()
            model = LoadedModel(settings)
            transcriber = make_transcriber(model.family, model.mesh, settings)
            cluster.on_leader(
                lambda: stack.enter_context(locks.lock(output, settings.cluster.heartbeat_timeout_seconds))
            )
            check_shared(output, "--output")
            indexer = Indexer(settings, model.family.rows, output / "index", recheck=not parts.spans())
            index = indexer.load(corpus, training=False, cuts=True)
            params = stack.enter_context(model.params())
        description = _describe(model.settings, index, params)
        cluster.on_leader(lambda: parts.claim(description))
        cluster.on_leader(indexer.save)
        _decode_the_rest(model, transcriber, params, index, parts, stop)
        summary: dict[str, Any] = {}
        with stop.interrupting():
            cluster.on_leader(lambda: summary.update(_write_manifests(model, index, parts, output)))
    return summary or None


def _open_corpus(settings: Settings) -> Corpus:
    sources = settings.data.scored_sources("eval", dataclasses.replace(settings.source, optional_text=True))
    if len(sources) != 1:
        raise InputError(f"`label` takes one corpus as --data, and was given {len(sources)}. Run it once for each.")
    return open_corpus(sources[0], ["train"], own_columns=True)


def _describe(settings: Settings, index: Index, params: Params) -> dict[str, Any]:
    """All that decides the hypotheses."""
    return {
        "the model's weights": hashlib.sha256(json.dumps(checksums(params), sort_keys=True).encode()).hexdigest()[:16],
        "the data, with its languages and tasks": f"{len(index)} rows with fingerprint {index.summary.fingerprint}",
        "Evaluation.max_new_tokens": settings.evaluation.max_new_tokens,
        **{f"Decoding.{name}": value for name, value in vars(settings.decoding).items()},
    }


def _decode_the_rest(
    model: LoadedModel, transcriber: Transcriber, params: Params, index: Index, parts: Parts, stop: StopRequest
) -> None:
    settings, limits, rows = model.settings, model.family.rows.limits, transcriber.rows_for(len(index))
    samples, done = index.column("samples"), cluster.gather(parts.spans() if cluster.is_leader() else None)[0] or []
    missing = list(plan_parts(np.ceil(samples / limits.max_samples), done, rows, settings.labelling.save_every))
    total = math.ceil(samples.sum() / limits.sample_rate)
    left = sum(int(samples[first:end].sum()) for first, end in missing) / limits.sample_rate
    if done:
        log.info("Carrying on: %d of %d rows are decoded.", sum(end - first for first, end in done), len(index))
    with (
        CompileTimer() as compiles,
        Watchdog(settings.run.watchdog_seconds, compiles) as watchdog,
        Display() as display,
    ):

        def on_progress(seconds: int, _: int) -> None:
            watchdog.feed()
            display.evaluated(min(int(total - left) + seconds, total - 1), total)
            stop.honour(place="while labelling")

        for first, end in missing:
            jobs = _jobs(index, first, end)
            heard = collect(transcriber(params, list(jobs.values()), rows, on_progress))
            by_row = {row: _decoded(heard[number]) for number, row in enumerate(jobs) if number in heard}
            # Judged before it is saved, so that mended files are decoded when the command is run again.
            clips = max(end - first, min(len(index), 10_000))
            check_unreadable(len(jobs) - len(heard), clips, settings.data, str(index.corpus.source.path))
            if cluster.is_leader():
                parts.write(first, list(map(by_row.get, range(first, end))))
            left -= samples[first:end].sum() / limits.sample_rate


def plan_parts(
    windows: np.ndarray, done: Sequence[Sequence[int]], rows: int, batches: int
) -> Iterator[tuple[int, int]]:
    """The spans of rows between those `done`. Each is a multiple of `rows`, with about `batches` of windows."""
    before = np.concatenate([[0], np.cumsum(np.maximum(windows, 1))])
    for (_, first), (last, _) in itertools.pairwise([(0, 0), *done, (len(windows), 0)]):
        while first < last:
            count = int(np.searchsorted(before, before[first] + rows * batches)) - first
            end = min(first + math.ceil(count / rows) * rows, last)
            yield first, end
            first = end


def _jobs(index: Index, first: int, end: int) -> dict[int, Job]:
    about = index.table.select(["samples", "to_end", "fault", "dropped"]).slice(first, end - first).to_pylist()
    return {
        row: Job(index.corpus.root, Recording(utterance, one["samples"]), one["to_end"])
        for row, utterance, one in zip(itertools.count(first), index.utterances(first, end - first), about)
        if one["samples"] and not one["fault"] and one["dropped"] != PAST_THE_END
    }


def _decoded(heard: Heard) -> Decoded:
    tokens = sum(phrase.tokens for phrase in heard.phrases)
    log_prob = sum(phrase.log_prob * phrase.tokens for phrase in heard.phrases)
    return {
        **({"language": heard.ending.language} if heard.ending.language else {}),
        "hypothesis": heard.text,
        "confidence": round(math.exp(log_prob / tokens), 4) if tokens else None,
        "timestamps": list(map(phrase_json, heard.phrases)),
    }


def _write_manifests(model: LoadedModel, index: Index, parts: Parts, output: Location) -> dict[str, Any]:
    settings, family, tally = model.settings, model.family, Tally()
    judge = Judge(index.corpus.root, output, settings.labelling, normalizer_for(family, settings), family.spoken_text)
    with contextlib.ExitStack() as stack:
        kept, dropped = (
            # A path that is not Unicode stays readable as a JSON escape.
            stack.enter_context(
                stack.enter_context(storage.staged_file(output / name)).open(
                    "w", encoding="utf-8", errors="backslashreplace"
                )
            )
            for name in (MANIFEST, DROPPED)
        )
        for first, decoded in parts:
            for line in judge.lines(index.utterances(first, len(decoded)), decoded):
                (dropped if "dropped" in line else kept).write(json.dumps(line, ensure_ascii=False) + "\n")
                tally.add(line)
    storage.write_json(output / SUMMARY, summary := tally.summary())
    return summary
