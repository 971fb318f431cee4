"""Decoded rows as lines of a native manifest, each with the reason to drop it, if there is one."""

import dataclasses
import json
import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from spmd_asr import settings, storage
from spmd_asr.input_pipeline import byte_ranges, containers
from spmd_asr.input_pipeline.examples import UNREADABLE
from spmd_asr.input_pipeline.rows import NO_SPEECH
from spmd_asr.input_pipeline.utterance import Utterance
from spmd_asr.labelling.parts import Decoded
from spmd_asr.scoring.error_rates import count_errors, is_spaced
from spmd_asr.scoring.normalizers import Normalizer
from spmd_asr.scoring.scores import written_language
from spmd_asr.storage import Location

Line = dict[str, Any]
_THRESHOLDS_SHOWN = (0, 10, 20, 30, 50, 75, 100)
_OF_AN_EARLIER_LABELLING = ("hypothesis", "reference", "wer", "cer", "confidence", "dropped")


@dataclasses.dataclass(frozen=True)
class Judge:
    root: Location  # of the corpus
    output: Location
    wishes: settings.Labelling
    normalizer: Normalizer
    spoken_text: Callable[[str], str]

    def lines(self, utterances: Sequence[Utterance], decoded: Sequence[Decoded]) -> Iterator[Line]:
        lines = [self._described(utterance) | (row or {}) for utterance, row in zip(utterances, decoded, strict=True)]
        references, hypotheses = (
            [self.spoken_text(one["text"]) for one in lines],
            [one.get("hypothesis", "") for one in lines],
        )
        errors = count_errors(references, hypotheses, list(map(_written_language, lines)), self.normalizer)
        rates = {name: 100 * errors[name].total / errors[name].length.clip(min=1) for name in ("wer", "cer")}
        for number, line in enumerate(lines):
            given = bool(line["text"].strip())
            if "hypothesis" in line and given:
                line |= {name: round(float(rate[number]), 2) for name, rate in rates.items()}
            if "hypothesis" in line and (not given or self.wishes.text == "hypothesis"):
                line |= {"reference": line["text"] if given else None, "text": line["hypothesis"]}
                line["segments"] = [{key: one[key] for key in ("start", "end", "text")} for one in line["timestamps"]]
            line["dropped"] = self._reason(line)
            yield {key: value for key, value in line.items() if value not in (None, [])}

    def _reason(self, line: Line) -> str | None:
        wishes = self.wishes
        if "hypothesis" not in line:
            return UNREADABLE
        if not line["text"]:
            return "no speech heard"
        if wishes.max_wer is not None and (error_rate(line) or 0) > wishes.max_wer:
            return "Labelling.max_wer"
        if wishes.max_cer is not None and line.get("cer", 0) > wishes.max_cer:
            return "Labelling.max_cer"
        if wishes.min_confidence and line["text"] != NO_SPEECH and (line["confidence"] or 0) < wishes.min_confidence:
            return "Labelling.min_confidence"
        return None

    def _described(self, utterance: Utterance) -> Line:
        own = json.loads(utterance.own_columns or "{}")
        return {
            "id": utterance.id,
            "audio": self._audio(utterance),
            "audio_part": utterance.part,
            "offset": utterance.offset or None,
            **{name: getattr(utterance, name) for name in ("duration", "channel", "text", "speaker", "previous_text")},
            **{name: getattr(utterance, name) or None for name in ("language", "task")},
            "segments": [segment._asdict() for segment in utterance.segments],
            **{name: value for name, value in own.items() if name not in _OF_AN_EARLIER_LABELLING},
        }

    def _audio(self, utterance: Utterance) -> str:
        """As seen from the manifest's folder."""
        if utterance.part == containers.COMMAND:
            return f"cd {shlex.quote(byte_ranges.address(self.root))} && {utterance.audio}"
        path = byte_ranges.resolve(self.root, utterance.audio)
        if byte_ranges.is_remote(path):
            return path
        # A file that is itself a link, as in the Hub's cache, keeps its name.
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        return path if storage.in_bucket(self.output) else os.path.relpath(path, storage.absolute(self.output))


def error_rate(line: Line) -> float | None:
    """What `Labelling.max_wer` is held against."""
    return line.get("wer" if is_spaced(_written_language(line)) else "cer")


def _written_language(line: Line) -> str:
    return written_language(line.get("language") or "", line.get("task") or "")


@dataclasses.dataclass
class Tally:
    rows: Counter[str | None] = dataclasses.field(default_factory=Counter)  # by the reason to drop them
    seconds: Counter[str | None] = dataclasses.field(default_factory=Counter)
    seconds_within: Counter[int] = dataclasses.field(default_factory=Counter)

    def add(self, line: Line) -> None:
        self.rows[line.get("dropped")] += 1
        self.seconds[line.get("dropped")] += line["duration"]
        if (rate := error_rate(line)) is not None:
            self.seconds_within.update({most: line["duration"] * (rate <= most) for most in _THRESHOLDS_SHOWN})

    def summary(self) -> dict[str, Any]:
        parts = {reason: {"examples": rows, "hours": self.seconds[reason] / 3600} for reason, rows in self.rows.items()}
        return {
            "examples": self.rows.total(),
            "hours": self.seconds.total() / 3600,
            "kept": parts.pop(None, {"examples": 0, "hours": 0.0}),
            "dropped": parts,
            "hours_within_wer": {str(most): seconds / 3600 for most, seconds in self.seconds_within.items()},
        }
