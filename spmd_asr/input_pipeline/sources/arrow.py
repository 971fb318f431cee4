"""Arrow files, as Hugging Face `datasets` saves them. A position is the number of rows before it."""

import functools
from collections.abc import Iterator

from spmd_asr.input_pipeline import arrow_files, containers
from spmd_asr.input_pipeline.byte_ranges import Bytes
from spmd_asr.input_pipeline.sources.columnar import Table
from spmd_asr.input_pipeline.sources.reader import RawRow
from spmd_asr.input_pipeline.sources.sharded import FileShard, ShardedReader


class ArrowShard(FileShard):
    FORMAT = "Arrow"

    def read(self, file: Bytes, position: int, *, with_audio: bool) -> Iterator[tuple[RawRow, int]]:
        schema = arrow_files.stream_schema(self.path, file)
        table, line = Table(schema, self.columns), 0
        for offset, count in arrow_files.stream_batches(file):
            skipped = min(max(0, position - line), count)
            line += skipped
            if skipped < count:
                batch = arrow_files.stream_batch(self.path, file, offset, schema).slice(skipped)
                part = functools.partial(_part, offset, skipped)
                for columns in table.rows(batch, self.container, part, with_audio=with_audio):
                    line += 1
                    yield RawRow(columns, self.name, line), line


class ArrowReader(ShardedReader):
    SHARD = ArrowShard


def _part(offset: int, first: int, row: int, column: str) -> str:
    return containers.part("arrow", offset, first + row, column)
