"""Synthesise the bundled demo corpus from the sentences in scripts/demo_sentences.

    pip install piper-tts soundfile soxr huggingface_hub
    python scripts/make_demo_corpus.py

Piper draws fresh noise for every clip, so a new run changes the audio and, a little, the word error rates.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice

SCRIPTS = Path(__file__).resolve().parent
SAMPLE_RATE = 16_000
SPEAKERS = ("ljspeech", "john")
OPUS_COMPRESSION = 0.93  # libsndfile's scale from 0 to 1; this is about 24 kbit/s


def load_voice(speaker: str) -> PiperVoice:
    """Download and load a speaker's medium-quality US English voice."""
    model = f"en/en_US/{speaker}/medium/en_US-{speaker}-medium.onnx"
    return PiperVoice.load(
        hf_hub_download("rhasspy/piper-voices", model),
        config_path=hf_hub_download("rhasspy/piper-voices", f"{model}.json"),
    )


def write_clip(voice: PiperVoice, text: str, path: Path) -> None:
    """Speak `text` into a 16 kHz mono Ogg Opus file."""
    audio = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)])
    # Piper normalises to full scale, and both resampling and Opus overshoot.
    audio = 0.8 * soxr.resample(audio, voice.config.sample_rate, SAMPLE_RATE)
    soundfile.write(path, audio, SAMPLE_RATE, format="OGG", subtype="OPUS", compression_level=OPUS_COMPRESSION)


def write_split(split: str, voices: dict[str, PiperVoice], output: Path) -> None:
    """Write a split's clips and its manifest, with the speakers taking turns."""
    sentences = (SCRIPTS / "demo_sentences" / f"{split}.txt").read_text(encoding="utf-8").splitlines()
    with (output / f"{split}.jsonl").open("w", encoding="utf-8") as manifest:
        for index, text in enumerate(sentences):
            clip_id = f"{split}-{index:03d}"
            audio = f"audio/{clip_id}.ogg"
            speaker = SPEAKERS[index % len(SPEAKERS)]
            write_clip(voices[speaker], text, output / audio)
            record = {"id": clip_id, "audio": audio, "text": text, "speaker": speaker, "language": "en"}
            manifest.write(json.dumps(record) + "\n")
    print(f"{split}: {len(sentences)} clips")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--output", type=Path, default=SCRIPTS.parent / "spmd_asr" / "demo_corpus", help="folder to write into"
    )
    output = parser.parse_args().output
    (output / "audio").mkdir(parents=True, exist_ok=True)
    voices = {speaker: load_voice(speaker) for speaker in SPEAKERS}
    for split in ("train", "test"):
        write_split(split, voices, output)


if __name__ == "__main__":
    main()
