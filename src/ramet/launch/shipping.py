"""The user's files, for a process on another machine."""

from pathlib import Path, PurePath
from typing import Any

from ramet.config import Config
from ramet.config.load import code_specs, flatten, load_config
from ramet.utils.user_code import source_files


def real_specs(config: Config) -> dict[str, str]:
    """Each file.py:name, and the same with links followed, as they are when the file is loaded."""
    parts = (spec.rpartition(":") for specs in code_specs(config).values() for spec in specs)
    return {f"{path}:{name}": f"{Path(path).resolve()}:{name}" for path, _, name in parts}


def code_files(config: Config) -> dict[str, bytes]:
    """By absolute path: those that the settings name, and those beside them that they import."""
    return {str(f): f.read_bytes() for spec in real_specs(config) for f in source_files(spec)}


def path_under(root: PurePath, location: str) -> str:
    """Where an absolute path goes, so that files stay beside each other as they were."""
    return root.joinpath(*PurePath(location).parts[1:]).as_posix()


def relocate(config: Config, keys: tuple[str, ...], places: dict[str, str]) -> Config:
    """The settings, with each of these keys' values replaced if it is in `places`."""

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: move(item) for name, item in value.items()}
        return [*map(move, value)] if isinstance(value, list) else places.get(value, value)

    values = flatten(config.model_dump())
    return load_config(config, {key: move(values[key]) for key in keys})
