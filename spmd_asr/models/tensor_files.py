"""Opens files of weights, whatever their format, as tensors in PyTorch's layout that are read on demand."""

import contextlib
import functools
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from spmd_asr.errors import InputError
from spmd_asr.models.flax_weights import read_flax


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


@contextlib.contextmanager
def open_tensors(paths: Sequence[Path]) -> Iterator[dict[str, Tensor]]:
    """By key. Those of later files win."""
    with contextlib.ExitStack() as stack:
        tensors: dict[str, Tensor] = {}
        for path in paths:
            read = {".bin": _pytorch, ".msgpack": _flax}.get(path.suffix)
            tensors |= read(path) if read else _safetensors(path, stack)
        yield tensors


def _safetensors(path: Path, stack: contextlib.ExitStack) -> dict[str, Tensor]:
    try:
        file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read the weights in {path} ({error}). Download or copy it again.") from error
    keys = file.keys()
    return {
        key: Tensor(tuple(file.get_slice(key).get_shape()), functools.partial(file.get_tensor, key)) for key in keys
    }


def _flax(path: Path) -> dict[str, Tensor]:
    return {key: Tensor(array.shape, array.view) for key, array in read_flax(path).items()}


def _pytorch(path: Path) -> dict[str, Tensor]:
    """A pickle, so it is opened by PyTorch's restricted reader, which runs no code of the file's."""
    try:
        import torch
    except ImportError as error:
        raise InputError(
            f"{path} is in PyTorch's own format, and PyTorch is not installed. Run: pip install 'spmd-asr[torch]'"
        ) from error

    def read(tensor: Any) -> np.ndarray:
        return np.asarray(tensor.detach().float().numpy())

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: Tensor(tuple(value.shape), functools.partial(read, value)) for key, value in content.items()}
    except Exception as error:  # PyTorch raises many kinds, and its messages advise turning the restriction off
        raise InputError(
            f"Cannot read the weights in {path} ({type(error).__name__}): it is damaged, or holds more than tensors. "
            "Download or copy it again, or save the model as safetensors."
        ) from error
