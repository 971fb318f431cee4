"""Times our training step beside PyTorch's, on the same rows, in turn, and reports each side's peak memory.

    python benchmarks/train_step.py [--model openai/whisper-tiny] [--rounds 7]

Each side runs in its own process and sleeps while the other is timed. Our step includes the log-mel; PyTorch is
handed its features ready made, and its labels are padded only to the longest row.
"""

import argparse
import json
import multiprocessing
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np

ROWS, BUCKET = 4, 64
ROW_TOKENS = (64, 57, 49, 42)
_WARM_UP_ROUNDS = 2


def make_rows() -> dict[str, np.ndarray]:
    """Neither side's work depends on the values, so noise and arbitrary text tokens will do."""
    random = np.random.default_rng(0)
    return {
        "audio": random.normal(0, 0.1, (ROWS, 480_000)).astype(np.float32),
        "tokens": random.integers(1000, 40_000, (ROWS, BUCKET), np.int32),
        "loss_start": np.zeros(ROWS, np.int32),
        "loss_count": np.array(ROW_TOKENS, np.int32) - 1,
    }


def our_step(model_name: str) -> Callable[[], float]:
    import jax

    from spmd_asr import partitioning, settings
    from spmd_asr.families.registry import make_family
    from spmd_asr.training.optimizer import make_optimizer, make_schedule
    from spmd_asr.training.program import mesh_for
    from spmd_asr.training.source import open_source
    from spmd_asr.training.state import abstract_state, create_state
    from spmd_asr.training.step import Requests, make_train_step

    model, adamw = settings.Model(name=model_name, dtype="float32"), settings.Optimizer(schedule="constant")
    source = open_source(model)
    family = make_family(source.files, model, settings.Targets())
    mesh = mesh_for(family, settings.Mesh(), jax.devices()[:1])
    jax.set_mesh(mesh)
    optimizer = make_optimizer(adamw, family.parameters)
    abstract = abstract_state(family.parameters, optimizer, mesh)
    state = create_state(source.load_params(family, mesh)[0], family.parameters, optimizer, abstract)
    train_step = make_train_step(family, optimizer, make_schedule(adamw, 1), abstract, micro_batches=1, clip_norm=1.0)
    tallies = {name: np.zeros(ROWS, np.int32) for name in ("audio_seconds", "clips", "unreadable")}
    batch, key = partitioning.global_batch(mesh, ROWS, make_rows() | tallies), jax.random.key(0)
    requests = partitioning.from_each_host(mesh, np.array(Requests()))

    def step() -> float:
        nonlocal state
        state, report = jax.block_until_ready(train_step(state, batch, requests, key))
        return float(report.loss_sum) / int(report.loss_count)

    return step


def pytorch_step(model_name: str) -> Callable[[], float]:
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(model_name, attn_implementation="sdpa").float().train()
    model.model.encoder.embed_positions.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, betas=(0.9, 0.98), eps=1e-6, weight_decay=0, fused=True)
    rows = make_rows()
    extractor = WhisperFeatureExtractor.from_pretrained(model_name)
    features = extractor(list(rows["audio"]), sampling_rate=16_000, return_tensors="pt").input_features
    tokens = torch.from_numpy(rows["tokens"]).long()
    labels = tokens[:, 1:].masked_fill(torch.arange(BUCKET - 1) >= torch.from_numpy(rows["loss_count"])[:, None], -100)

    def step() -> float:
        loss = model(features, decoder_input_ids=tokens[:, :-1], labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def serve(make_step: Callable[[str], Callable[[], float]], model_name: str, connection: Connection) -> None:
    """Takes a step for each request, and answers with its seconds, its loss and the peak memory so far."""
    step = make_step(model_name)
    while connection.recv():
        start = time.perf_counter()
        loss = step()
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        connection.send({"seconds": seconds, "loss": loss, "peak_gb": peak / 1e9})


def spread(values: list[float]) -> dict[str, float]:
    return {name: round(pick(values), 3) for name, pick in (("median", statistics.median), ("min", min), ("max", max))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    context, sides = multiprocessing.get_context("spawn"), {}
    for name, make_step in (("spmd_asr", our_step), ("pytorch", pytorch_step)):
        sides[name], theirs = context.Pipe()
        context.Process(target=serve, args=(make_step, arguments.model, theirs), daemon=True).start()
        theirs.close()
    answers: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for _ in range(_WARM_UP_ROUNDS + arguments.rounds):
        for name, connection in sides.items():
            connection.send(True)
            answers[name].append(connection.recv())
    for connection in sides.values():
        connection.send(False)
    for child in multiprocessing.active_children():
        child.join()

    seconds = {name: [answer["seconds"] for answer in rounds[_WARM_UP_ROUNDS:]] for name, rounds in answers.items()}
    report = {
        "machine": f"{platform.machine()}, {multiprocessing.cpu_count()} cores",
        "time_ratio": spread([ours / theirs for ours, theirs in zip(*seconds.values(), strict=True)]),
        "seconds": {name: spread(values) for name, values in seconds.items()},
        "peak_gb": {name: round(rounds[-1]["peak_gb"], 2) for name, rounds in answers.items()},
        "last_loss": {name: round(rounds[-1]["loss"], 4) for name, rounds in answers.items()},
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
