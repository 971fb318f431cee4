"""Training on shards that are read in order, with no index and no full download.

Hosts that hold the same rows form a group, with its own shards and its own cursor. A group reads a window of clips,
shuffles and packs it, and deals out its rows. The cursor is where the window began and how many rows are dealt, so a
resume reads that one window again.
"""

import itertools
import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from spmd_asr.errors import InputError
from spmd_asr.input_pipeline import draws
from spmd_asr.input_pipeline.composer import Composer
from spmd_asr.input_pipeline.examples import UNREADABLE, Examiner, Example, planning_columns
from spmd_asr.input_pipeline.feed import Contents, Order, Place, RowOrder, Wanted
from spmd_asr.input_pipeline.sources.corpus import Corpus
from spmd_asr.input_pipeline.utterance import Utterance

log = logging.getLogger(__name__)

_ROWS_CHECKED_UP_FRONT = 8


class Group(NamedTuple):
    number: int
    total: int
    rows: int  # of each batch


class Position(NamedTuple):
    """Of the next row, in a group's part of one corpus."""

    epoch: int = 0
    shard: int = 0  # in this epoch's order
    row: int = 0  # as the shard counts
    seen: int = 0  # rows so far in this epoch


class _Window(NamedTuple):
    number: int
    start: list[Position]
    rows: list[RowOrder]


class StreamFeed:
    def __init__(
        self,
        corpora: Sequence[Corpus],
        weights: Sequence[float] | None,
        examiner: Examiner,
        composer: Composer,
        *,
        window: int,
        seed: int,
        group: Group,
    ) -> None:
        self._corpora, self._examiner, self._composer = corpora, examiner, composer
        self._window, self._seed, self._group = window, seed, group
        shares = np.array(weights or [1] * len(corpora))
        self._shares = shares / shares.sum()
        self._reported: set[str] = set()
        for corpus in corpora:
            if not corpus.shards():
                raise InputError(
                    f"{corpus.source.path} has no shards to stream. Leave Data.streaming off, which reads each file "
                    "only when it is needed, or make shards with `spmd-asr prepare`."
                )
        measures = [example.measure for corpus in corpora for example in self._first_examples(corpus)]
        summary = "; ".join(
            f"{corpus.name}: {len(corpus.shards()):,} shard(s), streamed, {share:.1%} of the mix"
            for corpus, share in zip(corpora, self._shares, strict=True)
        )
        self.contents = Contents(
            summary, sorted({m.language for m in measures}), sorted({m.task for m in measures}), None
        )

    def describe(self) -> dict[str, Any]:
        return {
            "Data.train": [f"a stream with fingerprint {corpus.fingerprint()[:16]}" for corpus in self._corpora],
            "its shares": self._shares.tolist(),
            "its rules for rows": self._examiner.fingerprint,
            "Data.shuffle_window": self._window,
            "the number of hosts with rows of their own, each with its part of the stream": self._group.total,
            **self._composer.describe(),
        }

    def steps_in(self, epochs: float) -> int:
        raise InputError("The length of a stream is unknown, so it has no epochs to count. Give --steps.")

    def orders(self, cursor: Any) -> Iterator[Order]:
        group, bucket = self._group, self._composer.limits.buckets[-1]
        own: Any = (
            cursor[str(group.number)] if cursor else {"window": 0, "start": [()] * len(self._corpora), "dealt": 0}
        )
        dealt, rows = own["dealt"], []
        windows = self._windows(own["window"], [Position(*at) for at in own["start"]])
        for window in _one_ahead(windows):
            for count, row in enumerate(window.rows[dealt:], start=dealt + 1):
                rows.append(row)
                if len(rows) == group.rows:
                    following = {"window": window.number, "start": list(map(list, window.start)), "dealt": count}
                    yield Order(rows, Place(bucket, group.rows * group.total, {str(group.number): following}))
                    rows = []
            dealt = 0

    def join_cursors(self, cursors: Sequence[Any]) -> Any:
        return {group: own for cursor in cursors for group, own in cursor.items()}

    def _first_examples(self, corpus: Corpus) -> list[Example]:
        """So that a wrong column or language is refused before any compile. They are the same on every host."""
        rows = itertools.islice(corpus.shards()[0].rows(), _ROWS_CHECKED_UP_FRONT)
        return self._examiner.examine(corpus, [one for raw, _ in rows if (one := corpus.utterance(raw))])

    def _windows(self, first: int, positions: list[Position]) -> Iterator[_Window]:
        readers = [self._read(number, position) for number, position in enumerate(positions)]
        for number in itertools.count(first):
            start, address = list(positions), (self._seed, self._group.number, number)
            chosen = np.searchsorted(
                np.cumsum(self._shares[:-1]), draws.uniform(self._window, *address, 1), side="right"
            )
            found: list[tuple[Corpus, Example]] = []
            for source, count in sorted(Counter(chosen.tolist()).items()):
                corpus, (utterances, ends) = (
                    self._corpora[source],
                    zip(*itertools.islice(readers[source], count), strict=True),
                )
                positions[source] = ends[-1]
                found += [(corpus, example) for example in self._examiner.examine(corpus, utterances)]
            yield _Window(number, start, self._rows(found, address))

    def _rows(self, found: Sequence[tuple[Corpus, Example]], address: tuple[int, ...]) -> list[RowOrder]:
        for corpus, example in found:
            if example.fault or (example.dropped and example.dropped not in self._reported):
                self._reported.add(str(example.dropped))
                reason = example.fault or f"{example.dropped} (others like it go unnamed)"
                log.warning("Skipping %s: %s", corpus.where(example.utterance), reason)
        kept = [found[place] for place in draws.permutation(len(found), *address, 2) if not found[place][1].dropped]
        reasons = Counter(example.dropped for _, example in found if example.dropped)
        if not kept:
            counts = ", ".join(f"{count} for {reason}" for reason, count in reasons.items())
            raise InputError(f"A whole window of the stream was dropped: {counts}. Mend those rows.")
        wanted = [Wanted(corpus, example.utterance) for corpus, example in kept]
        rows = self._composer.rows(
            np.arange(len(kept)), planning_columns([example for _, example in kept]), *address, 3
        )
        # Packing leaves a window's emptiest rows for last.
        shuffled = [rows[place] for place in draws.permutation(len(rows), *address, 4)]
        return [
            RowOrder(row, wanted.__getitem__, 0 if place else reasons[UNREADABLE]) for place, row in enumerate(shuffled)
        ]

    def _read(self, source: int, at: Position) -> Iterator[tuple[Utterance, Position]]:
        """The group's part of a corpus, over and over, each utterance with the position after it."""
        corpus, (number, count, _) = self._corpora[source], self._group
        # With too few shards to go round, every group reads them all, and keeps its share of the rows.
        shared = len(corpus.shards()) < count
        shards = corpus.shards() if shared else corpus.shards()[number::count]
        limit = corpus.source.limit and (corpus.source.limit if shared else -(-corpus.source.limit // count))
        while True:
            whole_epoch, empty = not at.seen, True
            # A limit keeps the first rows, so those must be the same in each epoch.
            order = range(len(shards)) if limit else draws.permutation(len(shards), self._seed, at.epoch, source, 0, 1)
            for place in range(at.shard, len(shards)):
                for raw, following in shards[order[place]].rows(at.row if place == at.shard else 0):
                    if at.seen == limit:
                        break
                    ours, at = (
                        not shared or at.seen % count == number,
                        Position(at.epoch, place, following, at.seen + 1),
                    )
                    if ours and (utterance := corpus.utterance(raw)):
                        empty = False
                        yield utterance, at
                if at.seen == limit:
                    break
            if whole_epoch and empty:
                raise InputError(
                    f"{corpus.source.path} has no rows for host group {number}. Give it more, or use fewer hosts."
                )
            at = Position(at.epoch + 1)


def _one_ahead(windows: Iterator[_Window]) -> Iterator[_Window]:
    """Reads the next window while this one is trained on, in a thread that does not hold up the process's exit."""

    def read(future: Future[_Window]) -> None:
        try:
            future.set_result(next(windows))
        except Exception as error:
            future.set_exception(error)

    def start() -> Future[_Window]:
        future: Future[_Window] = Future()
        threading.Thread(target=read, args=(future,), name="stream", daemon=True).start()
        return future

    coming = start()
    while True:
        window, coming = coming.result(), start()
        yield window
