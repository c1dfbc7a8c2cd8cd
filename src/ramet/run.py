"""The bookkeeping around the loop: what is evaluated, logged and saved, and when."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ramet.config import Config
from ramet.evaluation import Evaluator
from ramet.learner.checkpoint import Checkpoints
from ramet.learner.learner import Learner
from ramet.records import Group, Metrics, Update
from ramet.report.advice import Advice
from ramet.report.console import Display, Phase
from ramet.report.folder import RunFolder
from ramet.report.jsonl import rollout_rows
from ramet.report.metrics import prefixed, token_metrics, train_metrics, under
from ramet.report.result import Result, Stage
from ramet.sampling.drawer import Drawer

log = logging.getLogger(__name__)

BASE, WARM = "base model", "warm start"


@dataclass(slots=True)
class Run:
    config: Config
    steps: int
    folder: RunFolder
    checkpoints: Checkpoints
    learner: Learner
    sampler: Drawer
    evaluator: Evaluator
    display: Display
    info: dict[str, Any]
    """What run.json says of this run."""
    _done: int = 0
    _times: Metrics = field(default_factory=dict)
    _phase: Phase | None = None
    _advice: Advice = field(default_factory=Advice)

    def resume(self) -> bool:
        """Goes back to the newest checkpoint, if there is one."""
        saved = self.checkpoints.steps()
        if saved:
            self._done = saved[-1]
            state = self.checkpoints.restore(self._done, self.learner)
            self.sampler.load_state_dict(state["sampler"])
            log.info("Resuming after step %d of %d.", self._done, self.steps)
        # Only now, so that a checkpoint which does not load leaves the folder as it was.
        self.folder.write_info({**self.info, "finished": False})
        self.folder.write_config(self.config)
        self.display.log_to(self.folder.log)
        self.folder.rewind(self._done if saved else -1)
        return bool(saved)

    @contextmanager
    def warming_up(self, steps: int) -> Iterator[Callable[[int, float], None]]:
        """Records step 0 around a warm start, which may be empty. Yields a callback for losses."""
        metrics = self._evaluate(BASE, "base", "base") if steps else {}
        start = time.perf_counter()

        def report(step: int, loss: float) -> None:
            metrics.update({"warmstart/loss": loss, "time/warmstart": time.perf_counter() - start})
            phase.reached(step, f"loss {loss:.3f}")

        with self.display.phase("Warm start", steps) as phase:
            yield report
        metrics |= self._evaluate(WARM if steps else BASE, "eval", "eval-0")
        self.folder.append_metrics({"step": 0, **metrics})
        if steps or not self.steps:
            self._save(0)

    @contextmanager
    def training(self) -> Iterator[range]:
        with self.display.phase("Step", self.steps, self._done) as self._phase:
            yield range(self._done + 1, self.steps + 1)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._times[name] = time.perf_counter() - start

    def record(self, step: int, groups: Sequence[Group], update: Update) -> None:
        metrics = prefixed("train", train_metrics(groups)) | update.metrics | self.sampler.metrics()
        if replaced := len(groups) - self.config.rollout.prompts:
            metrics["train/replaced_groups"] = replaced
        metrics |= prefixed("tokens", token_metrics(groups))
        metrics |= prefixed("time", {"step": sum(self._times.values()), **self._times})
        self.folder.write_rollouts(f"train-{step}", rollout_rows(groups, update))
        self._show(step, metrics)
        if self._due(step, self.config.eval.every):
            metrics |= self._evaluate(f"step {step}", "eval", f"eval-{step}")
        self.folder.append_metrics({"step": step, **metrics})
        if self._due(step, self.config.checkpoint.every):
            self._save(step)

    def finish(self) -> Result:
        """The result is read back from the folder, so a resumed run reports its beginning too."""
        self.folder.write_info({**self.info, "finished": True})
        rows = self.folder.metrics()
        first, last = rows[0], rows[-1]
        stages = [
            (BASE, under("base", first), "base"),
            (WARM if "warmstart/loss" in first else BASE, under("eval", first), "eval-0"),
        ]
        if step := last["step"]:
            stages.append((f"RL step {step}", under("eval", last), f"eval-{step}"))
        made = [
            Stage(name, found, self.folder.rollouts(file)) for name, found, file in stages if found
        ]
        return Result(self.folder.path, last, made)

    def _show(self, step: int, metrics: Metrics) -> None:
        reward = f"{metrics['train/reward']:.3f}" if "train/reward" in metrics else "missing"
        speed = metrics["tokens/completion"] / metrics["time/step"]
        if self._phase is not None:
            self._phase.reached(step, f"reward {reward}  {speed:.0f} tokens/s")
        self._advice.observe(step, metrics)

    def _due(self, step: int, every: int) -> bool:
        return step == self.steps or (every > 0 and step % every == 0)

    def _evaluate(self, name: str, prefix: str, file: str) -> Metrics:
        if not self.config.eval.every:
            return {}
        stage = self.evaluator(name, self.learner.weights(), self.folder, file)
        return prefixed(prefix, stage.metrics)

    def _save(self, step: int) -> None:
        self.checkpoints.save(step, self.learner, {"sampler": self.sampler.state_dict()})
