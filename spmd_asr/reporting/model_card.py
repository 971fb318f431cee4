"""The `README.md` of an export. It names no path of the machine that trained it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from spmd_asr import storage
from spmd_asr.models.files import CARD, ModelFiles

_FRONT_MATTER = re.compile(r"\A\s*---\s*\n(.*?)\n---", re.DOTALL)
_INHERITED = ("license", "license_name", "license_link", "base_model")


def card_metadata(files: ModelFiles) -> dict[str, Any]:
    """The YAML header of a model's card; empty if it has none that can be read."""
    text = files.paths[CARD].read_text("utf-8", errors="replace") if CARD in files.paths else ""
    header = _FRONT_MATTER.match(text)
    try:
        metadata = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError:
        return {}
    return metadata if isinstance(metadata, dict) else {}


def derived_metadata(base: ModelFiles, languages: Sequence[str]) -> dict[str, Any]:
    """For a model fine-tuned from `base`, whose licence it keeps."""
    metadata = {key: value for key, value in card_metadata(base).items() if key in _INHERITED}
    if not (Path(base.name).exists() or storage.in_bucket(base.name)):
        metadata["base_model"] = base.name
    about = {"library_name": "transformers", "pipeline_tag": "automatic-speech-recognition", "tags": ["spmd_asr"]}
    return metadata | {"language": list(languages)} | about


def write_card(path: Path, metadata: Mapping[str, Any], step: int, results: Mapping[str, Mapping[str, Any]]) -> None:
    origin = f" from {_plain(str(metadata['base_model']))}" if "base_model" in metadata else ""
    lines = [
        f"---\n{yaml.safe_dump(dict(metadata), sort_keys=False)}---\n",
        "# Speech recognition model\n",
        f"Trained{origin} for {step:,} steps with spmd_asr.\n",
    ]
    if scored := {name: scores for name, scores in results.items() if scores["examples"]}:
        lines += ["| Validation set | Examples | WER (%) | CER (%) |", "|---|---|---|---|"]
        lines += [
            f"| {_plain(name)} | {s['examples']} | {s['wer']:.2f} | {s['cer']:.2f} |" for name, s in scored.items()
        ]
    storage.write_text(path, "\n".join(lines).rstrip() + "\n")


def _plain(text: str) -> str:
    """Escaped, so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))
