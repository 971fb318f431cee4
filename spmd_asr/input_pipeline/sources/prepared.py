"""A folder that `prepare` wrote. docs/prepare.md describes it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from spmd_asr import settings
from spmd_asr.errors import InputError, check_format
from spmd_asr.input_pipeline import arrow_files, byte_ranges
from spmd_asr.input_pipeline.sources.array_records import ArrayRecordReader
from spmd_asr.input_pipeline.sources.reader import Embedded, RawRow, Shard
from spmd_asr.storage import Location

FORMAT_VERSION = 1
DESCRIPTION = "prepared.json"
INDEX = "index.parquet"
INDEX_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.string(),
        "duration": pa.float64(),
        "speaker": pa.string(),
        "language": pa.string(),
        "task": pa.string(),
        "previous_text": pa.string(),
        "segments": pa.list_(pa.struct({"start": pa.float64(), "end": pa.float64(), "text": pa.string()})),
        "own_columns": pa.string(),
        "source_file": pa.string(),
        "source_line": pa.int64(),
        "source_audio": pa.string(),
        "source_part": pa.string(),
        "source_offset": pa.float64(),
        "source_channel": pa.int32(),
        "shard": pa.string(),
        "part": pa.string(),
    }
)


def is_prepared(folder: Location) -> bool:
    """Also if it is not finished, so that its shards are never taken for the whole corpus."""
    return bool((folder / DESCRIPTION).exists())


def description_of(folder: Location) -> dict[str, Any]:
    path = folder / DESCRIPTION
    try:
        description = json.loads(path.read_bytes())
        check_format(path, description["format_version"], FORMAT_VERSION)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged. Run `spmd-asr prepare` again, into an empty folder.") from error
    return dict(description)


def shard_name(number: int) -> str:
    return f"shard-{number:05}.array_record"


class PreparedReader:
    def __init__(self, folder: Location) -> None:
        self.root = folder
        self._description = description_of(folder)
        if not self._description.get("finished"):
            raise InputError(f"{folder} is only partly prepared. Run the same `spmd-asr prepare` again to finish it.")

    def fingerprint(self) -> str:
        return str(self._description["index_sha256"])

    def rows(self) -> Iterator[RawRow]:
        path = byte_ranges.resolve(self.root, INDEX)
        try:
            with byte_ranges.opened(path) as file, arrow_files.damage_as_value_error():
                batches = arrow_files.parquet(file).iter_batches(4096, use_threads=False)
                for line, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                    row["audio"] = Embedded(row.pop("shard"), row.pop("part"))
                    yield RawRow(json.loads(row.pop("own_columns", None) or "{}") | row, INDEX, line)
        except (FileNotFoundError, ValueError) as error:
            raise InputError(f"{path} is missing or damaged. Copy the folder again, or prepare it anew.") from error

    def shards(self) -> Sequence[Shard]:
        files = [byte_ranges.resolve(self.root, shard_name(number)) for number in range(self._description["shards"])]
        return ArrayRecordReader(files, self.root, settings.Source()).shards()
