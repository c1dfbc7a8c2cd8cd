"""All that can be checked without torch or a model, so that a mistake costs a second."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ramet.config import Config
from ramet.errors import UsageError
from ramet.learner.checkpoint import Checkpoints
from ramet.report.folder import RunFolder, check_free, default_path
from ramet.report.provenance import differences, file_hashes, own_problems_hash
from ramet.settings import anchored, flatten, load_config
from ramet.tasks.data import Data, load_data, load_eval_data
from ramet.tasks.grading import Grader
from ramet.tasks.registry import make_task
from ramet.tasks.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Plan:
    config: Config
    task: Task
    grader: Grader
    data: Data
    hashes: dict[str, list[str]]

    @classmethod
    def for_training(cls, config: Config) -> "Plan":
        config = _with_absolute_paths(config)
        task = make_task(config.task)
        grader, data = Grader(task), load_data(task, config.eval.problems)
        return cls(
            config, task, grader, data, file_hashes(config) | own_problems_hash(config, data)
        )

    @classmethod
    def for_evaluation(cls, config: Config) -> "Plan":
        config = _with_absolute_paths(config)
        task = make_task(config.task)
        grader = Grader(task)
        data = load_eval_data(task, config.eval.problems, _trained_task(config.model))
        return cls(config, task, grader, data, {})

    @property
    def steps(self) -> int:
        config = self.config
        if not config.epochs:
            return config.steps
        return math.ceil(round(config.epochs * len(self.data.train) / config.rollout.prompts, 9))


def _with_absolute_paths(config: Config) -> Config:
    """So that a stored config.toml works from any folder."""
    values = anchored(flatten(config.model_dump()), Path.cwd())
    del values["steps" if config.epochs else "epochs"]
    return load_config(None, values)


def _trained_task(model: str) -> Task | None:
    """If the model is a run's, the task that tells which problems it was trained on."""
    folder = RunFolder(Path(model).parent)
    if Path(model) != folder.model or (info := folder.info()) is None:
        return None
    config = load_config(folder.config(), {"task.reward": []})
    with suppress(OSError):
        if file_hashes(config).items() <= info["hashes"].items():
            return make_task(folder.config().task)
    log.warning(
        "The run's data or task files have changed or moved, so the model may have been trained "
        "on some of these problems."
    )
    return None


def claim_folder(plan: Plan, *, accept_changes: bool) -> RunFolder:
    """The run's folder, once it is known to be free or to hold this same run."""
    config = plan.config
    folder = RunFolder(
        default_path(config) if config.out == "auto" else Path(config.out).expanduser()
    )
    info = folder.info()
    if info is None:
        check_free(folder.path)
        return folder
    with folder.locked():
        saved = Checkpoints(folder.checkpoints, config.checkpoint.keep).steps()
    if not saved:
        if folder.model.exists():
            raise UsageError(
                f"{folder.path} holds a finished run whose checkpoints are gone, so it cannot be "
                "resumed. Choose a new folder with --out."
            )
        log.info("%s has no checkpoint yet, so the run starts from the beginning.", folder.path)
        return folder
    if saved[-1] > plan.steps:
        raise UsageError(
            f"{folder.path} is at step {saved[-1]}, past the {plan.steps} that are asked for. "
            "Raise --steps, or choose a new folder with --out."
        )
    if changes := "; ".join(differences(folder.config(), info["hashes"], config, plan.hashes)):
        if not accept_changes:
            raise UsageError(
                f"{folder.path} holds a different run: {changes}. Choose a new folder with --out, "
                "or add --accept-changes to go on from its checkpoint all the same."
            )
        log.warning("Resuming although %s.", changes)
    if config.optim.schedule == "linear" and plan.steps != info["resolved"]["steps"]:
        log.warning("The run has a new length, so its falling learning rate jumps to match.")
    return folder
