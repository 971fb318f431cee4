"""Greedy transcripts by Transformers' `generate`."""

from collections.abc import Sequence
from typing import Any

from benchmarks.speed.clips import RATE, Clip
from benchmarks.speed.devices import Torch


def generate(model: Any, processor: Any, on: Torch, clips: Sequence[Clip], rows: int, **options: Any) -> list[str]:
    """Clips of like length share a batch, so that few rows wait for its longest text."""
    import torch

    order, texts = sorted(range(len(clips)), key=lambda number: clips[number].seconds), {}
    for start in range(0, len(order), rows):
        numbers = order[start : start + rows]
        audio = [clips[number].read() for number in numbers]
        features = processor.feature_extractor(audio, sampling_rate=RATE, return_tensors="pt", device=on.device)
        with torch.inference_mode(), on.autocast():
            inputs = features.input_features.to(on.device, model.dtype)
            tokens = model.generate(inputs, task="transcribe", num_beams=1, use_cache=True, **options)
        texts.update(zip(numbers, processor.batch_decode(tokens, skip_special_tokens=True), strict=True))
    return [texts[number].strip() for number in range(len(clips))]
