"""Hugging Face data sets. `datasets` tells which files make up a split, and our own readers read them."""

import concurrent.futures
import contextlib
import glob
import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from spmd_asr import settings, storage
from spmd_asr.errors import InputError, causes
from spmd_asr.input_pipeline.sources import formats, splits
from spmd_asr.input_pipeline.sources.arrow import ArrowReader
from spmd_asr.input_pipeline.sources.parquet import ParquetReader
from spmd_asr.input_pipeline.sources.reader import Reader
from spmd_asr.input_pipeline.sources.webdataset import WebDatasetReader
from spmd_asr.storage import Location

_READERS = {"parquet": ParquetReader, "webdataset": WebDatasetReader, "arrow": ArrowReader}
_MANIFESTS = ("csv", "json")
_HUB_FILE = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<commit>[^/]+)/(?P<name>.+)")


def resolve(source: settings.Source, default_splits: Sequence[str], *, streaming: bool) -> tuple[str, Reader] | Location:
    """The split and its reader, or a local folder whose layout is still to be found."""
    path = os.path.expanduser(settings.required(source.path, "The name of a data set", "Source.path"))
    if storage.in_bucket(path):
        raise InputError(f"{path} is in a bucket, and the format 'datasets' is for the Hub and disks. Leave it unset.")
    if is_saved(Path(path)):
        return _saved(Path(path), source, default_splits)
    layout, files = _data_files(path, source)
    if layout not in (*_READERS, *_MANIFESTS):
        folder = posixpath.commonpath([posixpath.dirname(_name(file)) for each in files.values() for file in each])
        return _snapshot(next(iter(files.values()))[0], folder, source, streaming=streaming) / folder
    split = splits.choose(files, source.split, default_splits, path)
    chosen = files[split]
    if layout in _MANIFESTS:  # their audio may be anywhere in the repository
        root = _snapshot(chosen[0], "", source, streaming=streaming)
        manifests = [root / _name(file) for file in chosen]
        return split, formats.reader_of(formats.of_file(manifests[0]), manifests, root, source)
    if not _HUB_FILE.match(chosen[0]):
        return split, _READERS[layout](chosen, Path(path).resolve(), source)
    if streaming:
        return split, _READERS[layout](chosen, Path(), source)
    with _explained(path), concurrent.futures.ThreadPoolExecutor(8) as pool:
        local = list(pool.map(lambda file: _download(file, source), chosen))
    return split, _READERS[layout](local, Path(local[0].removesuffix(_name(chosen[0]))), source)


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def _saved(folder: Path, source: settings.Source, default_splits: Sequence[str]) -> tuple[str, Reader]:
    try:
        if (folder / "dataset_dict.json").is_file():
            names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            split = splits.choose(names, source.split, default_splits, folder)
            folder /= split
        else:
            split = splits.choose([folder.resolve().name], source.split, (), folder)
        files = [folder / file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder} is not as `save_to_disk` leaves it ({error}). Save the data set again.") from error
    return split, ArrowReader(files, folder, source)


def _data_files(path: str, source: settings.Source) -> tuple[str, dict[str, list[str]]]:
    """The name of the layout, and the files of each split: absolute paths, or `hf://` URLs with their commit."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{path} is read as a Hugging Face data set, which needs an extra: pip install 'spmd-asr[datasets]'. "
            "If you meant a file or folder, check its path."
        ) from error
    # Neither is needed to list files, and each is a request to a server other than the Hub.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    place = os.path.abspath(path) if os.path.isdir(path) else path  # a folder may be named like a layout
    with _explained(path):
        builder = datasets.load_dataset_builder(place, source.config, revision=source.revision, cache_dir=source.cache_dir)
    if builder.name == "cache":  # what `datasets` falls back on, whatever went wrong
        raise ConnectionError(f"Cannot list the files of {path} on the Hub.")
    files = {str(split): list(each) for split, each in (builder.config.data_files or {}).items() if each}
    if not files:
        raise InputError(f"{path} has no data files. Check Source.path and Source.config.")
    return builder.name, files


def _name(file: str) -> str:
    """Within its repository. A local file keeps its absolute path."""
    return on_hub["name"] if (on_hub := _HUB_FILE.match(file)) else file


def _repository(file: str, source: settings.Source) -> dict[str, Any]:
    on_hub = _HUB_FILE.match(file)
    assert on_hub
    cache = source.cache_dir and os.path.expanduser(source.cache_dir)
    return {"repo_id": on_hub["repository"], "revision": on_hub["commit"], "repo_type": "dataset", "cache_dir": cache}


def _download(file: str, source: settings.Source) -> str:
    return str(huggingface_hub.hf_hub_download(filename=_name(file), **_repository(file, source)))


def _snapshot(file: str, folder: str, source: settings.Source, *, streaming: bool) -> Path:
    """The root of the data set that `file` is in, with all of `folder` downloaded."""
    if not _HUB_FILE.match(file):
        return Path(os.path.expanduser(source.path or "")).resolve()
    if streaming:
        raise InputError(f"{source.path} is not in Parquet, Arrow or tar files, so it cannot be streamed. Turn that off.")
    with _explained(str(source.path)):
        pattern = posixpath.join(glob.escape(folder), "*")
        return Path(str(huggingface_hub.snapshot_download(allow_patterns=[pattern], **_repository(file, source))))


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        said = " ".join(str(error).partition("Example of usage")[0].split()).rstrip(".")
        if any(isinstance(cause, hub_errors.OfflineModeIsEnabled) for cause in causes(error)) or "OfflineMode" in said:
            raise InputError(
                f"{path} is no file or folder, and the Hub is switched off by HF_HUB_OFFLINE. Unset that, or give the "
                "folder of a copy with Source.format='datasets'."
            ) from error
        if isinstance(error, hub_errors.GatedRepoError):
            raise InputError(f"{path} is gated. Accept its terms on the Hub, and run `hf auth login`.") from error
        if isinstance(error, hub_errors.LocalEntryNotFoundError | ConnectionError):
            raise ConnectionError(f"{path} is no file or folder, and the Hub cannot be reached.") from error
        if "scripts are no longer supported" in said:
            raise InputError(
                f"{path} needs its own script, and data may not run code. Try its Parquet copy, with "
                "Source.revision='refs/convert/parquet', or download its files and give their folder."
            ) from error
        if isinstance(error, FileNotFoundError):
            raise InputError(
                f"Cannot read {path} as a data set: {said}. Check Source.path and Source.revision; for a private or "
                "gated one, run `hf auth login`."
            ) from error
        if isinstance(error, ValueError):
            cure = "Set Source.config to one of them" if "Config" in said else "Give the path of its files instead"
            raise InputError(f"Cannot read {path} as a data set: {said:.1500}. {cure}.") from error
        raise
