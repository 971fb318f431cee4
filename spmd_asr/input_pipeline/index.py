"""The index: all that planning needs to know about a data set, as one Arrow table, with no audio decoded."""

import dataclasses
import functools
import hashlib
import itertools
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spmd_asr import settings, storage
from spmd_asr.errors import InputError
from spmd_asr.input_pipeline import audio, manifest
from spmd_asr.input_pipeline.manifest import Utterance
from spmd_asr.input_pipeline.rows import RowFormat
from spmd_asr.storage import Location

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
UNREADABLE = "unreadable audio"
TOO_LONG = "audio longer than the model's window"
_CHUNK_ROWS = 8192
_NAMED_PER_REASON = 5
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "audio": pa.string(),
        "text": pa.string(),
        "line": pa.int64(),
        "offset": pa.float64(),
        "duration": pa.float64(),
        "speaker": pa.string(),
        "language": pa.string(),
        "task": pa.string(),
        "samples": pa.int64(),
        "tokens": pa.int32(),
        "packable": pa.bool_(),
        "dropped": pa.string(),  # why training leaves the row out
        "fault": pa.string(),  # what is wrong with an unreadable file
    }
)
_UTTERANCE_COLUMNS = [field.name for field in dataclasses.fields(Utterance)]


@dataclasses.dataclass(frozen=True)
class Index:
    """Every row of a manifest, in its order. Rows that training drops stay in, with the reason."""

    manifest: Location
    table: pa.Table
    cached: bool = False

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def utterance(self, example: int) -> Utterance:
        return Utterance(**self.table.slice(example, 1).select(_UTTERANCE_COLUMNS).to_pylist()[0])

    def column(self, name: str) -> np.ndarray:
        return np.asarray(self.table[name].to_numpy())

    def codes(self, name: str) -> np.ndarray:
        """A number for each distinct value of a column."""
        column = self.table[name]
        return np.asarray(pc.index_in(column, pc.unique(column)).to_numpy())

    @functools.cached_property
    def kept(self) -> np.ndarray:
        """The examples that training uses."""
        return np.flatnonzero(self.table["dropped"].is_null().to_numpy())

    @property
    def dropped(self) -> Counter[str]:
        return Counter(self.table["dropped"].drop_null().to_pylist())

    @property
    def kept_seconds(self) -> float:
        return float(self.column("duration")[self.kept].sum())

    def languages(self) -> Counter[str]:
        return Counter({row["values"]: row["counts"] for row in pc.value_counts(self.table["language"]).to_pylist()})

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the content alone: the data may move to another folder or machine."""
        digest = hashlib.sha256()
        for name in ("samples", "tokens", "packable", "offset"):
            digest.update(self.column(name)[self.kept].tobytes())
        for name in ("speaker", "language", "task", "text", "id"):
            for chunk in self.table[name].chunks:
                digest.update("".join(f"{value or ''}\0" for value in chunk.to_pylist()).encode())
        return digest.hexdigest()[:16]


def load_index(path: Location, rows: RowFormat, data: settings.Data, cache: Location | None = None) -> Index:
    """Builds the index, or takes it from `cache`, so that a restart does not visit every audio file again."""
    cached = cache_file(cache, path, rows) if cache else None
    table = _read_cache(cached)
    index = Index(path, table or _build(path, rows, data.read_threads), cached=table is not None)
    if not len(index):
        raise InputError(f"The manifest {path} has no rows. Give it a line for each clip.")
    faults = index.table["fault"].drop_null()
    if len(faults):
        check_unreadable(len(faults), len(index), data, path, f"The first: {faults[0].as_py()}. ")
    return index


def save_index(index: Index, rows: RowFormat, cache: Location) -> None:
    if not index.cached:
        path = cache_file(cache, index.manifest, rows)
        with storage.staged_file(path) as staged, pa.ipc.new_file(str(staged), _SCHEMA) as writer:
            writer.write_table(index.table)


def check_unreadable(unreadable: int, clips: int, data: settings.Data, path: Location, detail: str = "") -> None:
    if unreadable > data.max_unreadable_share * clips:
        raise InputError(
            f"{unreadable} of {clips} clips in {path} are missing or corrupt. {detail}Mend the files (paths are "
            f"relative to the manifest), or raise Data.max_unreadable_share from {data.max_unreadable_share}."
        )


def report_dropped(index: Index) -> None:
    """Counts the rows that training leaves out, and refuses a set with none left."""
    reports = []
    for reason, count in index.dropped.items():
        first = index.table.filter(pc.field("dropped") == reason).slice(0, _NAMED_PER_REASON).to_pylist()
        named = [f"line {row['line']}" + (f": {row['fault']}" if row["fault"] else "") for row in first]
        reports.append(f"{count} for {reason} ({'; '.join(named)}{'; ...' if count > len(named) else ''})")
    if not len(index.kept):
        raise InputError(f"Every row of {index.manifest} was dropped: {', '.join(reports)}. Mend those rows.")
    for report in reports:
        log.warning("Dropped from %s: %s", index.manifest, report)


def _build(path: Location, rows: RowFormat, threads: int) -> pa.Table:
    utterances, batches = manifest.read_manifest(path), []
    with ThreadPoolExecutor(threads) as pool:
        while chunk := list(itertools.islice(utterances, _CHUNK_ROWS)):
            probes = pool.map(functools.partial(_probe, path), chunk)
            entries = [_entry(path, rows, utterance, *probe) for utterance, probe in zip(chunk, probes, strict=True)]
            batches.append(pa.RecordBatch.from_pylist(entries, _SCHEMA))
    return pa.Table.from_batches(batches, _SCHEMA)


def _probe(path: Location, utterance: Utterance) -> tuple[float, str | None]:
    """The utterance's duration, and its file's fault if it has one."""
    try:
        file = manifest.audio_path(path, utterance.audio)
        if utterance.duration is None:
            return audio.seconds_after(file, utterance.offset), None
        audio.check_exists(file)
    except audio.UnreadableAudioError as error:
        return 0.0, str(error)
    return utterance.duration, None if utterance.duration else f"{file} is given a duration of 0"


def _entry(
    path: Location, rows: RowFormat, utterance: Utterance, duration: float, fault: str | None
) -> dict[str, object]:
    try:
        measure = rows.measure(utterance)
    except InputError as error:
        raise InputError(f"{path}, line {utterance.line}: {error}") from error
    samples = audio.sample_count(duration, rows.limits.sample_rate)
    dropped = UNREADABLE if fault else TOO_LONG if samples > rows.limits.max_samples else measure.untrainable
    measured = {"duration": duration, "samples": samples, "dropped": dropped, "fault": fault}
    return vars(utterance) | measure._asdict() | measured


def cache_file(cache: Location, path: Location, rows: RowFormat) -> Location:
    """Named by the manifest's content and the rules that measure it."""
    manifest.check_manifest_exists(path)
    digest = hashlib.sha256(rows.fingerprint.encode())
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            digest.update(cast(bytes, chunk))
    return cache / f"v{FORMAT_VERSION}-{digest.hexdigest()[:16]}.arrow"


def _read_cache(path: Location | None) -> pa.Table | None:
    if path is None or not path.exists():
        return None
    local = storage.local_folder(path.parent, [path.name]) / path.name
    try:
        return pa.ipc.open_file(pa.memory_map(str(local))).read_all()
    except (OSError, pa.ArrowInvalid):
        log.warning("The cached index %s is damaged, and will be made again.", path)
        return None
