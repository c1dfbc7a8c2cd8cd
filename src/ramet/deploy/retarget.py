"""A run's settings for `ramet eval` and `ramet chat`, when they are given another task."""

import os
from collections.abc import Mapping
from typing import Any

from ramet.config import Config
from ramet.config.load import load_config, stored_values, task_key
from ramet.config.task import ANY_TASK_KEYS, TaskConfig
from ramet.errors import UsageError
from ramet.execution.objects import is_object
from ramet.runs.folder import open_run_folder
from ramet.runs.policies import SavedPolicy, open_policy, run_at
from ramet.types import ONLY_TASK


def settings_of_run(
    folder: str | os.PathLike[str], overrides: Mapping[str, Any], step: int | None, *, best: bool
) -> tuple[Config, SavedPolicy | None]:
    """The settings that `overrides` apply to, and the run's policy unless they name a model."""
    saved = None if "model" in overrides else open_policy(folder, step, best=best)
    run = run_at(folder) or open_run_folder(folder)
    config = saved.config() if saved else load_config(run.config(), {"out": "auto"})
    return _without_replaced_tasks(config, overrides), saved


def check_chosen(config: Config, task: str | None, overrides: Mapping[str, Any]) -> None:
    if task and task not in config.tasks:
        raise UsageError(
            f"There is no [tasks.{task}] to choose. The tasks of this mix are: "
            f"{', '.join(config.tasks) or 'none'}. For a task that is not the run's, set task.name."
        )
    if task and (key := next((key for key in overrides if key.startswith("task.")), None)):
        raise UsageError(f"[tasks.{task}] may overrule {key}. Give it as {task_key(task, key)}.")


def _without_replaced_tasks(config: Config, overrides: Mapping[str, Any]) -> Config:
    """A run's data, prompt and reward were for its tasks, so one with another `name` loses them.

    A task that the overrides add has the weight 0, which leaves the run's mean as it was.
    """

    def is_replaced(task: str, table: TaskConfig) -> bool:
        name = overrides.get(task_key(task, "task.name"), table.name)
        return name != table.name and (isinstance(name, str) or not is_object(table.name))

    values = stored_values(config)
    if is_replaced(ONLY_TASK, config.task):
        values["task"], values["tasks"] = config.task.model_dump(include=ANY_TASK_KEYS), {}
        values["eval"]["families"], values["curriculum"]["category"] = [], "auto"
        return load_config(values)
    inherited = config.task.model_dump(exclude_defaults=True).keys() - ANY_TASK_KEYS
    for task in dict.fromkeys(key.split(".")[1] for key in overrides if key.startswith("tasks.")):
        table = values["tasks"].setdefault(task, {"weight": 0})
        if is_replaced(task, config.task_configs().get(task, config.task)):
            kept = {key: table[key] for key in table.keys() & {"weight", *ANY_TASK_KEYS}}
            values["tasks"][task] = TaskConfig().model_dump(include=inherited) | kept
    return load_config(values)
