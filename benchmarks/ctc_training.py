"""Times an epoch of CTC training beside PyTorch's, and reports each side's padding and peak memory.

    python benchmarks/ctc_training.py MANIFEST [--batch-size 4] [--max-seconds 8] [--rounds 2]

Our side takes the batches that `train` would. PyTorch takes those of Transformers' `LengthGroupedSampler`, each padded
only to its longest clip. Both have the checkpoint's dropout, LayerDrop and time masks, a frozen feature encoder,
clipping and AdamW. The sides take turns, each in a new process with a share of its epoch, so that only one is in
memory. Reading audio, compiling and one warm-up step in each process are not timed.
"""

import argparse
import json
import multiprocessing
import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

RATE = 16_000


class Batch(NamedTuple):
    step: Callable[[], float]  # gives the loss
    audio_seconds: float
    padded_seconds: float


Side = Callable[[argparse.Namespace, slice], Iterator[Batch]]


def our_batches(arguments: argparse.Namespace, share: slice) -> Iterator[Batch]:
    import jax
    import numpy as np

    from spmd_asr import partitioning
    from spmd_asr.cli.bindings import load_settings
    from spmd_asr.input_pipeline.batches import training_batches
    from spmd_asr.training.compilation_cache import use_compilation_cache
    from spmd_asr.training.setup import Setup
    from spmd_asr.training.state import create_state
    from spmd_asr.training.step import Requests
    from spmd_asr.training.workdir import Workdir

    values = {"Model.name": arguments.model, "Data.train": arguments.manifest, "Run.batch_size": arguments.batch_size}
    settings = load_settings([], [], values | {"Data.max_seconds": arguments.max_seconds})
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(settings, Workdir(folder))
    family, mesh, program, compiled = setup.family, setup.mesh, setup.program, {}
    use_compilation_cache(True)
    jax.set_mesh(mesh)
    state = create_state(
        setup.source.load_params(family, mesh)[0], family.parameters, program.optimizer, program.abstract
    )
    requests, key = partitioning.from_each_host(mesh, np.array(Requests())), jax.random.key(share.start)

    def step() -> float:
        nonlocal state
        state, report = jax.block_until_ready(compiled[place.bucket](state, batch, requests, key))
        return float(report.loss_sum) / int(report.loss_count)

    sizes = {"steps": setup.steps, "batch_size": setup.batch_size, "mesh": mesh, "data": settings.data}
    with training_batches(setup.feed.orders(None), family.rows, setup.augmenter, **sizes) as batches:
        own = list(batches)[share]
    for batch, place in own:
        if place.bucket not in compiled:
            compiled[place.bucket] = setup.train_step.lower(state, batch, requests, key).compile()
    for batch, place in own:  # noqa: B007 (`step` reads it)
        yield Batch(step, float(batch["audio_seconds"].sum()), batch["audio"].size / RATE)


def pytorch_batches(arguments: argparse.Namespace, share: slice) -> Iterator[Batch]:
    import numpy as np
    import soundfile
    import torch
    from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor
    from transformers.trainer_pt_utils import LengthGroupedSampler

    processor = Wav2Vec2Processor.from_pretrained(arguments.model)
    model = Wav2Vec2ForCTC.from_pretrained(arguments.model, attn_implementation="sdpa").float().train()
    torch.nn.init.uniform_(model.wav2vec2.masked_spec_embed)  # the checkpoint has none
    model.freeze_feature_encoder()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, betas=(0.9, 0.98), eps=1e-6, weight_decay=0, fused=True)
    manifest = Path(arguments.manifest)
    rows = map(json.loads, manifest.read_text("utf-8").splitlines())
    clips = [(soundfile.read(manifest.parent / row["audio"], dtype="float32")[0], row["text"]) for row in rows]
    clips = [clip for clip in clips if len(clip[0]) <= arguments.max_seconds * RATE]
    lengths, shuffle = [len(samples) for samples, _ in clips], torch.Generator().manual_seed(0)
    order = list(LengthGroupedSampler(arguments.batch_size, lengths=lengths, generator=shuffle))
    torch.manual_seed(share.start)
    np.random.seed(share.start)  # Transformers draws its masks from it

    def step() -> float:
        loss = model(**inputs, labels=labels).loss / (labels >= 0).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    for start in range(0, len(order), arguments.batch_size)[share]:
        audio, texts = map(list, zip(*(clips[n] for n in order[start : start + arguments.batch_size]), strict=True))
        inputs = processor.feature_extractor(audio, sampling_rate=RATE, padding=True, return_tensors="pt")
        ids = processor.tokenizer(texts, padding=True, return_tensors="pt")
        labels = ids.input_ids.masked_fill(ids.attention_mask == 0, -100)
        yield Batch(step, sum(map(len, audio)) / RATE, inputs.input_values.numel() / RATE)


def take_turn(side: Side, arguments: argparse.Namespace, share: slice) -> list[dict[str, float]]:
    steps: list[dict[str, float]] = []
    for batch in side(arguments, share):
        if not steps:
            batch.step()
        start = time.perf_counter()
        loss = batch.step()
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        sizes = {"audio": batch.audio_seconds, "padded": batch.padded_seconds}
        steps.append(sizes | {"seconds": seconds, "loss": loss, "peak": peak})
    return steps


def summary(turns: list[list[dict[str, float]]]) -> dict[str, object]:
    def ratio(steps: list[dict[str, float]], above: str, below: str) -> float:
        return sum(step[above] for step in steps) / sum(step[below] for step in steps)

    steps = [step for turn in turns for step in turn]
    return {
        "steps": len(steps),
        "audio_seconds": round(sum(step["audio"] for step in steps), 1),
        "audio_seconds_per_second": round(ratio(steps, "audio", "seconds"), 3),
        "by_round": [round(ratio(turn, "audio", "seconds"), 3) for turn in turns],
        "padding": round(1 - ratio(steps, "audio", "padded"), 3),
        "mean_loss": round(sum(step["loss"] for step in steps) / len(steps), 3),
        "peak_gb": round(max(step["peak"] for step in steps) / 1e9, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", help="JSON Lines, with mono audio at 16 kHz and text in the model's case")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-seconds", type=float, default=8, help="leave out longer clips, which need more memory")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    sides: dict[str, Side] = {"spmd_asr": our_batches, "pytorch": pytorch_batches}
    turns: dict[str, list[list[dict[str, float]]]] = {name: [] for name in sides}
    for number in range(arguments.rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:  # ABBA, against drift
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                share = slice(number, None, arguments.rounds)
                turns[name].append(process.submit(take_turn, sides[name], arguments, share).result())
    machine = f"{platform.machine()}, {multiprocessing.cpu_count()} cores"
    print(json.dumps({"machine": machine} | {name: summary(taken) for name, taken in turns.items()}, indent=2))


if __name__ == "__main__":
    main()
