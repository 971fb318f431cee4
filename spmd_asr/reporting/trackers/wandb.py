"""Weights & Biases."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spmd_asr import settings, storage
from spmd_asr.reporting.trackers.tracker import TABLE_COLUMNS, Ending, Metrics, RunInfo, numbers, table_name, table_rows
from spmd_asr.scoring.outcome import Outcome
from spmd_asr.storage import Location

# The command line and the console may hold keys, and the system monitor asks a cloud's metadata server.
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
}
_SECONDS_TO_FINISH = 45


class WandB:
    """W&B cannot take a step back, so steps that are taken again keep their first values."""

    def __init__(self, wishes: settings.Tracking, workdir: Location, run: RunInfo) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        folder = Path(os.environ.get("WANDB_DIR") or ("." if storage.in_bucket(workdir) else workdir))
        self._table = wandb.Table
        self._run = wandb.init(
            entity=wishes.wandb_entity,
            project=wishes.wandb_project,
            dir=folder,
            id=run.id,
            resume="allow",
            reinit="create_new",
            name=run.name,
            notes=run.description,
            config=_by_group(run),
            allow_val_change=True,
            settings=wandb.Settings(quiet=True, finish_timeout=_SECONDS_TO_FINISH, **_PRIVATE),
        )
        # Offline, there is no server to tell how far the run has come.
        self._mark = folder / "wandb" / f"{run.id}.step" if self._run.offline else None
        following = int(self._mark.read_text()) + 1 if self._mark and self._mark.exists() else self._run.step
        self.last_step: int | None = following - 1 if following else None

    def append(self, step: int, metrics: Metrics, outcomes: Sequence[Outcome] = ()) -> None:
        tables = {
            table_name(outcome): self._table(columns=list(TABLE_COLUMNS), data=table_rows(outcome))
            for outcome in outcomes
            if outcome.predictions
        }
        self._run.log({**numbers(metrics), **tables}, step=step, commit=True)
        if self._mark:
            storage.write_text(self._mark, str(step))

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending == "failed"))


def _by_group(run: RunInfo) -> dict[str, dict[str, Any]]:
    """W&B keeps dots in names for nesting."""
    groups: dict[str, dict[str, Any]] = {}
    for binding, value in run.settings.items():
        group, field = binding.split(".")
        groups.setdefault(group, {})[field] = value
    return groups
