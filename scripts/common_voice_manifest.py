"""Writes a native manifest for a Common Voice TSV.

python scripts/common_voice_manifest.py cv-corpus/tw/train.tsv manifests/train.jsonl
"""

import argparse
import csv
import json
import os
from pathlib import Path

_COLUMNS = ("path", "sentence", "client_id", "locale")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tsv", type=Path)
    parser.add_argument("manifest", type=Path)
    arguments = parser.parse_args()
    if not arguments.tsv.is_file():
        parser.error(f"{arguments.tsv} is not a file")

    clips = Path(os.path.relpath(arguments.tsv.resolve().parent / "clips", arguments.manifest.resolve().parent))
    lines = []
    with arguments.tsv.open(encoding="utf-8-sig", newline="") as file:
        # Common Voice does not quote its fields, and its sentences hold unbalanced quotation marks.
        reader = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        for row in reader:
            if missing := [column for column in _COLUMNS if row.get(column) is None]:
                parser.error(
                    f"line {reader.line_num} of {arguments.tsv} has no {missing[0]!r}; give the TSV as released"
                )
            entry = {"id": Path(row["path"]).stem, "audio": str(clips / row["path"]), "text": row["sentence"]}
            lines.append(
                json.dumps(entry | {"speaker": row["client_id"], "language": row["locale"]}, ensure_ascii=False)
            )
    arguments.manifest.parent.mkdir(parents=True, exist_ok=True)
    arguments.manifest.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    main()
