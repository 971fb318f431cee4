"""Containers of rows whose `audio` is an absolute path, as `corpus.rows_of` gives them."""

import io
import json
import struct
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from array_record.python.array_record_module import ArrayRecordWriter


def table_of(rows):
    clips = [{"bytes": Path(row["audio"]).read_bytes(), "path": Path(row["audio"]).name} for row in rows]
    return pa.Table.from_pylist([row | {"audio": clip} for row, clip in zip(rows, clips, strict=True)])


def write_parquet(path, rows, row_group_size=8, **options):
    pq.write_table(table_of(rows), path, row_group_size=row_group_size, **options)
    return path


def write_arrow(path, rows, batch_size=8):
    table = table_of(rows)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, batch_size)
    return path


def write_members(path, members):
    """`members` are (name, bytes)."""
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_tar(path, rows):
    members = []
    for row in rows:
        members.append((row["id"] + Path(row["audio"]).suffix, Path(row["audio"]).read_bytes()))
        members.append((row["id"] + ".json", _described(row)))
    return write_members(path, members)


def write_array_record(path, rows, options="group_size:1,uncompressed"):
    writer = ArrayRecordWriter(str(path), options)
    for row in rows:
        writer.write(
            b"ASR1" + struct.pack("<I", len(_described(row))) + _described(row) + Path(row["audio"]).read_bytes()
        )
    writer.close()
    return path


WRITERS = {"parquet": write_parquet, "tar": write_tar, "arrow": write_arrow, "array_record": write_array_record}


def write_shards(folder, rows, count, suffix="parquet", split="train", **options):
    """`count` files named like `train-00000-of-00004.parquet`, which hold the rows in order."""
    folder.mkdir(parents=True, exist_ok=True)
    return [
        WRITERS[suffix](
            folder / f"{split}-{number:05}-of-{count:05}.{suffix}",
            rows[len(rows) * number // count : len(rows) * (number + 1) // count],
            **options,
        )
        for number in range(count)
    ]


def _described(row):
    return json.dumps({name: value for name, value in row.items() if name != "audio"}).encode()
