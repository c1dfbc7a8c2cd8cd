"""What `train` and `evaluate` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ramet.records import Metrics

BASE, WARM = "base model", "warm start"
SAVED = "saved responses"
"""The name of the stage that is evaluated from a file."""


@dataclass(frozen=True, slots=True)
class Stage:
    """One evaluation of the model."""

    name: str
    metrics: Metrics
    """Without a prefix: `pass@1`, `max@4`, `SET/pass@1` and so on."""
    rollouts: list[dict[str, Any]]
    """Those of the task's own evaluation set, as in the files under `rollouts/`."""


@dataclass(frozen=True, slots=True)
class Result:
    out: Path | None
    """The folder that was written, if any."""
    metrics: Metrics
    """The last line of `metrics.jsonl`."""
    stages: list[Stage]
    """The evaluations of the base model, any warm start and the final policy, in this order."""
