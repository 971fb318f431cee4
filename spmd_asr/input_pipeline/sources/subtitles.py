"""SubRip and WebVTT, to segments of plain text."""

import html
import re

from spmd_asr.errors import InputError
from spmd_asr.input_pipeline.sources import text_files, values
from spmd_asr.input_pipeline.utterance import Segment
from spmd_asr.storage import Location

_TIME = r"(?:\d{1,4}:)?\d{1,4}:[0-5]?\d(?:[.,]\d{1,9})?"
_TIMING = re.compile(rf"({_TIME})\s*+-{{1,2}}>\s*+({_TIME})(?:\s.*)?")
_LIKE_TIMING = re.compile(r"^\W*+\d++:\d++\S*+\s*+[-=\u2013\u2014\u2192]++>|^\W*+\d++:\d++:\d++[.,]\d|-->\W*+\d++:\d")
_NO_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")
_WORD_TIME = re.compile(rf"<{_TIME}>")
_MARKUP = re.compile(
    rf"<rt>[^<]*+(</rt>)?|</?(?:[biuscv]|font|lang|ruby|span)(?:[. ][^<>]*+)?>|{_WORD_TIME.pattern}"
    r"|\{\\[^{}]*+\}|\{/?[biu]\}",
    re.IGNORECASE,
)
_BREAK = re.compile(r"<br ?/?>|\\N")
_ENTITY = re.compile(r"&#?\w{1,10};")
_EXAMPLE = "00:00:01,000 --> 00:00:02,500"


def read_subtitles(path: Location) -> list[Segment]:
    """In the file's order, without the cues that have no text."""
    cues = _cues(path)
    # Automatic captions, which time each word, scroll: a cue starts with the last line of the one before.
    scrolls = any(_WORD_TIME.search(line) for _, _, lines in cues for line in lines)
    segments, last = [], None
    for start, end, lines in cues:
        shown = list(filter(None, map(_plain, lines)))
        repeats = scrolls and shown[:1] == [last] and not _WORD_TIME.search(next(filter(None, lines)))
        if new := shown[repeats:]:
            segments.append(Segment(start, end, " ".join(new)))
            last = new[-1]
    return segments


def _cues(path: Location) -> list[tuple[float, float, list[str]]]:
    cues: list[tuple[float, float, list[str]]] = []
    lines: list[str] = []  # since the last timing, with the blank ones
    web = numbered = skipping = False
    for number, line in text_files.lines(path):
        line = line.strip()
        try:
            if timing := _TIMING.fullmatch(line):
                numbered = _drop_label(lines, web=web, numbered=numbered, first=not cues)
                start, end = (values.seconds(time, "time") or 0.0 for time in timing.groups())
                if end < start:
                    raise ValueError("the cue ends before it starts. Correct its times.")
                lines, skipping = [], False
                cues.append((start, end, lines))
            elif skipping and line:
                continue
            elif _LIKE_TIMING.search(line):
                raise ValueError(f"the times {line!r:.80} cannot be read. Write them as in {_EXAMPLE}.")
            elif (line.startswith("WEBVTT") or (web and lines[-1:] == [""])) and _NO_CUE.match(line):
                web = skipping = True
            else:
                skipping = False
                lines.append(values.string(line, "text"))
        except ValueError as error:
            raise text_files.bad_line(path, number, error) from None
    if not cues and any(lines):
        raise InputError(f"{path} has no cues. Each needs a line of times, as in {_EXAMPLE}.")
    return cues


def _drop_label(lines: list[str], *, web: bool, numbered: bool, first: bool) -> bool:
    """Takes the next cue's number or name off the end of this one's lines. Returns whether it was a number."""
    filled = [index for index, line in enumerate(lines) if line]
    if not filled:
        return False
    index = filled[-1]
    apart, touches = index > 0 and not lines[index - 1], index == len(lines) - 1
    is_number = lines[index].isdigit()
    if (is_number and (first or (apart and touches) or (numbered and (apart or touches)))) or (
        web and apart and touches
    ):
        del lines[index:]
        return is_number
    return False


def _plain(line: str) -> str:
    text = _MARKUP.sub("", _BREAK.sub(" ", line))
    return " ".join(_ENTITY.sub(lambda entity: html.unescape(entity[0]), text).split())
