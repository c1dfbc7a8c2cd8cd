"""Callbacks: code that watches a run, adds to its metrics and can stop it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ramet.errors import UsageError, suggestion
from ramet.types import Metrics

HOOKS = ("on_train_begin", "on_step_end", "on_evaluate", "on_log", "on_train_end")
STEERING = ("on_step_end", "on_evaluate")
"""The hooks in which a callback can log and stop."""
DRAWING_SHARE = 0.02
"""The most of a run's time that redrawing a report or a curve takes."""


@dataclass(slots=True)
class Event:
    """What a callback is told."""

    step: int
    steps: int
    """How many the run is to have."""
    metrics: Metrics
    """This step's, by their keys in `metrics.jsonl`."""
    rollouts: list[dict[str, Any]]
    """The step's or the evaluation's responses, as they are saved."""
    history: Sequence[Metrics]
    """The lines of `metrics.jsonl` so far, with those from before a resume."""
    out: Path
    hook: str = ""
    logged: Metrics = field(default_factory=dict)
    stopped: bool = False

    def log(self, name: str, value: float) -> None:
        """Adds a metric to this step's line, and so to the history and the loggers."""
        self._check_hook("log")
        reserved = name.startswith(("base/", "eval/")) and self.hook != "on_evaluate"
        if reserved or name == "step" or (name in self.metrics and name not in self.logged):
            raise UsageError(
                f"A callback logs {name!r}, which is ramet's own. Choose another name."
            )
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"A callback logs {value!r:.60} as {name!r}. Log a number.") from None
        if math.isfinite(number):
            self.metrics[name] = self.logged[name] = number

    def stop(self) -> None:
        """Makes this step the last: the run is evaluated and saved, and `train` returns."""
        self._check_hook("stop")
        self.stopped = True

    def _check_hook(self, method: str) -> None:
        if self.hook not in STEERING:
            raise UsageError(f"Call event.{method} in {' or '.join(STEERING)}, not in {self.hook}.")


class Callback:
    """The base class of callbacks. Each method is optional, and is given an event.

    An event has `step`, `steps`, `metrics`, `rollouts`, `history` and `out`. In `on_step_end` and
    `on_evaluate`, `event.log(name, value)` adds a metric and `event.stop()` ends the run.

    Examples:
        >>> class StopWhenSolved(ramet.Callback):
        ...     def on_step_end(self, event):
        ...         event.log("longest", max(row["tokens"] for row in event.rollouts))
        ...         if event.metrics["train/correct"] > 0.95:
        ...             event.stop()
    """

    def on_train_begin(self, event: Event) -> None:
        """Before the first step, or before the first one after a resume."""

    def on_step_end(self, event: Event) -> None:
        """After a step's update, with its metrics and rollouts."""

    def on_evaluate(self, event: Event) -> None:
        """After an evaluation, with its `eval/` metrics and its responses. The first is step 0."""

    def on_log(self, event: Event) -> None:
        """After a step's line has been written, with the responses of its evaluation, if any."""

    def on_train_end(self, event: Event) -> None:
        """After the model has been saved. It is not called if the run fails or is interrupted."""


class Pacer:
    """Does repeated work only so often that it keeps within DRAWING_SHARE, unless it is quick."""

    def __init__(self, quick_seconds: float = 0.0) -> None:
        self._quick_seconds = quick_seconds
        self._next = 0.0

    def call_if_due(self, work: Callable[[], object]) -> None:
        if (start := time.monotonic()) >= self._next:
            work()
            taken = time.monotonic() - start
            self._next = start + taken / DRAWING_SHARE if taken > self._quick_seconds else 0.0


def check_callback(callback: object) -> None:
    name = getattr(callback, "__name__", type(callback).__name__)
    methods = [method for method in dir(callback) if method.startswith("on_")]
    if isinstance(callback, type):
        raise UsageError(f"The callback {name} is a class. Give an instance: {name}().")
    if "on_init_end" in methods:
        raise UsageError(f"{name} is a callback for transformers. ramet.trl takes those.")
    if unknown := next((method for method in methods if method not in HOOKS), None) or not methods:
        what = f"has {unknown}, which is never called" if methods else "is no callback"
        hint = suggestion(str(unknown), HOOKS)
        raise UsageError(f"{name} {what}.{hint} A callback's methods are: {', '.join(HOOKS)}.")


def notify(callbacks: Sequence[object], hook: str, event: Event) -> Event:
    event.hook = hook
    for callback in callbacks:
        if method := getattr(callback, hook, None):
            method(event)
    return event
