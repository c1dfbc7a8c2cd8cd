"""All that can be checked without torch or a model, so that a mistake costs a second."""

import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ramet.config import Config
from ramet.data.splits import Data, Splitter, limited
from ramet.errors import UsageError
from ramet.extras import require
from ramet.grading.grader import Grader
from ramet.grading.signatures import Signatures
from ramet.presets import algorithm_of, doubts
from ramet.records import MAIN_SET
from ramet.report.folder import RunFolder
from ramet.report.provenance import code_hashes
from ramet.runtime.checks import (
    check_category_column,
    check_feedback_column,
    gated_rewards,
    training_families,
)
from ramet.sampling.drawer import warn_of_arms
from ramet.settings import anchored, flatten, load_config, stored_values
from ramet.tasks.registry import Tasks
from ramet.usercode import blaming

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Plan:
    config: Config
    tasks: Tasks
    grader: Grader
    data: Data
    eval_families: Sequence[str]
    families: Sequence[str] = ()
    """Those to train with."""
    gated: Sequence[str] = ()
    """The rewards under GDPO's gate, the hard one first."""

    @property
    def steps(self) -> int:
        config = self.config
        if not config.epochs:
            return config.steps
        return math.ceil(round(config.epochs * len(self.data.train) / config.rollout.prompts, 9))

    @property
    def hashes(self) -> dict[str, list[str]]:
        return self.data.hashes | code_hashes(self.config)


@contextmanager
def opened_tasks(config: Config) -> Iterator[Tasks]:
    """Whatever processes the tasks start are gone afterwards."""
    with blaming(config.task.name), closing(Tasks(config.task, config.prompting.families)) as tasks:
        if config.task.name != "auto":
            tasks[config.task.name]  # A wrong name is refused before any data is read.
        yield tasks


@contextmanager
def without_data(config: Config) -> Iterator[Plan]:
    """For a process that is handed its problems."""
    signatures = Signatures(config.eval.signature)
    with (
        opened_tasks(config) as tasks,
        closing(Grader(tasks, config.rollout.max_tokens, signatures)) as grader,
    ):
        grader.tolerant = True
        yield Plan(config, tasks, grader, Data([], {}, {}), [])


@contextmanager
def planned(config: Config, *, training: bool) -> Iterator[Plan]:
    config = with_absolute_paths(config)
    if training:
        check_training_settings(config)
        _check_extras(config)
    with without_data(config) as bare:
        tasks, grader = bare.tasks, bare.grader
        splitter = Splitter(config, tasks)
        seen = None if training else _seen(config.model)
        data = splitter.for_training() if training else splitter.for_evaluation(seen)
        if not data.sets and (config.eval.every or not training):
            raise UsageError(
                "task.holdout is 0, which leaves nothing to evaluate. Set eval.every to 0."
            )
        problems = data.train or next(iter(data.sets.values()))
        grader.check_weights(problems[0])
        try:
            check_category_column(config, problems)
        except UsageError as error:
            if seen is None:
                raise
            log.warning("%s", error)  # A run's column may be in its training problems alone.
        tasks.warn_of_unused_settings()
        asked, held = config.eval.families, data.sets.get(MAIN_SET) or problems
        families = tasks.families(held, asked, "eval.families") if asked else []
        plan = Plan(config, tasks, grader, limited(data, config), families)
        yield _for_training(plan) if training else plan


def check_training_settings(config: Config) -> None:
    if config.eval.responses:
        raise UsageError("eval.responses is for `ramet eval`. Training evaluates its own model.")
    if config.checkpoint.best and not config.eval.every:
        raise UsageError("checkpoint.best needs evaluations to go by. Set eval.every above 0.")
    algorithm_of(config)


def _check_extras(config: Config) -> None:
    if config.cluster.mode == "async":
        require("ray", "cluster.mode async")
    for name in config.log.to:
        require(name, "log.to")


def _for_training(plan: Plan) -> Plan:
    config, train, algorithm = plan.config, plan.data.train, algorithm_of(plan.config)
    check_feedback_column(config, algorithm, train)
    gated = gated_rewards(config, algorithm, plan.tasks, plan.grader, train[0])
    families = training_families(config, plan.tasks, train)
    warn_of_arms(config, train, plan.data.sets.get(MAIN_SET, []))
    for doubt in doubts(config, algorithm):
        log.warning(doubt)
    return replace(plan, families=families, gated=gated)


def with_absolute_paths(config: Config) -> Config:
    """So that a stored config.toml works from any folder."""
    return load_config(None, anchored(flatten(stored_values(config)), Path.cwd()))


def _seen(model: str) -> set[Hashable] | None:
    """If the model is a run's, the keys of the problems that it was trained on."""
    folder = RunFolder(Path(model).parent)
    if Path(model) not in (folder.model, folder.best) or (info := folder.info()) is None:
        return None
    config = folder.config()
    with suppress(UsageError), _quietly(), opened_tasks(config) as tasks:
        splitter = Splitter(config, tasks)
        data = splitter.for_training()
        if data.hashes.items() <= info["hashes"].items():
            return {splitter.key(problem) for problem in data.train}
    log.warning(
        "The run's data has changed or moved, so the model may have been trained on some of "
        "these problems."
    )
    return set()


@contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("ramet")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
