import threading
import time

import jax
import pytest

from spmd_asr.training import cluster
from spmd_asr.training.compiles import CompileTimer
from spmd_asr.training.watchdog import Watchdog
from tests.samples.hosts import run_hosts

LIMIT = 0.5
HANG = """
import time
from spmd_asr.input_pipeline import audio
def stuck_on_a_dead_disk(*arguments):
    time.sleep(1000)
audio.read_audio = stuck_on_a_dead_disk
"""


@pytest.fixture
def ended(monkeypatch):
    event = threading.Event()
    monkeypatch.setattr(cluster, "abort", lambda status: event.set())
    return event


def test_a_hung_run_ends_as_a_crash_with_stack_traces(train_command, tmp_path):
    hosts = run_hosts(train_command(tmp_path, "Run.watchdog_seconds=4"), prelude=HANG, status=1)
    assert "Run.watchdog_seconds" in hosts.output()
    assert "in stuck_on_a_dead_disk" in hosts.output()


def test_a_long_compile_is_no_hang_but_silence_after_it_is(ended):
    with CompileTimer() as compiles, Watchdog(LIMIT, compiles):
        jax.jit(lambda: time.sleep(4 * LIMIT))()
        assert not ended.is_set()
        assert compiles.seconds >= 4 * LIMIT
        assert ended.wait(60)


def test_neither_steps_nor_another_hosts_compile_are_a_hang(ended, monkeypatch):
    with CompileTimer() as compiles, Watchdog(LIMIT, compiles) as watchdog:
        for _ in range(100):
            watchdog.feed()
            time.sleep(LIMIT / 40)
        monkeypatch.setattr(cluster, "postings", lambda topic: {"1": time.time()})
        assert not ended.wait(3 * LIMIT)
