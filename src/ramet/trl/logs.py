"""`state.log_history` under TRL's names, and callbacks that were written for transformers."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from textwrap import indent
from types import SimpleNamespace
from typing import Any

from ramet.errors import UsageError
from ramet.metrics.callbacks import Callback, Event
from ramet.metrics.console import show
from ramet.metrics.rollouts import add_prefix, split_groups, strip_prefix
from ramet.rewards.records import shown_response
from ramet.runs.folder import RunFolder
from ramet.trl.config import GRPOConfig, batches, interval, steps_an_epoch
from ramet.types import Metrics, Row, group_by

NAMES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "reward": "reward",
    "dead_groups": "frac_reward_zero_std",
    "length": "completions/mean_length",
    "truncated": "completions/clipped_ratio",
    "entropy": "entropy",
    "kl": "kl",
    "tool_calls": "tools/call_frequency",
    "clipped": "clip_ratio/region_mean",
}
"""TRL's name for each of ramet's metrics."""
LOGGED = "logged"
"""In `metrics.jsonl`, what `log_metric` was given is logged/train/NAME or logged/eval/NAME."""
CONTROLS = (
    "should_training_stop",
    "should_epoch_stop",
    "should_log",
    "should_save",
    "should_evaluate",
)
HOOKS = ("on_train_begin", "on_step_end", "on_log", "on_evaluate", "on_train_end")


@dataclass
class TrainerState:
    """What a script reads of transformers' `TrainerState`. Its steps are updates."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    log_history: list[dict[str, float]] = field(default_factory=list)
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


class LoggedMetrics:
    """What reward functions give to `log_metric`."""

    def __init__(self) -> None:
        self._sums: Metrics = defaultdict(float)
        self._counts: Counter[str] = Counter()

    def add(self, name: str, value: float) -> None:
        if math.isfinite(number := float(value)):
            self._sums[name] += number
            self._counts[name] += 1

    def take(self, kind: str) -> Metrics:
        """The means since it was last called, under their names in `metrics.jsonl`."""
        means = {name: self._sums[name] / count for name, count in self._counts.items()}
        self._sums.clear()
        self._counts.clear()
        return add_prefix(f"{LOGGED}/{kind}", means)


def trl_metrics(
    metrics: Metrics, rollouts: Sequence[Row], kind: str, rewards: Sequence[str]
) -> Metrics:
    """`kind` is train or eval. ramet calls a lone reward `score`, and TRL by its function."""
    ours = strip_prefix(kind, metrics)
    functions = {"score": rewards[0]} if len(rewards) == 1 else {}
    logs = _rollout_metrics(rollouts, functions)
    logs |= {trl_name: ours[name] for name, trl_name in NAMES.items() if name in ours}
    for name, value in strip_prefix("reward", ours).items():
        logs[f"rewards/{functions.get(name, name)}/mean"] = value
    if "tool_errors" in ours:
        logs["tools/failure_frequency"] = ours["tool_errors"] / (ours["tool_calls"] or 1)
    logs |= strip_prefix(f"{LOGGED}/{kind}", metrics)
    if kind == "train":
        return logs | {"step_time": metrics["time/step"]}
    logs |= {name: value for name, value in ours.items() if name.startswith("pass@")}
    return {f"eval_{name}": value for name, value in logs.items()}


def set_metrics(rollouts: Sequence[Row], rewards: Sequence[str]) -> Metrics:
    """Of each of a dict of evaluation sets, which a run has as the categories of one set."""
    functions = {"score": rewards[0]} if len(rewards) == 1 else {}
    return {
        f"eval_{name}_{key}": value
        for name, rows in group_by(rollouts, lambda row: row["category"]).items()
        for key, value in _rollout_metrics(rows, functions).items()
    }


def _rollout_metrics(rollouts: Sequence[Row], functions: Mapping[str, str]) -> Metrics:
    if not rollouts:
        return {}
    logs = {"completions/clipped_ratio": fmean(row["truncated"] for row in rollouts)}
    lengths = {
        "length": [row["tokens"] for row in rollouts],
        "terminated_length": [row["tokens"] for row in rollouts if not row["truncated"]] or [0],
    }
    for kind, values in lengths.items():
        figures = {"mean": fmean(values), "min": min(values), "max": max(values)}
        logs |= {f"completions/{name}_{kind}": float(value) for name, value in figures.items()}
    columns = {("reward", "reward_std"): [row["reward"] for row in rollouts]}
    for name in dict.fromkeys(name for row in rollouts for name in row["rewards"]):
        prefix = f"rewards/{functions.get(name, name)}"
        columns[f"{prefix}/mean", f"{prefix}/std"] = [row["rewards"].get(name) for row in rollouts]
    for (mean_key, std_key), column in columns.items():
        if scored := [value for value in column if value is not None]:
            logs[mean_key] = fmean(scored)
            logs[std_key] = stdev(scored) if len(scored) > 1 else 0.0
    return logs


def _print_completions(step: int, rollouts: Sequence[Row]) -> None:
    show(f"The completions of step {step}:")
    for group in split_groups(rollouts):
        show(f"Prompt:\n{indent(group[0]['prompt'], '    ')}")
        for row in group:
            figures = {"reward": row["reward"], "advantage": row["advantage"]}
            figures |= row["rewards"] if len(row["rewards"]) > 1 else {}
            listed = ", ".join(f"{k} {v:.3g}" for k, v in figures.items() if v is not None)
            show(f"Completion ({listed}):\n{indent(shown_response(row), '    ')}")


def check_trainer_callback(callback: Any) -> None:
    for kind in type(callback).__mro__:
        unknown = [name for name in vars(kind) if name.startswith("on_") and name not in HOOKS]
        if unknown and kind.__name__ != "TrainerCallback":
            raise UsageError(
                f"{type(callback).__name__} has {unknown[0]}, which ramet never calls. It calls: "
                f"{', '.join(HOOKS)}."
            )


@dataclass
class StateKeeper(Callback):
    """Keeps a `TrainerState` up to date, and calls transformers' callbacks with it."""

    args: GRPOConfig
    given_args: Any
    """The script's own object, which its callbacks are given."""
    state: TrainerState
    callbacks: Sequence[Any]
    rewards: Sequence[str]
    logged: LoggedMetrics
    rows: int
    """Of the training data."""
    has_eval_sets: bool
    _waiting: list[Metrics] = field(default_factory=list)
    _tokens: float = 0

    def catch_up(self, history: Sequence[Metrics], run: RunFolder) -> None:
        """With the steps from before a resume."""
        for row in history:
            if step := int(row["step"]):
                self._add_step(step, row, run.rollouts(f"train-{step}"))
            if strip_prefix("eval", row):
                self._add_evaluation(row, run.rollouts(f"eval-{step}"))

    def on_train_begin(self, event: Event) -> None:
        self.state.max_steps = event.steps * batches(self.args).updates
        self.logged.take("train")  # A resume has tried the rewards on saved responses.
        self.catch_up(event.history, RunFolder(event.out))
        self._call("on_train_begin")

    def on_step_end(self, event: Event) -> None:
        for name, value in self.logged.take("train").items():
            event.log(name, value)
        logs = self._add_step(event.step, event.metrics, event.rollouts)
        self._call("on_step_end", event)
        if logs and self.args.log_completions:
            count = self.args.num_completions_to_print
            _print_completions(self.state.global_step, event.rollouts[:count])
        if logs:
            self._call("on_log", event, logs=logs)

    def on_evaluate(self, event: Event) -> None:
        for name, value in self.logged.take("eval").items():
            event.log(name, value)
        logs = self._add_evaluation(event.metrics, event.rollouts)
        self._call("on_log", event, logs=logs)
        self._call("on_evaluate", event, metrics=logs)

    def on_train_end(self, event: Event) -> None:
        self._call("on_train_end")

    def _add_step(self, step: int, metrics: Metrics, rollouts: Sequence[Row]) -> Metrics | None:
        self.state.global_step = step * batches(self.args).updates
        self.state.epoch = step / steps_an_epoch(self.args, self.rows)
        self._tokens += metrics["tokens/prompt"] * self.args.num_generations
        self._tokens += metrics["tokens/completion"]
        self._waiting.append(trl_metrics(metrics, rollouts, "train", self.rewards))
        every = interval(self.args, "logging", self.rows)
        if not (every and step % every == 0) and not (step == 1 and self.args.logging_first_step):
            return None
        rows, self._waiting = self._waiting, []
        names = dict.fromkeys(name for row in rows for name in row)
        means = {name: fmean(row[name] for row in rows if name in row) for name in names}
        means |= {"learning_rate": metrics["train/lr"], "num_tokens": self._tokens}
        return self._append(means)

    def _add_evaluation(self, metrics: Metrics, rollouts: Sequence[Row]) -> Metrics:
        logs = trl_metrics(metrics, rollouts, "eval", self.rewards)
        return self._append(
            logs | set_metrics(rollouts, self.rewards) if self.has_eval_sets else logs
        )

    def _append(self, logs: Metrics) -> Metrics:
        logs = logs | {"epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        return logs

    def _call(self, hook: str, event: Event | None = None, **values: Any) -> None:
        control = SimpleNamespace(**dict.fromkeys(CONTROLS, False))
        for callback in self.callbacks:
            getattr(callback, hook)(self.given_args, self.state, control, **values)
        # A run that stops is saved and evaluated anyway.
        if (control.should_save or control.should_evaluate) and not control.should_training_stop:
            raise UsageError("A callback can stop the run, but not make it save or evaluate.")
        if event and control.should_training_stop:
            event.stop()
