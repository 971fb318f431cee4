"""Names the rows of an index in a report, which people pass around."""

import re

from spmd_asr.input_pipeline.index import Index

_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s#]*[^\s#,]")


def without_keys(text: str) -> str:
    """A signed URL carries its key in its query."""
    return _QUERY.sub(r"\1", text)


def where(index: Index, example: int) -> str:
    return without_keys(index.corpus.where(index.utterance(example)))
