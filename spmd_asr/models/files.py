"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from spmd_asr import settings, storage
from spmd_asr.errors import InputError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
CARD = "README.md"
WEIGHTS = "model.safetensors"
PROCESSOR_FILES = (PREPROCESSOR_CONFIG, "processor_config.json")
TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "normalizer.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
_WEIGHT_FORMATS = (WEIGHTS, "pytorch_model.bin", "flax_model.msgpack")
_SAMPLE_BYTES = 4 * 2**20
_SMALL_FILES = (CONFIG, GENERATION_CONFIG, CARD, *PROCESSOR_FILES, *TOKENIZER_FILES)


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """Everything about a model but its weights: configs, tokenizer and card, by file name."""

    name: str
    paths: Mapping[str, Path]
    own: Mapping[str, Path] = dataclasses.field(default_factory=dict)  # before settings took any from elsewhere

    def json(self, file: str) -> dict[str, Any]:
        """A JSON file's content; empty if the model has no such file."""
        return _read_json(self.paths[file]) if file in self.paths else {}

    def with_own_defaults(self, targets: settings.Targets) -> settings.Targets:
        """Fills in the language and task that the model decodes in when none is named."""
        own = {key: value for key, value in self.json(GENERATION_CONFIG).items() if isinstance(value, str)}
        defaults: dict[str, Any] = {name: getattr(targets, name) or own.get(name) for name in ("language", "task")}
        return dataclasses.replace(targets, **defaults)


def files_in(folder: storage.Location, name: str) -> ModelFiles:
    return ModelFiles(name, _present(storage.local_folder(folder, _SMALL_FILES), _SMALL_FILES))


def sample_digest(path: Path) -> str:
    """Of a file's size and its two ends, which tells models apart without reading gigabytes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
        file.seek(max(size - _SAMPLE_BYTES, 0))
        return hashlib.sha256(b"%d" % size + start + file.read()).hexdigest()[:16]


def find_files(model: settings.Model) -> ModelFiles:
    """The files of `model.name`, and those that settings take from elsewhere."""
    name = settings.required(model.name, "--model", "Model.name")
    paths = own = _present(_fetch(name, _SMALL_FILES, model.revision, model.cache_dir), _SMALL_FILES)
    for source, files in (
        (model.config, (CONFIG,)),
        (model.tokenizer, TOKENIZER_FILES),
        (model.feature_extractor, PROCESSOR_FILES),
    ):
        if source is None:
            continue
        if files == (CONFIG,) and Path(source).is_file():
            found = {CONFIG: Path(source)}
        else:
            found = _present(_fetch(source, files, None, model.cache_dir), files)
        if not found:
            raise InputError(f"{source} has none of {', '.join(files)}. Name a model folder or Hub model that does.")
        paths = {file: path for file, path in paths.items() if file not in files} | found
    if CONFIG not in paths:
        raise InputError(f"{name} has no {CONFIG}. Give a Hub name, a model folder or a workdir as --model.")
    return ModelFiles(name, paths, own)


def find_weights(model: settings.Model) -> list[Path]:
    """The file of weights, or all of its shards. Only the best format that the model has is downloaded."""
    name = settings.required(model.name, "--model", "Model.name")
    for file in _WEIGHT_FORMATS:
        index = f"{file}.index.json"
        folder = _fetch(name, (file, index), model.revision, model.cache_dir)
        if (folder / file).is_file():
            return [folder / file]
        if (folder / index).is_file():
            shards = tuple(sorted(set(_read_json(folder / index).get("weight_map", {}).values())))
            folder = _fetch(name, shards, model.revision, model.cache_dir)
            return [folder / shard for shard in shards]
    raise InputError(
        f"{name} has no {' or '.join(_WEIGHT_FORMATS)}. If its weights are in another format, load them in "
        "Transformers and call save_pretrained. To start from random weights, set Model.from_scratch = True."
    )


def find_file(name: str, choices: Sequence[str], model: settings.Model) -> Path | None:
    """The first of `choices` that the model of this name has."""
    paths = (_fetch(name, (file,), model.revision, model.cache_dir) / file for file in choices)
    return next((path for path in paths if path.is_file()), None)


def _present(folder: Path, files: Sequence[str]) -> dict[str, Path]:
    return {file: folder / file for file in files if (folder / file).is_file()}


def _fetch(name: str, files: tuple[str, ...], revision: str | None, cache_dir: str | None) -> Path:
    """A local folder that holds those of `files` that the model has."""
    if storage.in_bucket(name):
        return _download(name, files)
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists() or name.startswith((".", "/", "~")):
        raise InputError(f"There is no model folder at {name}. Give the folder that holds {CONFIG}, or a Hub name.")
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, cache_dir=cache_dir, allow_patterns=list(files)
        )
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(f"The Hub model {name} has no revision {revision!r}. Correct Model.revision.") from error
    except (hub_errors.HFValidationError, hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
        if not _is_refusal(error):
            raise
        raise InputError(
            f"The model {name!r} is not a folder here, and the Hugging Face Hub does not offer it. Check the spelling "
            "(as in openai/whisper-small). For a private or gated model, set HF_TOKEN or run `hf auth login`."
        ) from error
    return Path(str(folder))


@functools.cache
def _download(folder: str, files: tuple[str, ...]) -> Path:
    return storage.local_folder(storage.locate(folder), files)


def _is_refusal(error: BaseException | None) -> bool:
    """Whether the name is at fault. An unreachable Hub is a crash instead, so that a supervisor tries again."""
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        return huggingface_hub.constants.HF_HUB_OFFLINE or _is_refusal(error.__cause__)
    if isinstance(error, hub_errors.HfHubHTTPError):
        return error.response.status_code in (400, 401, 403, 404)
    return isinstance(error, hub_errors.HFValidationError)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON ({error}). Restore it, or download the model again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore it, or download the model again.")
    return content
