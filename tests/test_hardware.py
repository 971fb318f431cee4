import os
import subprocess
import sys
import types

import pytest

from spmd_asr import hardware, settings
from spmd_asr.cli.bindings import load_settings


def test_flags_in_the_environment_win(monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--a=mine")
    monkeypatch.setenv("XLA_FLAGS", "")
    for _ in range(2):
        hardware.apply_compiler_flags(settings.Hardware(tpu_flags=("--a=1", "--b=2"), xla_flags=("--c",)))
    assert (os.environ["LIBTPU_INIT_ARGS"], os.environ["XLA_FLAGS"]) == ("--b=2 --a=mine", "--c")


@pytest.mark.parametrize(
    ("kind", "peak"),
    [
        ("TPU v5 lite", 197e12),
        ("TPU v5", 459e12),
        ("TPU v5p", 459e12),
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA L4", 121e12),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
        ("cpu", None),
    ],
)
def test_the_peak_rate_is_looked_up_unless_it_is_set(kind, peak):
    device = types.SimpleNamespace(device_kind=kind)
    assert hardware.peak_flops(settings.Hardware(), device) == peak
    assert hardware.peak_flops(settings.Hardware(peak_tflops=2), device) == 2e12


def test_xla_knows_the_gpu_flags():
    """XLA ends the process at a flag that it does not know, on any platform."""
    flags = " ".join(load_settings(["hardware/gpu.gin"], [], {}).hardware.xla_flags)
    program = "import jax; print(jax.numpy.ones(2).sum())"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | {"XLA_FLAGS": flags}, capture_output=True)
    assert flags
    assert done.stdout == b"2.0\n", done.stderr
