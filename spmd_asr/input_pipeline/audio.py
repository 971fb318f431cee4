"""Audio files, at any rate and channel count, to mono samples at the model's rate."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import soundfile
import soxr

from spmd_asr import storage
from spmd_asr.storage import Location

# Manifests round their durations, and the headers of compressed files estimate them.
_SHORTFALL_SECONDS = 0.25
_BUFFER_BYTES = 2**21
_UNKNOWN_LENGTH = 2**62


class UnreadableAudioError(Exception):
    """A missing or corrupt file. It costs one clip, not the run."""


def check_exists(path: Location) -> None:
    """In a bucket, where asking costs as much as reading, a missing file is found when it is read."""
    if not storage.in_bucket(path) and not os.path.isfile(path):
        raise UnreadableAudioError(f"{path} does not exist")


def seconds_after(path: Location, offset: float) -> float:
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


def read_audio(path: Location, offset: float, duration: float, sample_rate: int, *, to_end: bool = False) -> np.ndarray:
    """At most `sample_count(duration, sample_rate)` float32 samples. Only that part of the file is decoded.

    `to_end` says that the file was found to end there, so that more audio means that it has been replaced.
    """
    with _opened(path) as file:
        file_rate = file.samplerate
        if to_end and file.frames / file_rate > offset + duration + _SHORTFALL_SECONDS:
            raise UnreadableAudioError(f"{path} has grown since it was indexed; delete the workdir's index folder")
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
def _opened(path: Location) -> Iterator[soundfile.SoundFile]:
    check_exists(path)
    try:
        with _source(path) as source, soundfile.SoundFile(source) as file:
            yield file
    except FileNotFoundError as error:
        raise UnreadableAudioError(f"{path} does not exist") from error
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: a .raw file, which has no header
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise UnreadableAudioError(f"{path} cannot be decoded as WAV, FLAC, MP3, Ogg or AIFF ({reason})") from error


def _source(path: Location) -> contextlib.AbstractContextManager[Any]:
    return _BucketFile(path) if storage.in_bucket(path) else contextlib.nullcontext(path)


class _BucketFile:
    """Keeps a network error until the decoder is done, which would take it for the end of a corrupt file."""

    def __init__(self, path: Location) -> None:
        # Decoders read a few bytes at a time, and seek back and forth.
        self._file = io.BufferedReader(cast(io.RawIOBase, path.open("rb")), _BUFFER_BYTES)
        self.seek, self.tell = self._file.seek, self._file.tell
        self._error: Exception | None = None

    def read(self, size: int) -> bytes:
        try:
            return b"" if self._error else self._file.read(size)
        except Exception as error:
            self._error = error
            return b""

    def __enter__(self) -> "_BucketFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        if self._error:
            raise self._error
