"""How much of the plan's first batches is padding."""

import dataclasses
from typing import Any

import numpy as np

from spmd_asr.input_pipeline.composer import Composer, played_samples
from spmd_asr.input_pipeline.index import Index
from spmd_asr.input_pipeline.mixture import Mixture
from spmd_asr.input_pipeline.plan import Cursor, Plan, PlannedBatch

_ENOUGH_EXAMPLES = 30_000


def padding(index: Index, composer: Composer, batch_size: int, seed: int, *, tokens: bool) -> dict[str, Any] | None:
    """Shares from 0 to 1, with packing and without. None if the plan has no batch."""
    if not len(index.kept) or (not composer.targets.no_speech_kept_share and index.column("silent")[index.kept].all()):
        return None
    mixture, samples, window = Mixture([index]), index.column("samples"), composer.limits.max_samples
    figures: dict[str, Any] = {"batch_size": batch_size}
    for name, enabled in (("packed", True), ("unpacked", False)):
        chosen = dataclasses.replace(composer, packing=dataclasses.replace(composer.packing, enabled=enabled))
        batches = _first_blocks(Plan(mixture, chosen, batch_size, seed))
        rows = [row for batch in batches for row in batch.rows]
        examples = [example for row in rows for example in row.examples]
        audio = played_samples(samples[examples], np.array([speed for row in rows for speed in row.speeds])).sum()
        figures[name] = {"audio": 1 - int(audio) / (len(rows) * window), "clips_per_row": len(examples) / len(rows)}
        if tokens:
            places = batch_size * sum(batch.bucket for batch in batches)
            figures[name]["tokens"] = 1 - sum(row.tokens for row in rows) / places
    return figures


def _first_blocks(plan: Plan) -> list[PlannedBatch]:
    """Whole blocks, and no more than an epoch."""
    batches, examples = [], 0
    for batch in plan.batches(Cursor()):
        batches.append(batch)
        examples += sum(len(row.examples) for row in batch.rows)
        if not batch.following.batch and (batch.following.epoch or examples >= _ENOUGH_EXAMPLES):
            break
    return batches
