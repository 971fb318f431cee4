"""Whisper's parameters, as `WhisperForConditionalGeneration` stores them."""

from collections.abc import Sequence
from pathlib import Path

from spmd_asr.models.parameters import Params, Shapes
from spmd_asr.models.tensor_files import open_tensors
from spmd_asr.models.weights import Layout, Specs, read_params, write_params

_OUTPUT_PROJECTION = "proj_out.weight"


def layout(vocab_size: int) -> Layout:
    return Layout(_key, vocab_size)


def read_weights(paths: Sequence[Path], specs: Specs, shapes: Shapes, vocab_size: int) -> Params:
    with open_tensors(paths) as found:
        stored = {f"model.{key}" if key.startswith(("encoder.", "decoder.")) else key: found[key] for key in found}
        if "lm_head.weight" in stored:  # its name in Flax
            stored[_OUTPUT_PROJECTION] = stored.pop("lm_head.weight")
        if _OUTPUT_PROJECTION not in map(_key, specs):
            stored.pop(_OUTPUT_PROJECTION, None)  # some files hold the tied one a second time
        return read_params(stored, specs, shapes, layout(vocab_size), paths[0].parent)


def write_weights(path: Path, params: Params, specs: Specs, vocab_size: int) -> None:
    write_params(path, params, specs, layout(vocab_size))


def _key(name: str) -> str:
    module, _, leaf = name.rpartition(".")
    if module == "decoder.proj_out":
        return _OUTPUT_PROJECTION
    return f"model.{module}.{'bias' if leaf == 'bias' else 'weight'}"
