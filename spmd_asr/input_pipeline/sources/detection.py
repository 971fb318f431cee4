"""From a source's path to the reader of its format."""

from collections.abc import Sequence

from spmd_asr import settings, storage
from spmd_asr.input_pipeline.sources import hooks, json_lines, text_files
from spmd_asr.input_pipeline.sources.reader import Reader


def detect(source: settings.Source, default_splits: Sequence[str], *, streaming: bool) -> tuple[str, Reader]:
    if source.loader:
        return "loader", hooks.LoaderReader(source)
    path = storage.locate(settings.required(source.path, "The path of a corpus", "Source.path"))
    text_files.start_of(path, 1)
    return path.stem, json_lines.JsonLinesReader([path], path.parent)
