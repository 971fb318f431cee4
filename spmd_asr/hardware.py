"""What is known about accelerators, and their compiler flags."""

import dataclasses
import os
import re

import jax

from spmd_asr import settings

Topology = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tpu:
    """A generation of TPU."""

    name: str
    device_kind: str
    tflops: float  # of a chip, in bfloat16
    cores: int  # in a chip. A slice's name counts cores, and JAX sees a chip as one device
    compiler_name: str
    topologies: tuple[Topology, ...]  # of the slices on offer, in chips


_SHEETS = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_BLOCKS = (
    *((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), (4, 4, 4), (4, 4, 8), (4, 4, 12)),
    *((4, 8, 8), (8, 8, 8), (8, 8, 12), (8, 8, 16), (8, 16, 16)),
)
TPUS = {
    tpu.name: tpu
    for tpu in (
        Tpu("v4", "TPU v4", 275, 2, "v4", _BLOCKS),
        Tpu("v5e", "TPU v5 lite", 197, 1, "v5e", _SHEETS),
        Tpu("v5p", "TPU v5", 459, 2, "v5", (*_BLOCKS, (16, 16, 16), (16, 16, 24))),
        Tpu("v6e", "TPU v6 lite", 918, 1, "v6e", _SHEETS),
    )
}

# Dense bfloat16, by the words of `device_kind`. The first match counts.
_GPU_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
}


def apply_compiler_flags(hardware: settings.Hardware) -> None:
    """Takes effect only before JAX starts its backend."""
    for variable, flags in (("LIBTPU_INIT_ARGS", hardware.tpu_flags), ("XLA_FLAGS", hardware.xla_flags)):
        present = os.environ.get(variable, "").split()
        names = {flag.partition("=")[0] for flag in present}
        if added := [flag for flag in flags if flag.partition("=")[0] not in names]:
            os.environ[variable] = " ".join(added + present)


def peak_flops(hardware: settings.Hardware, device: jax.Device) -> float | None:
    """Operations a second of one device, if known."""
    words = set(re.split(r"[ -]", device.device_kind))
    known = [tpu.tflops for tpu in TPUS.values() if device.device_kind in (tpu.device_kind, f"TPU {tpu.name}")]
    known += [tflops for name, tflops in _GPU_TFLOPS.items() if words.issuperset(name.split())]
    tflops = hardware.peak_tflops or next(iter(known), None)
    return tflops and tflops * 1e12


def is_ampere_or_later(device: jax.Device) -> bool:
    """Whether this is an NVIDIA GPU of compute capability 8.0 or more. AMD's capabilities are names, not numbers."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8


def has_bfloat16(device: jax.Device) -> bool:
    return device.platform == "tpu" or is_ampere_or_later(device)
