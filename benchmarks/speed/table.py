"""What a benchmark finds, and the table of it."""

import dataclasses
import operator
import statistics
from collections.abc import Container, Iterable, Sequence
from typing import Any, Literal, NamedTuple

_HOLDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
_HEADER = ("Work", "Ours", "Peer", "Median ratio", "Spread", "Target", "Result")


class Target(NamedTuple):
    relation: Literal["at least", "at most", "under"]
    value: float


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    ours: str
    peer: str
    ratios: Sequence[float]  # one for each round
    target: Target | None = None
    bound: Literal["", "over", "under", "unknown"] = ""  # where the true median lies, if a side was cut off
    failed: bool = False

    @property
    def result(self) -> str:
        if self.failed or self.target is None:
            return "failed" if self.failed else ""
        holds = _HOLDS[self.target.relation](statistics.median(self.ratios), self.target.value)
        settles = "over" if holds == (self.target.relation == "at least") else "under"
        return "undecided" if self.bound not in ("", settles) else "met" if holds else "missed"

    def cells(self) -> tuple[str, ...]:
        ratio = f"{self.bound} {statistics.median(self.ratios):.3g}".strip() if self.ratios else ""
        spread = f"{min(self.ratios):.3g} to {max(self.ratios):.3g}" if len(self.ratios) > 1 else ""
        target = f"{self.target.relation} {self.target.value:g}" if self.target else ""
        return self.work, self.ours, self.peer, ratio, spread, target, self.result


class Findings(NamedTuple):
    rows: list[Row]
    raw: dict[str, Any]


def failures(work: str, sides: Iterable[str], answered: Container[str]) -> list[Row]:
    return [Row(work, "", side, [], failed=True) for side in sides if side not in answered]


def median(values: Iterable[float], unit: str) -> str:
    return f"{statistics.median(values):.3g} {unit}"


def ratios(above: Iterable[float], below: Iterable[float]) -> list[float]:
    return [one / other for one, other in zip(above, below, strict=True)]


def render(rows: Sequence[Row]) -> str:
    """In Markdown."""
    lines = [_HEADER, *(row.cells() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
