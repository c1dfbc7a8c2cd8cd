"""Finds a task by its name."""

import logging
from collections.abc import Mapping

from ramet.config.task import ANY_TASK_KEYS, TaskConfig
from ramet.errors import UsageError, first_line, suggestion
from ramet.execution.user_code import load_object
from ramet.tasks import gym
from ramet.tasks.base import Task
from ramet.tasks.choice import Choice
from ramet.tasks.cipher import Cipher
from ramet.tasks.code.task import Code
from ramet.tasks.countdown.task import Countdown
from ramet.tasks.gsm8k import GSM8K
from ramet.tasks.math.task import AIME24, Math, Math500
from ramet.tasks.qa import Custom, Episodes, Ungraded
from ramet.tasks.shapes import Shapes
from ramet.types import DEFAULT_FAMILY

log = logging.getLogger(__name__)

TASKS: dict[str, type[Task]] = {
    "countdown": Countdown,
    "gsm8k": GSM8K,
    "math500": Math500,
    "aime24": AIME24,
    "math": Math,
    "choice": Choice,
    "code": Code,
    "cipher": Cipher,
    "shapes": Shapes,
    "custom": Custom,
    "environment": Episodes,
    "ungraded": Ungraded,
}
UNGRADED = "ungraded"
GRADED = [name for name, kind in TASKS.items() if not issubclass(kind, Ungraded)]
"""The tasks that have a grader of their own."""
GRADERS = {name: name for name in GRADED} | {
    source: name for name in GRADED for source in TASKS[name].traits.grades_sources
}
"""The task that each `data_source` stands for, in lower case."""
STOCK = "stock/"
"""Before a task's name: the task as it is built in, without the run's own prompt and reward."""
_shared: dict[str, Task] = {}


def implied_task(config: TaskConfig) -> str | None:
    """The task that an environment or a reward of the user's stands for, where none is named."""
    return "environment" if config.opener() else "custom" if config.reward else None


class Tasks:
    """The tasks of a run, each made when a problem first needs it."""

    def __init__(
        self,
        config: TaskConfig,
        families: Mapping[str, str] | None = None,
        *,
        needs_grader: bool = True,
        imitates: bool = False,
    ) -> None:
        """`families` are the user's, which every task gains unless its key starts with STOCK."""
        self.config = config
        self.needs_grader = needs_grader
        self.imitates = imitates
        """Whether the run is sft, which teaches the responses that rows hold."""
        self._families = families or {}
        self._made: dict[str, Task] = {}

    def __getitem__(self, key: str) -> Task:
        if key not in self._made:
            if key.startswith(STOCK) and key.removeprefix(STOCK) in TASKS:
                kept = {name: getattr(self.config, name) for name in ANY_TASK_KEYS}
                config = TaskConfig(name=key.removeprefix(STOCK), **kept)
            else:
                config = self.config.model_copy(update={"name": key})
            task = self._made[key] = make_task(config)
            users = {} if key.startswith(STOCK) else self._families
            task.families = {DEFAULT_FAMILY: "", **task.families, **users}
        return self._made[key]

    def warn_of_unused_settings(self) -> None:
        traits = [task.traits for task in self._made.values()]
        if not all(trait.built_in for trait in traits):  # A user's class may read any of them.
            return
        used = {setting for trait in traits for setting in trait.settings}
        used |= {"options"} if self.config.environment else set()
        kinds: list[type[Task]] = [*TASKS.values(), gym.Gym]
        for setting in self.config.model_dump(exclude=used, exclude_defaults=True):
            readers = " or ".join(k.__name__ for k in kinds if setting in k.traits.settings)
            if readers:
                log.warning("task.%s is for %s, and has no effect here.", setting, readers)

    def close(self) -> None:
        """Also ends the workers of shared tasks, which are made again if they are still needed."""
        for task in [*self._made.values(), *_shared.values()]:
            task.close()
        _shared.clear()


def shared_task(config_json: str) -> Task:
    """This process's one task with these settings, for callers that cannot close it themselves."""
    task = _shared.get(config_json) or make_task(TaskConfig.model_validate_json(config_json))
    return _shared.setdefault(config_json, task)


def make_task(config: TaskConfig) -> Task:
    if config.name.startswith(gym.PREFIX):
        return gym.Gym(config)
    kind = TASKS.get(config.name) or _users_task(config)
    if isinstance(kind, Task):
        task = kind
        task.config = config
    else:
        try:
            task = kind(config)
        except TypeError as error:
            raise UsageError(f"{config.name} cannot be made: {first_line(error)}") from error
    if not isinstance(task.stop, str | None) or not isinstance(task.reply_prefix, str):
        raise UsageError(f"In {config.name}, `stop` and `reply_prefix` should each be one text.")
    return task


def _users_task(config: TaskConfig) -> type[Task] | Task:
    if ".py" not in config.name and ":" not in config.name:
        raise UsageError(
            f"There is no task {config.name!r}.{suggestion(config.name, TASKS)} task.name is "
            f"{', '.join(TASKS)}, gym:NAME, or a class of your own as file.py:MyTask."
        )
    kind = load_object(config.name, "task.name")
    if not (isinstance(kind, Task) or (isinstance(kind, type) and issubclass(kind, Task))):
        raise UsageError(f"{config.name} is not a task. Make it a subclass of ramet.Task.")
    return kind
