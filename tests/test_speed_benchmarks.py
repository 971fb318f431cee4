"""How `make bench` judges and fails. The timings themselves are too slow for a test."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.speed import twi
from benchmarks.speed.table import Row, Target


@pytest.mark.parametrize(
    ("relation", "ratios", "result"),
    [("at least", [1, 2, 9], "met"), ("at least", [1, 1.9, 9], "missed"), ("under", [2], "missed")],
)
def test_the_median_decides(relation, ratios, result):
    assert Row("", "", "", ratios, Target(relation, 2)).result == result


@pytest.mark.parametrize(
    ("ours", "peer", "bound", "result"),
    [
        ([10, 10, 10], [20, 25, -40], "", "missed"),
        ([10, 10, 10], [20, -35, -40], "over", "met"),
        ([10, 10, 10], [-20, -25, -40], "over", "undecided"),
        ([-10, -10, 10], [40, 40, 40], "under", "undecided"),
        ([-10, -10, -10], [20, 20, 20], "under", "missed"),
        ([-10, -10, -10], [-40, -40, -40], "unknown", "undecided"),
    ],
)
def test_a_run_that_never_arrives_gives_only_a_bound(ours, peer, bound, result):
    """A negative time stands for a run that was cut off then."""
    row = twi._time_to_cer(*([{"seconds": abs(time), "arrived": time > 0} for time in side] for side in (ours, peer)))
    assert (row.bound, row.result) == (bound, result)


def test_missing_data_is_named_and_the_next_benchmark_still_runs(tmp_path):
    command = [sys.executable, "-m", "benchmarks.speed", "twi", "ctc", "--data", tmp_path, "--output", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 1
    assert "common-voice/tw/train.tsv is missing" in done.stdout
    assert "librispeech/all.jsonl is missing" in done.stdout
