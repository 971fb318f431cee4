"""Planned rows to sharded arrays, through Grain: audio is decoded in threads, and batches wait on the devices."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import grain
import jax
import numpy as np
from jax.sharding import Mesh

from spmd_asr import partitioning, settings
from spmd_asr.input_pipeline import audio, manifest
from spmd_asr.input_pipeline.index import Index
from spmd_asr.input_pipeline.manifest import Utterance
from spmd_asr.input_pipeline.plan import Cursor, Plan, PlannedBatch
from spmd_asr.input_pipeline.rows import Clip, Row, RowFormat, RowLimits

log = logging.getLogger(__name__)

Batch = dict[str, jax.Array]
"""A family's row arrays, and for each row its `audio_seconds`, `clips` and `unreadable` clips."""


class Piece(NamedTuple):
    """What one evaluation row holds: an example, or one window of an example that is too long for a row."""

    example: int
    part: int
    parts: int


@contextlib.contextmanager
def training_batches(
    index: Index, rows: RowFormat, plan: Plan, cursor: Cursor, steps: int, mesh: Mesh, data: settings.Data
) -> Iterator[Iterator[tuple[Batch, PlannedBatch]]]:
    """The next `steps` batches, each with its place in the plan."""
    planned = _LookAhead(plan.batches(cursor))

    def load(step: int, row: int) -> Row:
        batch = planned[step]
        wanted = [_read(index, index.utterance(example), rows.limits) for example in batch.rows[row]]
        clips = [clip for clip in wanted if clip is not None]
        return rows.training_row(clips, batch.bucket) | _tallies(clips, len(wanted), rows.limits)

    with _prefetched(load, steps, plan.batch_size, mesh, data) as batches:
        yield ((batch, planned.release(step)) for step, batch in enumerate(batches))


def evaluation_pieces(index: Index, limits: RowLimits) -> list[Piece]:
    """Every readable example, shortest text first, so that the rows of a batch end at about the same time."""
    parts = np.ceil(index.column("samples") / limits.max_samples).astype(int)
    order = np.argsort(index.column("tokens"), kind="stable")
    return [Piece(example, part, int(parts[example])) for example in order.tolist() for part in range(parts[example])]


def evaluation_batches(
    index: Index, rows: RowFormat, pieces: Sequence[Piece], batch_size: int, mesh: Mesh, data: settings.Data
) -> contextlib.AbstractContextManager[Iterator[Batch]]:
    """The pieces in order, then padding. All batches share one bucket, and so one compile."""
    tokens, limits = index.column("tokens"), rows.limits
    with_loss = (tokens <= limits.buckets[-1]) & (index.column("samples") <= limits.max_samples)
    bucket = limits.bucket_for(tokens[with_loss].max(initial=1))

    def load(batch: int, row: int) -> Row:
        place = batch * batch_size + row
        if place >= len(pieces):
            return rows.evaluation_row(None, bucket, with_loss=False) | _tallies([], 0, limits)
        example, part, parts = pieces[place]
        whole = index.utterance(example)
        duration = (whole.duration or 0) / parts
        clip = _read(
            index, dataclasses.replace(whole, offset=whole.offset + part * duration, duration=duration), limits
        )
        encoded = rows.evaluation_row(clip, bucket, with_loss=with_loss[example])
        return encoded | _tallies([clip] if clip else [], 1, limits)

    return _prefetched(load, math.ceil(len(pieces) / batch_size), batch_size, mesh, data)


@contextlib.contextmanager
def _prefetched(
    load: Callable[[int, int], Row], count: int, batch_size: int, mesh: Mesh, data: settings.Data
) -> Iterator[Iterator[Batch]]:
    """Calls `load(batch, row)` for the rows that this host's devices hold."""
    local = partitioning.local_rows(mesh, batch_size)

    def to_devices(rows: Sequence[Row]) -> Batch:
        stacked = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        return partitioning.global_batch(mesh, batch_size, stacked)

    dataset = (
        grain.MapDataset.range(count * len(local))
        .map(lambda place: load(place // len(local), local[place % len(local)]))
        .to_iter_dataset(grain.ReadOptions(data.read_threads, max(len(local), data.read_threads)))
        .batch(len(local), batch_fn=to_devices)
    )
    iterator = iter(grain.experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=data.prefetch_batches))
    with contextlib.closing(iterator):
        yield iterator


def _read(index: Index, utterance: Utterance, limits: RowLimits) -> Clip | None:
    path = manifest.audio_path(index.manifest, utterance.audio)
    try:
        return Clip(utterance, audio.read_audio(path, utterance.offset, utterance.duration or 0, limits.sample_rate))
    except audio.UnreadableAudioError as error:
        log.warning("Skipping line %d of %s: %s", utterance.line, index.manifest, error)
        return None


def _tallies(clips: Sequence[Clip], wanted: int, limits: RowLimits) -> Row:
    seconds = sum(len(clip.samples) for clip in clips) / limits.sample_rate
    return {
        "audio_seconds": np.array(seconds, np.float32),
        "clips": np.array(len(clips), np.int32),
        "unreadable": np.array(wanted - len(clips), np.int32),
    }


class _LookAhead:
    """Gives reading threads random access to the plan's next batches, and forgets each once it is trained on."""

    def __init__(self, batches: Iterator[PlannedBatch]) -> None:
        self._batches = batches
        self._held: dict[int, PlannedBatch] = {}
        self._last, self._lock = -1, threading.Lock()

    def __getitem__(self, step: int) -> PlannedBatch:
        with self._lock:
            while self._last < step:
                self._last += 1
                self._held[self._last] = next(self._batches)
            return self._held[step]

    def release(self, step: int) -> PlannedBatch:
        with self._lock:
            return self._held.pop(step)
