"""Each arm's settings, from a study's [arms], its grid and the flags."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import combinations, product
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.config.load import file_settings, load_config
from ramet.errors import UsageError, naming
from ramet.studies.grid import Grid, grid_points, merged
from ramet.trainer.validate import check_training_settings, with_absolute_paths

ARM_NAME = re.compile(r"[A-Za-z0-9](?:[\w-]*|[\w.,-]*=[\w.,=+-]+)")
"""A plain word, or a name that a grid made."""


def build_arms(
    tables: Any, grid: Grid, start: Config | str, flags: dict[str, Any], folder: Path | None
) -> dict[str, Config]:
    """Each table of [arms] with each combination of the grid."""
    if not isinstance(tables, dict):
        raise UsageError("arms must hold a table [arms.NAME] of settings for each arm.")
    if not tables and not grid:
        return {}
    points = grid_points(grid, len(tables) or 1)
    varied = {entry for point in points.values() for entry in _entries(point)}
    if key := min(varied & _entries(flags), default=None):
        raise UsageError(f"--{key} would undo what the grid varies. Leave out one of them.")
    arms = {name: _arm_settings(name, table, folder) for name, table in tables.items()}
    configs = {}
    for arm, values in (arms or {"": {}}).items():
        if key := min(_entries(values) & _entries(flags), default=None):
            raise UsageError(
                f"--{key} would undo what arm {arm} sets. Change it in the study's file."
            )
        for point, settings in points.items():
            name = ",".join(filter(None, [arm, point]))
            with naming_arm(name):
                config = load_config(start, values) if values else start
                configs[name] = with_absolute_paths(load_config(config, merged(flags, settings)))
                check_training_settings(configs[name])
    for point, (arm, other) in product(filter(None, points), combinations(arms, 2)):
        if arms[arm] != arms[other] and configs[f"{arm},{point}"] == configs[f"{other},{point}"]:
            raise UsageError(
                f"The grid would undo all that sets arm {arm} apart from {other}. Remove one of "
                "them, or take that setting out of the grid."
            )
    if len({name.casefold() for name in configs}) < len(configs):
        raise UsageError("Two arms differ only in case, and would share a folder on some disks.")
    return configs


def _arm_settings(name: str, table: Any, folder: Path | None) -> dict[str, Any]:
    if not ARM_NAME.fullmatch(name) or not isinstance(table, dict):
        raise UsageError(f"arms.{name} must be a table of settings, with a plain word as its name.")
    values = file_settings(table, folder, f"Arm {name}")
    if key := min(values.keys() & {"seed", "out"}, default=None):
        raise UsageError(f"Arm {name} sets {key}, which the study does for each run. Remove it.")
    return values


def naming_arm(name: str) -> AbstractContextManager[None]:
    return naming(f"Arm {name}")


def _entries(values: Mapping[str, Any]) -> set[str]:
    """What these settings decide: a table's entries one by one, and the run's length as one."""
    entries = set()
    for key, value in values.items():
        whole = "steps" if key == "epochs" else key
        entries |= {f"{key}.{entry}" for entry in value} if isinstance(value, dict) else {whole}
    return entries
