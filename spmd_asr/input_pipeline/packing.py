"""Groups short clips into rows that fill the model's window."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from spmd_asr import settings
from spmd_asr.input_pipeline.rows import RowLimits

# How many clips that do not fit are passed over, in each queue, before a row counts as full.
_PATIENCE = 8


class Item(NamedTuple):
    example: int
    samples: int
    tokens: int
    group: int  # language and task: only clips of one group share a row
    speaker: int
    packable: bool


class PackedRow(NamedTuple):
    examples: tuple[int, ...]
    tokens: int


def pack(items: Sequence[Item], limits: RowLimits, packing: settings.Packing) -> list[PackedRow]:
    """Each item in exactly one row. A row opens with the next free item, then takes its speaker's, then others'."""
    if not packing.enabled:
        return [PackedRow((item.example,), item.tokens) for item in items]
    packer = _Packer(items, limits, min(packing.max_tokens, limits.buckets[-1]))
    rows, singles_owed = [], 0.0
    for item in items:
        if item.example in packer.taken:
            continue
        packer.taken.add(item.example)
        singles_owed += packing.single_share * item.packable
        if item.packable and singles_owed < 1:
            rows.append(packer.fill(item))
        else:
            singles_owed -= item.packable
            rows.append(PackedRow((item.example,), item.tokens))
    return rows


class _Packer:
    def __init__(self, items: Sequence[Item], limits: RowLimits, max_tokens: int) -> None:
        self.taken: set[int] = set()
        self._limits, self._max_tokens = limits, max_tokens
        # Queues are stored reversed, so that the next item is the cheap one to pop.
        self._queues: dict[tuple[int, int | None], list[Item]] = defaultdict(list)
        for item in reversed([item for item in items if item.packable]):
            self._queues[item.group, item.speaker].append(item)
            self._queues[item.group, None].append(item)

    def fill(self, first: Item) -> PackedRow:
        examples, samples, tokens = [first.example], first.samples, first.tokens
        for queue in (self._queues[first.group, first.speaker], self._queues[first.group, None]):
            passed_over: list[Item] = []
            while queue and len(passed_over) < _PATIENCE:
                item = queue.pop()
                if item.example in self.taken:
                    continue
                added_tokens = item.tokens - self._limits.shared_tokens
                if samples + item.samples > self._limits.max_samples or tokens + added_tokens > self._max_tokens:
                    passed_over.append(item)
                    continue
                self.taken.add(item.example)
                examples.append(item.example)
                samples, tokens = samples + item.samples, tokens + added_tokens
            queue.extend(reversed(passed_over))
        return PackedRow(tuple(examples), tokens)
