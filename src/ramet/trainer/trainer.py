"""The bookkeeping around the loop: what is evaluated, logged and saved, and when."""

import logging
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ramet.config.task import MEAN
from ramet.evaluation.evaluator import Evaluator
from ramet.execution.objects import has_changed
from ramet.launch.learner_rank import LearnerRank
from ramet.metrics.callbacks import Event, notify
from ramet.metrics.console import Display, in_notebook
from ramet.metrics.health import Fall, HealthWarnings, find_fall
from ramet.metrics.rollouts import (
    add_prefix,
    by_origin,
    generated_tokens,
    strip_prefix,
    token_metrics,
    train_metrics,
    without_evaluation,
)
from ramet.report.html import LiveReport
from ramet.report.notebook import LiveCurve
from ramet.rewards.records import rollout_rows
from ramet.rollout.buffer import RolloutBuffer
from ramet.runs.atomic import add_dependant, replace_folder
from ramet.runs.checkpoint import BestModel
from ramet.runs.grading import write_grading
from ramet.runs.lineage import write_model_lineage, write_run_lineage
from ramet.runs.migrate import claim_stored_models
from ramet.runs.position import Position
from ramet.runs.provenance import MODEL_FILES
from ramet.tasks.registry import GRADED
from ramet.trainer.loggers import Loggers
from ramet.trainer.resume import ResumeState
from ramet.trainer.state import TrainerState
from ramet.types import BASE, WARM, Group, Metrics, Stage, Update

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    """A run's parts, and all that happens around a step: evaluating, logging and saving."""

    run: ResumeState
    rank: LearnerRank
    buffer: RolloutBuffer
    sft_batches: Sequence[Sequence[Group]]
    evaluator: Evaluator
    state: TrainerState
    display: Display
    info: dict[str, Any]
    """What run.json says of this run."""
    callbacks: list[object]
    """The user's come first, so that the loggers have what they log."""

    def __post_init__(self) -> None:
        resolved = self.run.resolved
        self.config, self.mix, self.steps = resolved.config, resolved.mix, resolved.steps
        self.learner = self.rank.learner
        self.folder = self.run.folder
        self._times: Metrics = {}
        self._can_regrade: dict[str, bool] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Resumes. However the run is stopped, saves what can be saved and says where it stood."""
        state, folder = self.state, self.folder
        origin = self.info.get("branch", {}).get("checkpoint")
        is_at_fork = state.saved is not None and state.saved.name == origin
        if state.restore(is_fork=is_at_fork):
            log.info("Resuming after %s.", state.position)
        if self.run.is_evaluated_anew:
            log.info("The branch is evaluated otherwise than its source, so its scores begin here.")
            folder.forget_evaluations()
        # Only now, so that a checkpoint which does not load leaves the folder as it was.
        claim_stored_models(folder)
        add_dependant(Path(self.config.model), folder.path)
        write_run_lineage(folder, self.run.resolved.history)
        if self.run.accept_changes or state.saved is None:
            for name, task in self.mix.items():
                write_grading(folder, name, task.referee.evidence, [])
        folder.write_info({**self.info, "finished": False})
        folder.write_config(self.config)
        self.display.log_to(folder.log)
        step = None if state.saved is None else state.saved.step
        if state.row is None and self.config.eval.every:
            # A run may be to end where it stands, or have yet to have its first evaluation.
            rows = {row.get("step"): row for row in folder.metrics()}
            counting = [rows.get(step, {})] if step == self.steps else rows.values()
            if not any(strip_prefix("eval", row) for row in counting):
                state.row = rows.get(step)
        elif state.row and is_at_fork and not folder.rollouts_of_tasks("base"):
            state.row = without_evaluation(state.row)
        weights = self.evaluator.task_weights
        self._history = folder.rewind(step, weights, complete=state.row is None)
        loggers, status = Loggers(self.config.log, self.config.model_dump(), folder), 1
        precision = self.info["resolved"]["precision"]
        health = HealthWarnings(precision, self._responses(), self._describe)
        self.callbacks += [health, loggers, LiveReport(folder)]
        self.callbacks += [LiveCurve()] if in_notebook() else []
        try:
            self._notify("on_train_begin", {}, [])
            yield
            status = 0
        except BaseException as error:
            self.display.log_error(error)
            error.add_note(state.save_on(error))
            error.add_note(self._last_words())
            raise
        finally:
            loggers.close(status)

    def remaining_sft_steps(self) -> Iterator[int]:
        position, steps = self.state.position, self.config.warmstart.steps
        if position.in_rl:
            return
        if (source := self.run.source_run) is not None:
            log.info("Taking over the warm start of %s.", source.path)
            self.learner.start_from(source.checkpoints / "step-0")
            self.state.reach(Position(True, 0), self.folder.copy_start(source))
            return
        if steps and not position.number and self.config.eval.every:
            stage = self._evaluate(BASE, "base")
            stage = self.evaluator.at_further_temperatures(stage, self.folder, "base")
            self.state.reach(position, add_prefix("base", stage.metrics))
        with self.display.phase("Warm start", steps, position.number) as self._phase:
            yield from range(position.number + 1, steps + 1)
        self.state.reach(Position(True, 0), self.state.row)

    def record_sft(self, step: int, loss: float | None) -> None:
        """`loss` is None if the update was skipped."""
        row = dict(self.state.row or {})
        row["time/warmstart"] = row.get("time/warmstart", 0.0) + self._times.pop("warmstart")
        if loss is None:
            row["warmstart/skipped_updates"] = row.get("warmstart/skipped_updates", 0) + 1
            log.warning("Warm start %d: a gradient was not finite, so it was skipped.", step)
        else:
            row["warmstart/loss"] = loss
        self._phase.reached(step, "skipped" if loss is None else f"loss {loss:.3f}")
        self.state.reach(Position(False, step), row)
        every = self.config.checkpoint.every
        is_due = (every and step % every == 0) or self._overdue()
        if is_due and step < self.config.warmstart.steps:
            self.state.save()

    def remaining_steps(self) -> Iterator[int]:
        done = self.state.position.step
        self._complete()
        with self.display.phase("Step", self.steps, done) as self._phase:
            while self.state.position.step < self.steps:  # A callback can lower `steps`.
                yield self.state.position.step + 1

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._times[name] = time.perf_counter() - start

    def record(self, step: int, groups: Sequence[Group], update: Update) -> None:
        metrics = add_prefix("train", train_metrics(groups)) | update.metrics
        metrics |= self.buffer.sampler.metrics() | self.buffer.metrics(groups)
        if replaced := len(groups) - self.config.rollout.prompts:
            metrics["train/replaced_groups"] = replaced
        metrics |= add_prefix("tokens", token_metrics(groups))
        metrics |= add_prefix("time", {"step": sum(self._times.values()), **self._times})
        rollouts = list(rollout_rows(groups, update))
        self.folder.write_rollouts(f"train-{step}", rollouts)
        self.folder.write_pictures(groups)
        self._phase.reached(step, _step_note(metrics, groups))
        self.state.reach(Position(True, step), metrics)
        metrics |= self._notify("on_step_end", metrics, rollouts)
        self._complete()

    def finish(self) -> None:
        if self.config.rollout.token_budget and self.steps and not self._is_budget_spent():
            log.warning("The run has ended before rollout.token_budget is spent. Raise `steps`.")
        with replace_folder(self.folder.model) as scratch:
            self._export(scratch)
        early = {"stopped_at": self.steps} if self.steps < self.info["resolved"]["steps"] else {}
        self.folder.write_info({**self.info, "finished": True, **early})
        if not self.config.checkpoint.keep:
            self.state.checkpoints.clear()
        elif not find_fall(self._history, self._responses()):
            self.state.checkpoints.prune(self.state.position, spare_best=False)
        last = self._history[-1] if self._history else {}
        self._notify("on_train_end", last, self.folder.rollouts_of_tasks(f"eval-{self.steps}"))

    def _export(self, path: Path, chosen_on: Iterable[str] = ()) -> None:
        """Having been chosen by its score on a problem counts as having been trained on it."""
        info = self.info
        self.rank.export(info["usage"], path)
        base = info["fingerprints"][MODEL_FILES] if info["resolved"]["lora.rank"] else None
        write_model_lineage(path, self.run.resolved.history.trained_on.union(chosen_on), base)

    def _notify(self, hook: str, metrics: Metrics, rollouts: list[dict[str, Any]]) -> Metrics:
        """Calls the callbacks, and returns what they have logged."""
        step = self.state.position.step
        event = Event(step, self.steps, dict(metrics), rollouts, self._history, self.folder.path)
        if notify(self.callbacks, hook, event).stopped and step < self.steps:
            log.info("A callback has stopped the run after step %d.", step)
            self.steps = step
        return event.logged

    def _complete(self) -> None:
        """All that follows a step's update. After a stop in its evaluation, it is done again."""
        state, config = self.state, self.config
        if self._is_budget_spent() and state.position.step < self.steps:
            log.info("Step %d has reached rollout.token_budget.", state.position.step)
            self.steps = state.position.step
        if (row := state.row) is None:
            return
        step, warmed = state.position.step, "time/warmstart" in row
        is_first = not any(strip_prefix("eval", earlier) for earlier in self._history)
        evaluates = bool(config.eval.every) and (is_first or self._due(step, config.eval.every))
        stage, file = None, f"eval-{step}"
        # A reused warm start has its evaluation, but not the halves that choose the best.
        if evaluates and (config.checkpoint.best or not strip_prefix("eval", row)):
            name, start = f"step {step}" if step else WARM if warmed else BASE, time.perf_counter()
            stage = self._evaluate(name, file)
            if is_first or step == self.steps:
                stage = self.evaluator.at_further_temperatures(stage, self.folder, file)
            row = row | add_prefix("eval", stage.metrics)
            row["time/eval"] = time.perf_counter() - start
        if self.mix.judge:
            row = row | self.mix.judge.metrics()
        rollouts = self.folder.rollouts_of_tasks(file) if evaluates else []
        if evaluates:
            planned_steps = self.steps
            row = row | self._notify("on_evaluate", row, rollouts)
            if stage and self.steps < planned_steps:  # A callback has made this the last one.
                stage = self.evaluator.at_further_temperatures(stage, self.folder, file)
                row = row | add_prefix("eval", stage.metrics)
        if evaluates and (best := self._best()):
            halves = (self.evaluator.half_metrics(selection=chooses) for chooses in (True, False))
            best.consider(step, *halves)
        self._history.append({"step": step, **row})
        self.folder.append_metrics(self._history[-1])
        self._save_grading()
        state.reach(state.position, None)
        self._notify("on_log", self._history[-1], rollouts)
        due = self._due(step, config.checkpoint.every) if step else warmed or not self.steps
        if due or self._overdue():
            state.save()

    def _save_grading(self) -> None:
        for name, task in self.mix.items():
            referee = task.referee
            if referee.is_retracted:
                others = [
                    *(s for s in self.config.eval.sets if s in GRADED),
                    *self.mix.keys() - {name},
                ]
                self.folder.retract_correctness(name, others)
                self._history[:], referee.is_retracted = self.folder.metrics(), False
            if name not in self._can_regrade and referee.latest:
                # A reward that keeps state cannot be asked the same again.
                code = [task.config.name, *task.config.reward]
                self._can_regrade[name] = not any(map(has_changed, code))
            samples = referee.latest if self._can_regrade.get(name) else ()
            write_grading(self.folder, name, referee.evidence, samples)

    def _is_budget_spent(self) -> bool:
        budget, rows = self.config.rollout.token_budget, [*self._history, self.state.row or {}]
        return budget > 0 and generated_tokens(rows) >= budget

    def _overdue(self) -> bool:
        return 0 < 60 * self.config.checkpoint.minutes < time.monotonic() - self.state.saved_at

    def _due(self, step: int, every: int) -> bool:
        return step == self.steps or (every > 0 and step % every == 0)

    def _evaluate(self, name: str, file: str) -> Stage:
        progress = self.state.position.step, self.steps
        stage = self.evaluator(name, self.learner.weights(), self.folder, file, progress)
        if (best := self._best()) and not self.state.position.step:
            best.check(stage.metrics)
        return stage

    def _best(self) -> BestModel | None:
        if not self.config.checkpoint.best:
            return None
        metric, weights = self.config.checkpoint.best_by, self.evaluator.task_weights
        if metric == "auto":
            scored = [task for name, task in self.mix.items() if weights.get(name, not weights)]
            metric = "pass@1" if all(task.referee.rule() for task in scored) else "reward"
            metric = f"{MEAN}/{metric}" if weights else metric
        export = partial(self._export, chosen_on=self.evaluator.selection_keys())
        return BestModel(self.folder.best, metric, export, weights)

    def _responses(self) -> int:
        return self.config.rollout.prompts * self.config.rollout.samples

    def _describe(self, fall: Fall) -> str:
        text = f"The training reward has fallen from {fall.peak:.3f} to {fall.now:.3f}."
        reward, best = self.state.checkpoints.best(self.state.position.step)
        if best is None or not fall.is_above(reward):
            return f"{text} No checkpoint has a better policy."
        command = shlex.join(["ramet", "export", str(self.folder.path), "--step", str(best.step)])
        return f"{text} The checkpoint of {best}, at {reward:.3f}, is kept: {command} --out DIR"

    def _last_words(self) -> str:
        rows = [*self._history, {"step": self.state.position.step, **(self.state.row or {})}]
        parts = []
        for name in ("warmstart/loss", "train/reward", "train/entropy", "eval/pass@1"):
            if last := next((row for row in reversed(rows) if name in row), None):
                parts.append(f"{name} {last[name]:.3f} (step {last['step']})")
        return f"Last metrics: {', '.join(parts) or 'none yet'}. The log is {self.folder.log}."


def _step_note(metrics: Metrics, groups: Sequence[Group]) -> str:
    """What a step's line of progress says."""
    if not any(group.request.problem.graded for group in groups):
        note = f"loss {metrics['train/loss']:.3f}"
    elif "train/reward" in metrics:
        note = f"reward {metrics['train/reward']:.3f}"
    else:
        note = "reward missing"
    by_name = {name: f"train/{name}/reward" for name in sorted(by_origin(groups))}
    named = {name: metrics[key] for name, key in by_name.items() if key in metrics}
    if named or len(named := strip_prefix("train/reward", metrics)) > 1:
        note += f" ({', '.join(f'{name:.16} {named[name]:.2f}' for name in [*named][:5])})"
    return f"{note}  {metrics['tokens/completion'] / metrics['time/step']:.0f} tokens/s"
