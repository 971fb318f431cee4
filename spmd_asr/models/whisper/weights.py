"""Whisper's parameters to and from safetensors files in Transformers' PyTorch layout.

Here layers are stacked, kernels are transposed and the vocabulary is padded; there they are not.
"""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from spmd_asr.errors import InputError
from spmd_asr.models.parameters import ParameterSpec, Params, Shapes

_OUTPUT_PROJECTION = "proj_out.weight"


def read_weights(paths: Sequence[Path], specs: Mapping[str, ParameterSpec], shapes: Shapes, vocab_size: int) -> Params:
    """Reads one parameter at a time straight into its shards, so the host never holds the whole model."""
    with contextlib.ExitStack() as stack:
        stored = _open(paths, stack)
        _check(stored, specs, vocab_size, paths[0].parent if paths else "the model")
        params: Params = {}
        for name, spec in specs.items():
            tensors = [file.get_tensor(key) for file, key in map(stored.__getitem__, _torch_names(name, spec))]
            parts = [tensor.T if name.endswith(".kernel") else tensor for tensor in tensors]
            value = np.zeros(spec.shape, np.float32)
            if spec.axes[0] == "layers":
                np.stack(parts, out=value)
            else:
                value[: len(parts[0])] = parts[0]
            params[name] = jax.make_array_from_callback(spec.shape, shapes[name].sharding, value.__getitem__)
        return params


def write_weights(path: Path, params: Params, specs: Mapping[str, ParameterSpec], vocab_size: int) -> None:
    tensors = {}
    for name, spec in specs.items():
        value = np.asarray(params[name])[: vocab_size if spec.axes[0] == "vocab" else None]
        parts = value if spec.axes[0] == "layers" else [value]
        for torch_name, part in zip(_torch_names(name, spec), parts, strict=True):
            tensors[torch_name] = np.ascontiguousarray(part.T if name.endswith(".kernel") else part)
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    # safetensors makes its file readable by the owner alone.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _torch_names(name: str, spec: ParameterSpec) -> list[str]:
    module, _, leaf = name.rpartition(".")
    if module == "decoder.proj_out":
        return [_OUTPUT_PROJECTION]
    torch_name = f"model.{module}.{'bias' if leaf == 'bias' else 'weight'}"
    if spec.axes[0] != "layers":
        return [torch_name]
    return [torch_name.replace(".layers.", f".layers.{layer}.") for layer in range(spec.shape[0])]


def _torch_shape(name: str, spec: ParameterSpec, vocab_size: int) -> tuple[int, ...]:
    if spec.axes[0] == "vocab":
        return (vocab_size, *spec.shape[1:])
    shape = spec.shape[1:] if spec.axes[0] == "layers" else spec.shape
    return shape[::-1] if name.endswith(".kernel") else shape


def _open(paths: Sequence[Path], stack: contextlib.ExitStack) -> dict[str, tuple[Any, str]]:
    """Each tensor's file and key, by its name in `WhisperForConditionalGeneration`."""
    stored = {}
    for path in paths:
        try:
            file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot read the weights in {path} ({error}). Download or copy it again.") from error
        for key in file.keys():  # noqa: SIM118 (not a dict)
            stored[f"model.{key}" if key.startswith(("encoder.", "decoder.")) else key] = (file, key)
    return stored


def _check(
    stored: Mapping[str, tuple[Any, str]], specs: Mapping[str, ParameterSpec], vocab_size: int, source: Path | str
) -> None:
    wanted = {
        torch_name: _torch_shape(name, spec, vocab_size)
        for name, spec in specs.items()
        for torch_name in _torch_names(name, spec)
    }
    found = {name: tuple(file.get_slice(key).get_shape()) for name, (file, key) in stored.items()}
    faults = [f"{name} is missing" for name in wanted if name not in found]
    # Some files hold the tied output projection a second time.
    faults += [f"{name} is unexpected" for name in found if name not in wanted and name != _OUTPUT_PROJECTION]
    faults += [
        f"{name} is {found[name]}, not {shape}" for name, shape in wanted.items() if found.get(name, shape) != shape
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise InputError(
            f"The weights in {source} do not fit the config: {'; '.join(faults[:3])}{more}. "
            "Use the config that was saved with them, or set Model.from_scratch = True."
        )
