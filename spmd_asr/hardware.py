"""What is known about accelerators, and their compiler flags."""

import os

import jax

from spmd_asr import settings

# By `device_kind`, in bfloat16.
_PEAK_TFLOPS = {"TPU v4": 275.0, "TPU v5 lite": 197.0, "TPU v5": 459.0, "TPU v6 lite": 918.0}


def apply_compiler_flags(hardware: settings.Hardware) -> None:
    """Takes effect only before JAX starts its backend."""
    for variable, flags in (("LIBTPU_INIT_ARGS", hardware.tpu_flags), ("XLA_FLAGS", hardware.xla_flags)):
        present = os.environ.get(variable, "").split()
        names = {flag.partition("=")[0] for flag in present}
        if added := [flag for flag in flags if flag.partition("=")[0] not in names]:
            os.environ[variable] = " ".join(added + present)


def peak_flops(hardware: settings.Hardware, device: jax.Device) -> float | None:
    """Operations a second of one device, if known."""
    tflops = hardware.peak_tflops or _PEAK_TFLOPS.get(device.device_kind)
    return tflops and tflops * 1e12
