"""cuDNN's attention in bfloat16 against the `xla` kernel in float32: outputs, and gradients of all three inputs."""

import functools
from typing import Any

from benchmarks.speed import devices
from benchmarks.speed.options import Options
from benchmarks.speed.sides import Turns, once
from benchmarks.speed.table import Findings, Row, Target

# Queries, keys, whether it is causal, and each row's keys before its padding.
_CASES = {
    "encoder": (1500, 1500, False, None),
    "decoder": (63, 63, True, None),
    "cross": (63, 1500, False, None),
    "padded": (399, 399, False, (399, 180)),
}
_ROWS, _HEADS, _DEPTH = 2, 6, 64


def run(options: Options) -> Findings:
    answer = once(compare)
    if not answer["errors"]:
        return Findings([Row("cuDNN attention", "not run: it needs an NVIDIA GPU with bfloat16", "", [])], answer)
    rows = [
        Row(f"cuDNN attention, {case}", "largest relative error", "xla", [max(errors)], Target("under", 0.02))
        for case, errors in answer["errors"].items()
    ]
    return Findings(rows, answer)


def compare() -> Turns:
    yield (device := devices.start_ours())
    serves = (device["platform"], device["dtype"]) == ("gpu", "bfloat16")
    yield {"errors": {name: _errors("cudnn", *case) for name, case in _CASES.items() if serves}}


def _errors(kernel: str, queries: int, keys: int, causal: bool, counts: tuple[int, ...] | None) -> list[float]:
    """The norm of each difference over that of the reference. NaN counts as an error without limit."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    from spmd_asr.models.attention import attend

    random = np.random.default_rng(0)
    scales = (queries, _DEPTH**-0.5), (keys, 1), (keys, 1), (queries, 1)  # the last is the output's gradient
    arrays = [jnp.asarray(random.normal(0, scale, (_ROWS, _HEADS, n, _DEPTH)), jnp.bfloat16) for n, scale in scales]

    @functools.partial(jax.jit, static_argnums=0)
    def results(kernel: str, *arrays: Any) -> list[Any]:
        options = {"causal": causal, "dropout_rate": 0, "keys": None, "key_counts": counts and jnp.array(counts)}
        output, pull_back = jax.vjp(functools.partial(attend, kernel=kernel, **options), *arrays[:3])
        return [array.astype(jnp.float32) for array in (output, *pull_back(arrays[3]))]

    found = results(kernel, *arrays)
    with jax.default_matmul_precision("highest"):
        expected = results("xla", *(array.astype(jnp.float32) for array in arrays))
    errors = [np.linalg.norm(one - other) / np.linalg.norm(other) for one, other in zip(found, expected, strict=True)]
    return np.nan_to_num(errors, nan=np.inf).tolist()
