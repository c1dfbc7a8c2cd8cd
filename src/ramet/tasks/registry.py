"""Finds a task by its name."""

import logging

from ramet.config import TaskConfig
from ramet.errors import UsageError, first_line, suggestion
from ramet.tasks.countdown.task import Countdown
from ramet.tasks.gsm8k import GSM8K
from ramet.tasks.task import Task
from ramet.tasks.usercode import load_object

log = logging.getLogger(__name__)

TASKS: dict[str, type[Task]] = {"countdown": Countdown, "gsm8k": GSM8K}


def make_task(config: TaskConfig) -> Task:
    kind = TASKS.get(config.name) or _users_task(config)
    default = TaskConfig()
    changed = [key for key in ("style", "puzzles") if getattr(config, key) != getattr(default, key)]
    for key in () if issubclass(kind, Countdown) else changed:
        log.warning("task.%s is for Countdown, and has no effect on this task.", key)
    try:
        task = kind(config)
    except TypeError as error:
        raise UsageError(f"{config.name} cannot be made: {first_line(error)}") from error
    if not isinstance(task.stop, str | None) or not isinstance(task.reply_prefix, str):
        raise UsageError(f"In {config.name}, `stop` and `reply_prefix` should each be one text.")
    return task


def _users_task(config: TaskConfig) -> type[Task]:
    if ".py" not in config.name:
        raise UsageError(
            f"There is no task {config.name!r}.{suggestion(config.name, TASKS)} "
            f"task.name is {', '.join(TASKS)}, or a class of your own as file.py:MyTask."
        )
    kind = load_object(config.name, "task.name")
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UsageError(f"{config.name} is not a task. Make it a subclass of ramet.Task.")
    return kind
