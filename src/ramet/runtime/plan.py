"""All that can be checked without torch or a model, so that a mistake costs a second."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from ramet.config import Config
from ramet.errors import UsageError
from ramet.learner.checkpoint import Checkpoints
from ramet.report.folder import RunFolder, check_free, default_path
from ramet.report.provenance import differences, file_hashes
from ramet.settings import anchored, flatten, load_config
from ramet.tasks.data import Data, load_data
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
    def of(cls, config: Config, *, training: bool) -> "Plan":
        # Stored paths are absolute, so that the run's config.toml works from any folder.
        values = anchored(flatten(config.model_dump()), Path.cwd())
        del values["steps" if config.epochs else "epochs"]
        config = load_config(None, values)
        task = make_task(config.task)
        grader = Grader(task)
        data = load_data(task, config.eval.problems, training=training)
        return cls(config, task, grader, data, file_hashes(config) if training else {})

    @property
    def steps(self) -> int:
        config = self.config
        if not config.epochs:
            return config.steps
        return math.ceil(round(config.epochs * len(self.data.train) / config.rollout.prompts, 9))


def claim_folder(plan: Plan, *, accept_changes: bool) -> RunFolder:
    """The run's folder, once it is known to be free or to hold this same run. Writes nothing."""
    config = plan.config
    folder = RunFolder(
        default_path(config) if config.out == "auto" else Path(config.out).expanduser()
    )
    info = folder.info()
    if info is None:
        check_free(folder.path)
        return folder
    saved = Checkpoints(folder.checkpoints, config.checkpoint.keep).steps()
    if not saved:
        if folder.model.exists() and folder.metrics()[-1:] and folder.metrics()[-1]["step"]:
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
    return folder
