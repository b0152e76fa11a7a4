"""Compares model settings on the stored events, and saves the best to a settings file."""

from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel

from coterie.common.isolation import run_isolated
from coterie.common.types import ProgressCallback
from coterie.context import AppContext
from coterie.pipeline.building import Workspace


class TrialSummary(BaseModel):
    """One tuning trial. `overrides` holds the model settings that it changed."""

    label: str
    overrides: dict[str, Any]
    score: float


def tune_on_stored_events(
    context: AppContext, budget_seconds: float, progress: ProgressCallback
) -> list[TrialSummary]:
    """Return the trials that fit in `budget_seconds`, best first."""
    with context.create_temp_directory() as temp_directory:
        arguments = {
            "settings": context.settings.dump_for_subprocess(),
            "workspace": Workspace(temp_directory),
        }
        run_isolated("coterie.jobs.rebuild:write_snapshot", **arguments)
        trials = run_isolated(
            "coterie.pipeline.training:compare_settings",
            progress,
            **arguments,
            budget_seconds=budget_seconds,
        )
    return [TrialSummary.model_validate(trial) for trial in trials]


def save_best_settings(best_trial: TrialSummary, path: Path) -> None:
    """Update the `model` table of the TOML file at `path`, keeping other settings and comments."""
    document = tomlkit.parse(path.read_text("utf-8") if path.exists() else "")
    document.setdefault("model", tomlkit.table()).update(best_trial.overrides)
    path.write_text(tomlkit.dumps(document), "utf-8")
