"""Audio files, at any rate and channel count, to mono samples at the model's rate."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

# Manifests round their durations, and the headers of compressed files estimate them.
_SHORTFALL_SECONDS = 0.25
_UNKNOWN_LENGTH = 2**62


class UnreadableAudioError(Exception):
    """A missing or corrupt file. It costs one clip, not the run."""


def check_exists(path: Path) -> None:
    if not os.path.isfile(path):
        raise UnreadableAudioError(f"{path} does not exist")


def seconds_after(path: Path, offset: float) -> float:
    """The length of the file past `offset`, from its header."""
    with _opened(path) as file:
        if file.frames >= _UNKNOWN_LENGTH:
            raise UnreadableAudioError(f"{path} does not state its length; it may be cut short")
        seconds = float(file.frames / file.samplerate - offset)
    if seconds <= 0:
        raise UnreadableAudioError(f"{path} has no audio after {offset:g} s")
    return seconds


def sample_count(duration: float, sample_rate: int) -> int:
    return round(duration * sample_rate)


def read_audio(path: Path, offset: float, duration: float, sample_rate: int) -> np.ndarray:
    """At most `sample_count(duration, sample_rate)` float32 samples. Only that part of the file is decoded."""
    with _opened(path) as file:
        file_rate = file.samplerate
        if offset:
            file.seek(min(sample_count(offset, file_rate), file.frames))
        samples = file.read(sample_count(duration, file_rate), dtype="float32", always_2d=True).mean(axis=1)
    if not len(samples) or len(samples) / file_rate < duration - _SHORTFALL_SECONDS:
        raise UnreadableAudioError(
            f"{path} has {len(samples) / file_rate:.2f} s after {offset:g} s, not {duration:g} s"
        )
    if not np.isfinite(samples).all():
        raise UnreadableAudioError(f"{path} holds samples that are not numbers")
    if file_rate != sample_rate:
        samples = soxr.resample(samples, file_rate, sample_rate)
    return np.asarray(samples[: sample_count(duration, sample_rate)])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    check_exists(path)
    try:
        with soundfile.SoundFile(path) as file:
            yield file
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: a .raw file, which has no header
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise UnreadableAudioError(f"{path} cannot be decoded as WAV, FLAC, MP3, Ogg or AIFF ({reason})") from error
