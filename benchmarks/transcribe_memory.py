"""The peak memory of `transcribe` on a short and a very long recording, with a small random Whisper.

Usage: python benchmarks/transcribe_memory.py SPEECH_FILE
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import soundfile

SIZES = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 1}
BINDINGS = ["Model.from_scratch=True", f"Model.config_overrides={SIZES}", "Evaluation.max_new_tokens=16"]
BINDINGS += ["Decoding.fallback=False", "Decoding.timestamps=False", "Run.compilation_cache=False"]


def main(speech: str) -> None:
    samples, rate = soundfile.read(speech, dtype="int16")
    command = [sys.executable, "-m", "spmd_asr", "transcribe", "--model", "openai/whisper-tiny", "--format", "json"]
    command += [part for binding in BINDINGS for part in ("--gin_param", binding)]
    for hours in (0.1, 8):
        with tempfile.TemporaryDirectory() as folder:
            with soundfile.SoundFile(path := Path(folder, "long.wav"), "w", rate, 1) as file:
                while file.frames < 3600 * hours * rate:
                    file.write(samples)
            process = subprocess.Popen([*command, path], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            print(f"{hours} hours: status {status}, peak {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
