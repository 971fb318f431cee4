"""whisper-tiny on real speech: beside Transformers, and after a fine-tune in the programs that deploy it."""

import jiwer
import pytest
import soundfile
import torch
import transformers

import spmd_asr
from spmd_asr.scoring.normalizers import normalize
from tests.samples import corpus
from tests.samples.small_whisper import TINY


@pytest.fixture(scope="module")
def clips(shared_data):
    return corpus.rows_of(shared_data / "librispeech" / "all.jsonl")


def wer(reference, hypothesis):
    return jiwer.wer(normalize(reference), normalize(hypothesis))


def test_beams_timestamps_and_detection_agree_on_clips_beside_a_long_recording(clips, shared_data):
    short = [clips[3]["audio"], clips[50]["audio"], shared_data / "fleurs" / "fleurs-de-000.ogg"]
    long = shared_data / "long" / "121-121726.flac"
    mesh = ["Mesh.data=1", "Mesh.fsdp=4", "Mesh.tensor=2", "Decoding.fallback=False", "Evaluation.max_new_tokens=128"]
    *ours, whole = spmd_asr.transcribe(TINY, [*short, long], beams=2, gin_params=mesh)
    assert [one.language for one in ours] == ["en", "en", "de"]

    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(TINY).float()
    processor = transformers.WhisperProcessor.from_pretrained(TINY)
    for file, one in zip(short[:2], ours, strict=False):
        inputs = processor(
            soundfile.read(file)[0], sampling_rate=16_000, return_tensors="pt", return_attention_mask=True
        )
        output = theirs.generate(**inputs, num_beams=2, return_timestamps=True, return_segments=True, task="transcribe")
        (segments,) = output["segments"]
        assert [segment.text for segment in one.segments] == [
            processor.decode(segment["tokens"], skip_special_tokens=True).strip() for segment in segments
        ]
        duration = torch.tensor(soundfile.info(file).duration)
        times = [float(min(segment[edge], duration)) for segment in segments for edge in ("start", "end")]
        assert [time for segment in one.segments for time in (segment.start, segment.end)] == pytest.approx(times)

    assert wer(long.with_suffix(".txt").read_text(), whole.text) < 0.2
    assert whole.segments[-1].end == pytest.approx(soundfile.info(long).duration, abs=1.5)


def test_a_packed_fine_tune_in_an_aliased_language_transcribes_in_the_pipeline_and_in_faster_whisper(clips, tmp_path):
    import ctranslate2
    import faster_whisper

    manifest = corpus.write_manifest(tmp_path / "train.jsonl", [row | {"language": "tw"} for row in clips[:12]])
    bindings = ["Targets.language_aliases={'tw': 'en'}", "Model.freeze=['encoder']", "Mesh.fsdp=4", "Mesh.tensor=2"]
    export = spmd_asr.train(TINY, manifest, tmp_path / "run", steps=1, batch_size=4, gin_params=bindings).export
    audio, expected = soundfile.read(clips[60]["audio"], dtype="float32")[0], clips[60]["text"]

    pipeline = transformers.pipeline("automatic-speech-recognition", export)
    by_default = pipeline(audio, generate_kwargs={"num_beams": 1})["text"]
    assert wer(expected, by_default) < 0.3
    assert pipeline(audio, generate_kwargs={"num_beams": 1, "language": "<|tw|>"})["text"] == by_default

    copied = ["tokenizer.json", "preprocessor_config.json"]
    converted = ctranslate2.converters.TransformersConverter(export, copy_files=copied).convert(str(tmp_path / "ct2"))
    faster = faster_whisper.WhisperModel(converted, device="cpu", compute_type="float32")
    segments, found = faster.transcribe(audio, beam_size=1, without_timestamps=True)
    assert ("".join(segment.text for segment in segments), found.language) == (by_default, "en")
