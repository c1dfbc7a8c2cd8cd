"""`state.log_history` under TRL's names, and callbacks that were written for transformers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from ramet.errors import UsageError
from ramet.metrics.callbacks import Callback, Event
from ramet.metrics.rollouts import strip_prefix
from ramet.trl.config import GRPOConfig, batches, interval, steps_an_epoch
from ramet.types import Metrics

NAMES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "reward": "reward",
    "reward_std": "reward_std",
    "dead_groups": "frac_reward_zero_std",
    "length": "completions/mean_length",
    "truncated": "completions/clipped_ratio",
    "entropy": "entropy",
    "kl": "kl",
    "tool_calls": "tools/call_frequency",
    "clipped": "clip_ratio/region_mean",
}
"""TRL's name for each of ramet's metrics."""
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


def trl_metrics(metrics: Metrics, kind: str, rewards: Sequence[str]) -> Metrics:
    """`kind` is train or eval. ramet calls a lone reward `score`, and TRL by its function."""
    ours = strip_prefix(kind, metrics)
    logs = {trl_name: ours[name] for name, trl_name in NAMES.items() if name in ours}
    functions = {"score": rewards[0]} if len(rewards) == 1 else {}
    for name, value in strip_prefix("reward", ours).items():
        logs[f"rewards/{functions.get(name, name)}/mean"] = value
    if kind == "train":
        return logs | {"step_time": metrics["time/step"]}
    logs |= {name: value for name, value in ours.items() if name.startswith("pass@")}
    return {f"eval_{name}": value for name, value in logs.items()}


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
    state: TrainerState
    callbacks: Sequence[Any]
    rewards: Sequence[str]
    rows: int
    """Of the training data."""
    _waiting: list[Metrics] = field(default_factory=list)
    _tokens: float = 0

    def catch_up(self, history: Sequence[Metrics]) -> None:
        """With the steps from before a resume."""
        for row in history:
            if row["step"]:
                self._add_step(int(row["step"]), row)
            self._add_evaluation(row)

    def on_train_begin(self, event: Event) -> None:
        self.state.max_steps = event.steps * batches(self.args).updates
        self.catch_up(event.history)
        self._call("on_train_begin")

    def on_step_end(self, event: Event) -> None:
        logs = self._add_step(event.step, event.metrics)
        self._call("on_step_end", event)
        if logs:
            self._call("on_log", event, logs=logs)

    def on_evaluate(self, event: Event) -> None:
        logs = self._add_evaluation(event.metrics)
        self._call("on_log", event, logs=logs)
        self._call("on_evaluate", event, metrics=logs)

    def on_train_end(self, event: Event) -> None:
        self._call("on_train_end")

    def _add_step(self, step: int, metrics: Metrics) -> Metrics | None:
        self.state.global_step = step * batches(self.args).updates
        self.state.epoch = step / steps_an_epoch(self.args, self.rows)
        self._tokens += metrics["tokens/prompt"] * self.args.num_generations
        self._tokens += metrics["tokens/completion"]
        self._waiting.append(trl_metrics(metrics, "train", self.rewards))
        every = interval(self.args, "logging", self.rows)
        if not (every and step % every == 0) and not (step == 1 and self.args.logging_first_step):
            return None
        rows, self._waiting = self._waiting, []
        names = dict.fromkeys(name for row in rows for name in row)
        means = {name: fmean(row[name] for row in rows if name in row) for name in names}
        means |= {"learning_rate": metrics["train/lr"], "num_tokens": self._tokens}
        return self._append(means)

    def _add_evaluation(self, metrics: Metrics) -> Metrics | None:
        logs = trl_metrics(metrics, "eval", self.rewards)
        return self._append(logs) if logs else None

    def _append(self, logs: Metrics) -> Metrics:
        logs = logs | {"epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        return logs

    def _call(self, hook: str, event: Event | None = None, **values: Any) -> None:
        control = SimpleNamespace(**dict.fromkeys(CONTROLS, False))
        for callback in self.callbacks:
            getattr(callback, hook)(self.args, self.state, control, **values)
        if control.should_save or control.should_evaluate:
            raise UsageError("A callback can stop the run, but not make it save or evaluate.")
        if event and control.should_training_stop:
            event.stop()
