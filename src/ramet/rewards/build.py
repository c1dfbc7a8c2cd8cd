"""Makes a run's tasks and its grader, and ends their processes with the run."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ramet.config import Config
from ramet.config.algorithm import WITHOUT_REWARD
from ramet.rewards.grader import Grader, Signatures
from ramet.tasks.registry import Tasks
from ramet.utils.user_code import user_errors


@contextmanager
def open_tasks(config: Config) -> Iterator[Tasks]:
    needs_grader = config.algorithm.name not in WITHOUT_REWARD
    tasks = Tasks(config.task, config.prompting.families, needs_grader=needs_grader)
    with user_errors(config.task.name), closing(tasks):
        if config.task.name != "auto":
            tasks[config.task.name]  # A wrong name is refused before any data is read.
        yield tasks


@contextmanager
def open_grader(config: Config, *, tolerant: bool = True) -> Iterator[Grader]:
    signatures, max_tokens = Signatures(config.eval.signature), config.rollout.max_tokens
    with open_tasks(config) as tasks:
        grader = Grader(tasks, max_tokens, signatures, tolerant=tolerant, device=config.device)
        with closing(grader):
            yield grader
