"""Decodes a run's validation and test sets, and makes of their scores the one number that ranks checkpoints."""

import json
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from spmd_asr.decoding.ctc_blanks import warning_if_blank
from spmd_asr.decoding.transcriber import Transcriber
from spmd_asr.errors import InputError, did_you_mean
from spmd_asr.families.family import Family
from spmd_asr.input_pipeline.index import Index
from spmd_asr.input_pipeline.sources.columns import plain
from spmd_asr.models.parameters import Params
from spmd_asr.scoring.error_rates import headline_metric
from spmd_asr.scoring.normalizers import Normalizer, make_normalizer
from spmd_asr.scoring.outcome import PREDICTIONS, RESULTS, Outcome, Role
from spmd_asr.scoring.scores import HIGHER_IS_BETTER
from spmd_asr.settings import Decoding, Settings
from spmd_asr.storage import Location
from spmd_asr.training.ranking import Score
from spmd_asr.training.scored_set import ScoredSet

OnProgress = Callable[[int, int], None]


def make_transcriber(family: Family, mesh: Mesh, settings: Settings) -> Transcriber:
    recognizer = family.recognizer(settings.decoding, settings.evaluation.max_new_tokens)
    return Transcriber(recognizer, family.rows.limits, mesh, settings.evaluation, settings.data.read_threads)


def normalizer_for(family: Family, settings: Settings) -> Normalizer:
    return make_normalizer(settings.evaluation.normalizer, family.files.json("normalizer.json"))


def _changed(decoding: Decoding) -> dict[str, Any]:
    return {name: value for name, value in vars(decoding).items() if value != getattr(Decoding, name)}


class Evaluator:
    def __init__(self, family: Family, indexes: Sequence[tuple[Index, Role]], mesh: Mesh, settings: Settings) -> None:
        self._family, self._settings, evaluation = family, settings, settings.evaluation
        self.sets = [ScoredSet(index, role, family.rows.limits) for index, role in indexes]
        self._transcriber, self._normalizer = make_transcriber(family, mesh, settings), normalizer_for(family, settings)
        self._rows = self._transcriber.rows_for(max(len(one.jobs) for one in self.sets))  # alike, for one compile
        self._check_columns()
        self._ranked = self._ranked_sets()
        languages = sum((one.written_languages for one in self._ranked), Counter[str]())
        self._metric = headline_metric(languages) if evaluation.metric == "auto" else evaluation.metric
        changed = _changed(settings.decoding)
        fingerprints = "+".join(one.index.summary.fingerprint for one in self._ranked)
        self._basis = f"{fingerprints} {evaluation.normalizer} {changed or ''}".strip()

    def __call__(self, params: Params, roles: Collection[Role], on_progress: OnProgress) -> list[Outcome]:
        """`on_progress` gets the seconds of audio done and in all of the set at hand, after each batch."""
        settings, spoken_text, outcomes = self._settings, self._family.spoken_text, []
        for one in self.sets:
            if one.role in roles:
                events = warning_if_blank(self._transcriber(params, one.jobs, self._rows, on_progress))
                rules = spoken_text, self._normalizer, settings.evaluation, settings.data
                outcomes.append(one.score(events, *rules, self._method(one.index.summary.fingerprint)))
        return outcomes

    def agrees_with(self, results: Mapping[str, Mapping[str, Any]]) -> bool:
        """Whether these stored scores were made as this evaluator would make them."""
        data = {one.name: one.index.summary.fingerprint for one in self.sets}
        methods = {name: scores.get("method", {}) for name, scores in results.items()}
        return all(method == self._method(data.get(name, method.get("data"))) for name, method in methods.items())

    def _method(self, fingerprint: str | None) -> dict[str, Any]:
        """All that a score depends on beside the model. Of `Decoding`, only what differs from the default."""
        evaluation = self._settings.evaluation
        chosen = {
            name: getattr(evaluation, name) for name in ("normalizer", "max_new_tokens", "group_by", "resample_by")
        }
        window = self._family.rows.limits.window_seconds
        method = {"data": fingerprint, "window_seconds": window, **chosen, **_changed(self._settings.decoding)}
        return dict(json.loads(json.dumps({name: value for name, value in method.items() if value is not None})))

    def stored(self, folder: Location) -> list[Outcome]:
        """Those of these sets that an earlier evaluation left in `folder`. Empty if it cannot be read."""
        try:
            results = json.loads((folder / RESULTS).read_bytes())
            lines = list(map(json.loads, (folder / PREDICTIONS).read_bytes().splitlines()))
        except (OSError, ValueError):
            return []
        own = {name: [line for line in lines if line.get("set") == name] for name in results}
        sets, spoken_text = [one for one in self.sets if one.name in results], self._family.spoken_text
        outcomes = (one.restored(results[one.name], own[one.name], spoken_text, self._normalizer) for one in sets)
        return list(filter(None, outcomes))

    def score(self, step: int, metrics: dict[str, float | None]) -> Score | None:
        """From a line of `metrics.jsonl`."""
        values = [metrics.get(f"eval/{one.name}/{self._metric}") for one in self._ranked]
        known = [value for value in values if value is not None]
        if not known or len(known) < len(values):
            return None
        counts = ([metrics.get(f"eval/{one.name}/{key}") for key in ("words", "deletions")] for one in self._ranked)
        blank = self._metric != "loss" and all(words and words == deleted for words, deleted in counts)
        return Score(step, self._metric, statistics.fmean(known), self._basis, blank)

    def _ranked_sets(self) -> list[ScoredSet]:
        evaluation, sets = self._settings.evaluation, {one.name: one for one in self.sets if one.role == "eval"}
        if evaluation.metric_set and evaluation.metric_set not in sets:
            raise InputError(
                f"Evaluation.metric_set is {evaluation.metric_set!r}, but the validation sets are "
                f"{', '.join(sets) or 'none'}. Name one of them."
            )
        ranked = [sets[evaluation.metric_set]] if evaluation.metric_set else list(sets.values())
        if evaluation.metric in HIGHER_IS_BETTER:
            ranked = [one for one in ranked if one.index.summary.tasks["translate"]]
            if not ranked:
                raise InputError(
                    f"Evaluation.metric is {evaluation.metric!r}, but no validation row has the task 'translate'. "
                    "Choose another metric, or give the rows that task."
                )
        return ranked

    def _check_columns(self) -> None:
        evaluation = self._settings.evaluation
        for binding, columns in (("group_by", evaluation.group_by or ()), ("resample_by", [evaluation.resample_by])):
            for column in filter(None, columns):
                if plain(column) not in (known := set().union(*(one.columns for one in self.sets))):
                    raise InputError(
                        f"Evaluation.{binding} names the column {column!r}, which no scored set has."
                        f"{did_you_mean(column, known)} Choose from {', '.join(sorted(known))}."
                    )
