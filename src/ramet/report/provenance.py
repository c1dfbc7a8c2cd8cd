"""What a run was made with, and whether a resume is made with the same."""

import hashlib
import json
import os
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.settings import flatten
from ramet.tasks.data import Data
from ramet.tasks.usercode import source_file

FREE_SETTINGS = (
    "out",
    "steps",
    "epochs",
    "device",
    "checkpoint.every",
    "checkpoint.keep",
    "eval.every",
    "optim.pack_tokens",
    "rollout.max_rows",
    "rollout.cache_gb",
)
"""A resume may change these: they say how long and where a run goes on, not what a step does."""


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("ramet", "torch", "transformers", "tokenizers", "safetensors", "numpy"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "unknown"
    return found


def hardware(device: str) -> dict[str, Any]:
    return {"platform": platform.platform(), "cpus": os.cpu_count(), "device": device}


def file_hashes(config: Config) -> dict[str, list[str]]:
    """For each setting that names data or code, the SHA-256 of its files."""
    task = config.task
    files = {
        "task.name": [source_file(task.name)] if ":" in task.name else [],
        "task.train": [] if task.train == "auto" else [Path(task.train)],
        "task.eval": [] if task.eval == "auto" else [Path(task.eval)],
        "task.reward": [source_file(spec) for spec in task.reward],
    }
    return {key: [_sha256(path) for path in paths] for key, paths in files.items() if paths}


def own_problems_hash(config: Config, data: Data) -> dict[str, list[str]]:
    """Problems that come from no file can still change, with the code that makes them."""
    if config.task.train != "auto":
        return {}
    text = json.dumps([problem.row for problem in data.train], default=lambda value: "")
    return {"task.train": [hashlib.sha256(text.encode()).hexdigest()]}


def differences(
    old: Config, old_hashes: Mapping[str, list[str]], new: Config, hashes: Mapping[str, list[str]]
) -> list[str]:
    """What differs in a way that affects results. A file may move, so long as it stays the same."""
    before, after = flatten(old.model_dump()), flatten(new.model_dump())
    found = []
    for key, value in after.items():
        if key in FREE_SETTINGS:
            continue
        is_file = key in hashes and key in old_hashes
        if is_file and hashes[key] != old_hashes[key]:
            found.append(f"the contents of {key} have changed")
        elif value != before[key] and not (is_file and _names(value) == _names(before[key])):
            found.append(f"{key} was {before[key]!r} and is now {value!r}")
    return found


def _names(locations: str | list[str]) -> list[str]:
    """The functions or classes that are named after the files."""
    specs = [locations] if isinstance(locations, str) else locations
    return [spec.partition(".py:")[2] for spec in specs]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
