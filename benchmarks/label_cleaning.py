"""Swaps a tenth of a corpus's transcripts, and counts what `label` catches. It also kills a second run, to compare.

Usage: python benchmarks/label_cleaning.py LIBRISPEECH_MANIFEST NEW_FOLDER
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def main(manifest: Path, folder: Path) -> None:
    rows = [row | {"audio": str(manifest.resolve().parent / row["audio"])} for row in read(manifest)]
    bad = random.Random(0).sample(rows, len(rows) // 10)
    texts = [row["text"] for row in bad]
    for row, text in zip(bad, texts[1:] + texts[:1], strict=True):
        row["text"] = text
    folder.mkdir(parents=True)
    (folder / "swapped.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [sys.executable, "-m", "spmd_asr", "label", "--model", "openai/whisper-tiny", "--language", "en"]
    command += ["--data", folder / "swapped.jsonl", "--gin_param", "Labelling.save_every=4", "--output"]

    subprocess.run([*command, folder / "unbroken"], check=True)
    kept = {row["id"] for row in read(folder / "unbroken" / "manifest.jsonl")}
    missed = len(kept & {row["id"] for row in bad})
    print(
        f"Dropped {len(bad) - missed} of {len(bad)} bad rows; kept {len(kept) - missed} of {len(rows) - len(bad)} good."
    )

    with subprocess.Popen([*command, folder / "killed"]) as process:
        while process.poll() is None and len(list(folder.glob("killed/decoded/0*"))) < 2:
            time.sleep(0.1)
        process.kill()
    subprocess.run([*command, folder / "killed"], check=True)
    names = ("manifest.jsonl", "dropped.jsonl", "summary.json")
    same = all((folder / "killed" / name).read_bytes() == (folder / "unbroken" / name).read_bytes() for name in names)
    print(f"A run that ended with status {process.returncode} and was restarted wrote the same files: {same}.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
