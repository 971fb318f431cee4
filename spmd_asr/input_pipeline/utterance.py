"""One piece of speech and what is known about it, whatever format it came in."""

import dataclasses
from typing import NamedTuple


class Segment(NamedTuple):
    start: float  # seconds from the start of the utterance, which is `offset` into its audio
    end: float
    text: str


@dataclasses.dataclass(slots=True)
class Utterance:
    id: str
    audio: str  # a path relative to the corpus's root, an absolute path, or a URL
    text: str
    line: int  # from 1; in a file without lines, the row or member
    file: str = ""  # that `line` is in, relative to the corpus's root
    part: str | None = None  # where in `audio` the clip is, if that is a container: see `containers.py`
    data: bytes | None = None  # the encoded audio itself, from a stream. An index never holds it
    channel: int | None = None  # None: the mean of all
    offset: float = 0.0  # seconds
    duration: float | None = None  # None: to the end of the audio
    speaker: str | None = None
    language: str | None = None
    task: str | None = None
    previous_text: str | None = None
    segments: tuple[Segment, ...] = ()  # in order of start
    own_columns: str | None = None  # the corpus's other columns as a JSON object of texts, if it was asked to keep them
