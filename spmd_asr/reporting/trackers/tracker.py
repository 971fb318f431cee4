"""What every tracker is given, and must do."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from spmd_asr.scoring.outcome import Outcome

Metrics = Mapping[str, Any]
Ending = Literal["finished", "preempted", "failed"]
TABLE_COLUMNS = ("id", "language", "reference", "hypothesis", "errors")


@dataclasses.dataclass(frozen=True)
class RunInfo:
    id: str  # the same after a restart
    name: str
    description: str | None
    settings: Mapping[str, Any]  # by binding, as JSON, without keys
    last_step: int | None  # of the lines that still hold; later steps will be taken again


class Tracker(Protocol):
    last_step: int | None
    """The last step that it held when it was opened. It is given each later one once, in order."""

    def append(self, step: int, metrics: Metrics, outcomes: Sequence[Outcome] = ()) -> None:
        """A line of metrics, and the sets that were scored for it."""

    def close(self, ending: Ending) -> None: ...


def numbers(metrics: Metrics) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if isinstance(value, int | float)}


def table_rows(outcome: Outcome) -> list[list[Any]]:
    return [[prediction.get(column) for column in TABLE_COLUMNS] for prediction in outcome.predictions]


def table_name(outcome: Outcome) -> str:
    return f"{outcome.role}/{outcome.name}/predictions"
