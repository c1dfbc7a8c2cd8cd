"""A grid of settings: its combinations, and a folder's name for each."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ramet.config.load import file_settings, flatten, split_key
from ramet.errors import UsageError

MOST_ARMS = 64
LONGEST_VALUE = 24
LONGEST_NAME = 160
UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]+")
USUAL_SECTION = re.compile(r"^(?:optim|algorithm|rollout)\.")
EXAMPLE = '"optim.lr" = [1e-6, 3e-6]'


@dataclass(frozen=True, slots=True)
class Choice:
    """One value of one setting."""

    label: str
    settings: dict[str, Any]
    """For `load_config`."""


Grid = dict[str, list[Choice]]
"""By a setting's full key, the values to try."""


def read_grid(table: Any, folder: Path | None) -> Grid:
    """From lists of values under nested or dotted keys. Relative paths start from `folder`."""
    if not isinstance(table, Mapping):
        raise UsageError(f"grid must be a table [grid] of lists, such as {EXAMPLE}.")
    grid = {}
    for written, values in _leaves(table):
        key = ".".join(filter(None, split_key(written)))
        if key in ("seed", "out"):
            raise UsageError(f"The grid varies {key}, which the study does itself. Remove it.")
        if key in grid:
            raise UsageError(f"The grid has {key} twice. List all its values in one place.")
        if not isinstance(values, list) or not values:
            raise UsageError(f"The grid's {key} is {values!r}. List its values, as in {EXAMPLE}.")
        labels = [_label(value) for value in values]
        if len(set(labels)) < len(labels):
            raise UsageError(f"The grid lists a value of {key} twice. Remove one.")
        settings = (file_settings({key: value}, folder, "The grid") for value in values)
        grid[key] = [*map(Choice, labels, settings)]
    return grid


def grid_points(grid: Grid, num_arms: int) -> dict[str, dict[str, Any]]:
    """The settings of each combination by its name, which the order of the keys does not change.

    Each will be crossed with `num_arms` arms. An empty grid has one combination, without a name.
    """
    total = num_arms * math.prod(map(len, grid.values()))
    if grid and total > MOST_ARMS:
        raise UsageError(
            f"The grid makes {total:,} arms, and the limit is {MOST_ARMS}. Try fewer values, or "
            "sweep a few settings at a time."
        )
    short_keys = _short_keys(grid)
    named = {}
    for choices in product(*grid.values()):
        by_key = sorted(zip(grid, choices, strict=True), key=lambda pair: pair[0])
        name = ",".join(f"{short_keys[key]}={choice.label}" for key, choice in by_key)
        if len(name) > LONGEST_NAME:
            name = f"{name[:LONGEST_NAME]}-{_digest(name)}"
        named[name] = merged(*(choice.settings for choice in choices))
    return named


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that do not overlap, as one. They may be different entries of the same table."""
    settings: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten(layer).items():
            is_table = isinstance(value, dict) and isinstance(settings.get(key), dict)
            settings[key] = settings[key] | value if is_table else value
    return settings


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _short_keys(grid: Grid) -> dict[str, str]:
    """optim.lr is lr and algorithm.name is algorithm, unless two keys would then be alike."""
    short = {key: USUAL_SECTION.sub("", key.removesuffix(".name")) for key in grid}
    taken = [*short.values()]
    return {
        key: UNSAFE.sub("-", key if taken.count(short[key]) > 1 else short[key]) for key in grid
    }


def _label(value: Any) -> str:
    """A value as a part of a folder's name. A digest stands for whatever had to be left out."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace("e-0", "e-")
    if isinstance(value, list) and len(value) > 0:
        text = "+".join(map(_label, value))
    else:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
    plain = UNSAFE.sub("-", text)[-LONGEST_VALUE:]
    if plain == text and text and not text.endswith("."):
        return text
    return f"{plain.strip('-.')}-{_digest(text)}".lstrip("-")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
