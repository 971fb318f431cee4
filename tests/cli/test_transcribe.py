import json

import numpy as np
import pytest
import soundfile

import spmd_asr
from spmd_asr.input_pipeline import audio
from spmd_asr.input_pipeline.sources.subtitles import read_subtitles
from tests.samples import corpus, runs
from tests.samples.hosts import run_hosts

BINDINGS = ["Evaluation.max_new_tokens=4", "Decoding.temperatures=(0.5,)", "Decoding.timestamps=True"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for name, pitches in {"long": (300, 3100, 700), "short": (1500,), "middle": (700, 300)}.items():
        soundfile.write(folder / f"{name}.flac", np.concatenate([corpus.tone(one, 1.7) for one in pitches]), 16_000)
    return [folder / f"{name}.flac" for name in ("short", "long", "middle")]


@pytest.fixture
def transcribe(cli, small_model):
    bindings = [part for binding in BINDINGS for part in ("--gin_param", binding)]
    return lambda *given, **status: cli(
        "transcribe", "--model", small_model, *bindings, "--language", "en", *given, **status
    )


def test_files_come_out_in_order_and_as_they_would_alone_in_every_format(transcribe, small_model, files, tmp_path):
    found = [json.loads(line) for line in transcribe(*files, "--format", "json").out.splitlines()]
    assert [(one["file"], one["duration"]) for one in found] == list(zip(map(str, files), (1.7, 5.1, 3.4), strict=True))
    assert len(found[1]["segments"]) > len(found[0]["segments"]) > 0
    assert transcribe(*files).out.split("\n")[:-1] == [one["text"] for one in found]

    (alone,) = spmd_asr.transcribe(small_model, files[1], language="en", gin_params=BINDINGS)
    times = [(segment["start"], segment["end"]) for segment in found[1]["segments"]]
    assert [(round(segment.start, 3), round(segment.end, 3)) for segment in alone.segments] == times

    assert transcribe(*files, "--format", "vtt", "--output", tmp_path).out == ""
    assert [cue[:2] for cue in read_subtitles(tmp_path / "long.vtt")] == times
    assert "may hold corrections" in transcribe(files[0], "--format", "vtt", "--output", tmp_path, status=2).err


def test_two_hosts_write_what_one_does(transcribe, small_model, files, tmp_path):
    options = ["--model", small_model, "--language", "en", *(f"--gin_param={binding}" for binding in BINDINGS)]
    run_hosts(*[["transcribe", *options, *files, "--format", "srt", "--output", tmp_path / "two"]] * 2)
    transcribe(*files, "--format", "srt", "--output", tmp_path / "one")
    assert runs.contents(tmp_path / "two") == runs.contents(tmp_path / "one") != {}


def test_a_file_that_breaks_off_costs_only_its_own_transcript(transcribe, files, tmp_path, monkeypatch):
    def read(root, utterance, *rest, read=audio.read_audio, **options):
        if "long" in utterance.id and utterance.offset:
            raise audio.UnreadableAudioError("cut short")
        return read(root, utterance, *rest, **options)

    monkeypatch.setattr(audio, "read_audio", read)
    assert "long.flac cannot be read to its end" in transcribe(*files, "--output", tmp_path, status=2).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["middle.txt", "short.txt"]


def test_only_a_window_of_a_recording_is_read_at_a_time(transcribe, files, monkeypatch):
    spans = []

    def read(root, utterance, *rest, read=audio.read_audio, **options):
        spans.append((utterance.offset, utterance.duration))
        return read(root, utterance, *rest, **options)

    monkeypatch.setattr(audio, "read_audio", read)
    transcribe(files[1])
    assert max(duration for _, duration in spans) == 2
    assert sum(spans[-1]) == pytest.approx(5.1)


def test_bad_requests_are_refused_before_any_work(transcribe, files, tmp_path):
    assert "absent.wav does not exist" in transcribe(files[0], tmp_path / "absent.wav", status=2).err
    assert "is a folder" in transcribe(tmp_path, status=2).err
    assert "Give a folder as --output" in transcribe(*files, "--format", "srt", status=2).err
    assert "2 of the files" in transcribe(files[0], files[0], "--output", tmp_path, status=2).err
    with pytest.raises(spmd_asr.InputError, match="Save audio to a file"):
        spmd_asr.transcribe("model", np.zeros(3))
