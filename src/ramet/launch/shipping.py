"""The files that a run's settings name, and the settings for when those are somewhere else."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

from ramet.config import Config
from ramet.config.load import CODE, LOCATIONS, flatten, general_key, is_location, load_config
from ramet.execution.user_code import package_files, source_files


def locations(config: Config, settings: tuple[str, ...] = LOCATIONS) -> dict[str, list[str]]:
    """What each of these settings names, in [task] and in every task of a mix, by its full key."""
    named, values = {}, flatten(config.model_dump())
    for key, value in values.items():
        if general_key(key) in settings and is_location(key, values):
            listed = [*value.values()] if isinstance(value, dict) else value
            named[key] = listed if isinstance(listed, list) else [listed]
    return named


def relocate(config: Config, places: Mapping[str, str]) -> Config:
    """The settings, with each location that is in `places` replaced."""

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: move(item) for name, item in value.items()}
        return [*map(move, value)] if isinstance(value, list) else places.get(value, value)

    values = flatten(config.model_dump())
    return load_config(config, {key: move(values[key]) for key in locations(config)})


def real_specs(config: Config) -> dict[str, str]:
    """Each file.py:name, and the same with links followed, as they are when the file is loaded."""
    parts = (spec.rpartition(":") for spec in chain(*locations(config, CODE).values()))
    return {
        f"{p}:{name}": f"{Path(p).resolve()}:{name}" for p, _, name in parts if p.endswith(".py")
    }


def code_files(config: Config) -> list[str]:
    """The Python files that the settings name, and those beside them that they import."""
    specs = real_specs(config)
    return [str(file) for spec in specs for file in (*source_files(spec), *package_files(spec))]


def path_under(root: PurePath, location: str) -> str:
    """Where an absolute path goes, so that files stay beside each other as they were."""
    return root.joinpath(*PurePath(location).parts[1:]).as_posix()
