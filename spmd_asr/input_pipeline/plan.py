"""The one global order of training batches. It depends on the index and the seed, never on hosts, workers or mesh.

An epoch is a shuffle of the examples, cut into blocks. Each block is packed, sorted into buckets and cut into
batches by itself, so resuming plans one block and replays nothing.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spmd_asr import settings
from spmd_asr.input_pipeline.index import Index
from spmd_asr.input_pipeline.packing import Item, pack
from spmd_asr.input_pipeline.rows import RowLimits

# A stored cursor points into the order that these numbers and this file's code give: neither may change.
_BLOCK_EXAMPLES_PER_ROW = 256
_MIN_BLOCK_EXAMPLES = 8192


class Cursor(NamedTuple):
    """The place of the next batch."""

    epoch: int = 0
    block: int = 0
    batch: int = 0


class PlannedBatch(NamedTuple):
    rows: tuple[tuple[int, ...], ...]  # the examples in each row; none in a padding row
    bucket: int
    following: Cursor


class Plan:
    def __init__(self, index: Index, limits: RowLimits, packing: settings.Packing, batch_size: int, seed: int) -> None:
        self.batch_size = batch_size
        self._limits, self._packing, self._seed, self._kept = limits, packing, seed, index.kept
        tasks = index.codes("task")
        groups = index.codes("language") * (tasks.max() + 1) + tasks
        samples, tokens, packable = map(index.column, ("samples", "tokens", "packable"))
        self._item_columns = (samples, tokens, groups, index.codes("speaker"), packable)
        self._block_size = batch_size * max(_BLOCK_EXAMPLES_PER_ROW, math.ceil(_MIN_BLOCK_EXAMPLES / batch_size))
        self._blocks = max(1, len(self._kept) // self._block_size)  # the last takes the remainder too

    def batches(self, cursor: Cursor) -> Iterator[PlannedBatch]:
        """Every batch from `cursor` on, without end."""
        for epoch in itertools.count(cursor.epoch):
            order = self._kept[_permutation(len(self._kept), self._seed, epoch)]
            for block in range(cursor.block, self._blocks):
                yield from self._plan_block(order, epoch, block)[cursor.batch :]
                cursor = Cursor()

    def steps_in(self, epochs: float) -> int:
        """The batches it takes to see `epochs` times the examples."""
        remaining = math.ceil(epochs * len(self._kept))
        for step, batch in enumerate(self.batches(Cursor()), start=1):
            remaining -= sum(map(len, batch.rows))
            if remaining <= 0:
                return step
        raise AssertionError("the plan has no end")

    def _plan_block(self, order: np.ndarray, epoch: int, block: int) -> list[PlannedBatch]:
        last = block == self._blocks - 1
        examples = order[block * self._block_size : None if last else (block + 1) * self._block_size]
        items = list(map(Item, examples.tolist(), *(column[examples].tolist() for column in self._item_columns)))
        rows = pack(items, self._limits, self._packing)
        rows.sort(key=lambda row: self._limits.bucket_for(row.tokens))
        # Rows left over in a bucket join the next one's first batch. The few empty places are spread over all
        # batches, as an update from a nearly empty batch would be mostly noise.
        count = math.ceil(len(rows) / self.batch_size)
        batches = []
        for place, part in enumerate(_permutation(count, self._seed, epoch, block).tolist(), start=1):
            chosen = rows[part * len(rows) // count : (part + 1) * len(rows) // count]
            padded = tuple(row.examples for row in chosen) + ((),) * (self.batch_size - len(chosen))
            next_block = Cursor(epoch + 1) if last else Cursor(epoch, block + 1)
            following = Cursor(epoch, block, place) if place < count else next_block
            batches.append(PlannedBatch(padded, self._limits.bucket_for(chosen[-1].tokens), following))
        return batches


def _permutation(size: int, *address: int) -> np.ndarray:
    """Built on the raw bit stream, which NumPy keeps the same across releases, unlike its shuffle."""
    bits = np.random.PCG64(np.random.SeedSequence([len(address), *address])).random_raw(size)
    return np.argsort(bits, kind="stable")
