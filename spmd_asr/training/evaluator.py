"""Decodes a data set and scores it."""

import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from spmd_asr import partitioning, settings, storage
from spmd_asr.errors import without_keys
from spmd_asr.families.family import Family
from spmd_asr.input_pipeline import batches
from spmd_asr.input_pipeline.index import MAPPER, Index, check_unreadable
from spmd_asr.models.parameters import Params
from spmd_asr.scoring.error_rates import error_rates, headline_metric
from spmd_asr.scoring.normalizers import make_normalizer
from spmd_asr.storage import Location


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    results: dict[str, Any]
    predictions: list[dict[str, Any]]

    def write(self, folder: Location) -> None:
        lines = (json.dumps(prediction, ensure_ascii=False) + "\n" for prediction in self.predictions)
        storage.write_text(folder / "predictions.jsonl", "".join(lines))
        storage.write_json(folder / "results.json", {self.name: self.results})


class Evaluator:
    def __init__(
        self, family: Family, index: Index, mesh: Mesh, evaluation: settings.Evaluation, data: settings.Data
    ) -> None:
        self._family, self._index, self._mesh, self._data = family, index, mesh, data
        self._pieces = batches.evaluation_pieces(index, family.rows.limits)
        shards = partitioning.batch_shards(mesh)
        batch_size = evaluation.batch_size or evaluation.per_device_batch_size * shards
        partitioning.check_batch_size("Evaluation.batch_size", batch_size, mesh)
        self._batch_size = min(batch_size, shards * max(1, math.ceil(len(self._pieces) / shards)))
        self._normalizer = make_normalizer(evaluation.normalizer, family.files.json("normalizer.json"))
        predict = functools.partial(_predict, family, evaluation.max_new_tokens)
        self._predict = jax.jit(predict, out_shardings=partitioning.sharding(mesh))
        self.metric = headline_metric(index.summary.languages) if evaluation.metric == "auto" else evaluation.metric
        self.basis = f"{index.summary.fingerprint} {evaluation.normalizer}"

    def __call__(self, params: Params, on_progress: Callable[[int, int], None]) -> Outcome:
        """`on_progress` gets the rows done and the rows in all, after each batch."""
        texts, unreadable, loss = self._decode(params, on_progress)
        faults = self._index.table["fault"].to_pylist()
        unreadable |= {example for example, fault in enumerate(faults) if fault}
        check_unreadable(len(unreadable), len(self._index), self._data, str(self._index.corpus.source.path))
        predictions = [
            self._prediction(example, None if example in unreadable else texts[example])
            for example in range(len(self._index))
        ]
        scored = [prediction for prediction in predictions if prediction["hypothesis"] is not None]
        references = [self._family.spoken_text(prediction["reference"]) for prediction in scored]
        hypotheses, languages = ([prediction[key] for prediction in scored] for key in ("hypothesis", "language"))
        rates = error_rates(references, hypotheses, languages, self._normalizer)
        counts = {
            "dropped_by_mapper": self._index.summary.dropped[MAPPER],
            "examples": len(scored),
            "unreadable": len(unreadable),
            "windowed": sum(len(parts) > 1 for example, parts in texts.items() if example not in unreadable),
        }
        results = {**(rates if scored else dict.fromkeys(rates)), "loss": loss, **counts}
        return Outcome(self._index.corpus.name, results, predictions)

    def _decode(
        self, params: Params, on_progress: Callable[[int, int], None]
    ) -> tuple[dict[int, list[str]], set[int], float | None]:
        """The text of each example's windows, the examples that could not be read, and the mean loss."""
        texts: dict[int, list[str]] = defaultdict(list)
        unreadable, loss_sum, loss_count, done = set(), 0.0, 0, 0
        rows, pieces = self._family.rows, self._pieces
        with batches.evaluation_batches(self._index, rows, pieces, self._batch_size, self._mesh, self._data) as stream:
            for batch in stream:
                losses, counts, ids, failed = jax.device_get(self._predict(params, batch))
                loss_sum, loss_count = loss_sum + math.fsum(losses), loss_count + int(counts.sum())
                for row, piece in enumerate(pieces[done : done + self._batch_size]):
                    texts[piece.example].append(self._family.to_text(ids[row]))
                    if failed[row]:
                        unreadable.add(piece.example)
                done = min(done + self._batch_size, len(pieces))
                on_progress(done, len(pieces))
        return texts, unreadable, loss_sum / loss_count if loss_count and math.isfinite(loss_sum) else None

    def _prediction(self, example: int, texts: list[str] | None) -> dict[str, Any]:
        utterance = self._index.utterance(example)
        hypothesis = None if texts is None else " ".join(filter(None, texts))
        about = {"language": utterance.language, "speaker": utterance.speaker}
        return {"id": without_keys(utterance.id), "reference": utterance.text, "hypothesis": hypothesis, **about}


def _predict(family: Family, max_new_tokens: int | None, params: Params, batch: batches.Batch) -> tuple[jax.Array, ...]:
    losses, ids = family.predict(params, batch, max_new_tokens)
    return losses, batch["loss_count"], ids, batch["unreadable"]
