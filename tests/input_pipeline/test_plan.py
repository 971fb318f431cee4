import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies
from hypothesis import settings as hypothesis_settings

from spmd_asr.input_pipeline.index import Index
from spmd_asr.input_pipeline.plan import Cursor, Plan
from spmd_asr.input_pipeline.rows import RowLimits
from spmd_asr.settings import Packing

LIMITS = RowLimits(16_000, 480_000, (64, 128, 256, 448), shared_tokens=5)


def make_index(count, seed=0, **columns):
    random = np.random.default_rng(seed)
    seconds = np.minimum(random.gamma(3, 1.5, count) + 0.1, 30)
    drawn = {
        "samples": (seconds * 16_000).astype(int),
        "tokens": 6 + (seconds * random.uniform(1, 14, count)).astype(int),
        "language": random.choice(["en", "sv"], count),
        "task": random.choice(["transcribe", "translate"], count),
        "speaker": random.choice(["a", "b", None], count).tolist(),
        "packable": random.random(count) < 0.9,
        "dropped": [None] + ["reason" if draw < 0.1 else None for draw in random.random(count - 1)],
    }
    fixed = {name: value if isinstance(value, list) else [value] * count for name, value in columns.items()}
    table = pa.table(drawn | fixed)
    for name in ("speaker", "dropped"):
        table = table.set_column(table.column_names.index(name), name, table[name].cast(pa.string()))
    return Index(Path("data.jsonl"), table)


def one_language(count, **columns):
    return make_index(count, language="en", task="transcribe", packable=True, dropped=None, **columns)


def epoch_of(plan, epoch=0):
    for batch in plan.batches(Cursor(epoch)):
        yield batch
        if batch.following.epoch > epoch:
            return


def rows_of(plan, epoch=0):
    return [row for batch in epoch_of(plan, epoch) for row in batch.rows if row]


@hypothesis_settings(deadline=None, derandomize=True, max_examples=60, database=None)
@given(strategies.integers(1, 400), strategies.integers(1, 12), strategies.integers(0, 99), strategies.booleans())
def test_an_epoch_holds_each_kept_example_once_in_rows_that_fit(count, batch_size, seed, packed):
    index = make_index(count, seed)
    plan = Plan(index, LIMITS, Packing(enabled=packed), batch_size, seed)
    assert sorted(itertools.chain(*rows_of(plan))) == index.kept.tolist()
    for batch in epoch_of(plan):
        assert len(batch.rows) == batch_size
        for clips in (index.table.take(list(row)).to_pylist() for row in batch.rows if row):
            tokens = sum(clip["tokens"] - 5 for clip in clips) + 5
            assert tokens <= batch.bucket
            assert sum(clip["samples"] for clip in clips) <= LIMITS.max_samples
            assert len({(clip["language"], clip["task"]) for clip in clips}) == 1
            assert len(clips) == 1 or (packed and tokens <= 256 and all(clip["packable"] for clip in clips))


def test_a_cursor_leads_to_the_same_batches_across_blocks_and_epochs():
    plan = Plan(make_index(20_000), LIMITS, Packing(), 32, seed=3)
    batches = list(itertools.islice(plan.batches(Cursor()), 400))
    turns = [place for place, batch in enumerate(batches[:-4]) if batch.following.batch == 0]
    assert [batches[place].following for place in turns[:2]] == [Cursor(0, 1), Cursor(1, 0)]
    for place in (0, 17, turns[0] - 1, turns[0], turns[1]):
        assert list(itertools.islice(plan.batches(batches[place].following), 3)) == batches[place + 1 : place + 4]


def test_seeds_and_epochs_pack_differently():
    plans = [Plan(one_language(200), LIMITS, Packing(), 4, seed) for seed in (0, 1)]
    orders = [set(rows_of(plans[0])), set(rows_of(plans[0], epoch=1)), set(rows_of(plans[1]))]
    assert all(len(one & other) < 5 for one, other in itertools.combinations(orders, 2))


def test_a_quarter_of_the_rows_stay_single_and_the_rest_are_full():
    index = one_language(3000, tokens=20)
    rows, samples = rows_of(Plan(index, LIMITS, Packing(), 8, 0)), index.column("samples")
    assert np.mean([len(row) == 1 for row in rows]) == pytest.approx(0.25, abs=0.01)
    assert np.mean([samples[list(row)].sum() for row in rows if len(row) > 1]) > 0.9 * LIMITS.max_samples


def test_a_row_takes_its_own_speaker_first_and_then_others():
    speakers = ["a"] * 8 + ["b"] * 7
    index = one_language(15, samples=6 * 16_000, tokens=10, speaker=speakers)
    rows = rows_of(Plan(index, LIMITS, Packing(single_share=0), 1, 0))
    assert [len(row) for row in rows] == [5, 5, 5]
    assert sorted(len({speakers[example] for example in row}) for row in rows)[:2] != [2, 2]
    for row in rows:
        assert len(list(itertools.groupby(speakers[example] for example in row))) <= 2


def test_epochs_become_steps():
    plan = Plan(one_language(40), LIMITS, Packing(enabled=False), 4, 0)
    assert [plan.steps_in(epochs) for epochs in (0.01, 1, 2.5)] == [1, 10, 25]


def test_the_order_that_stored_cursors_point_into_never_changes():
    samples, tokens = [40_000 * (1 + n % 7) for n in range(16)], [8 + 9 * (n % 5) for n in range(16)]
    index = one_language(16, samples=samples, tokens=tokens, speaker=["a", "b"] * 8)
    assert [(batch.rows, batch.bucket) for batch in epoch_of(Plan(index, LIMITS, Packing(), 2, 7), 1)] == [
        (((13, 1, 15), (5,)), 64),
        (((9, 3, 11), (8, 0, 10, 2, 14, 7)), 128),
        (((6, 4), (12,)), 64),
    ]
