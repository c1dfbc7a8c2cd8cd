"""What a run was made with, and whether a resume is made with the same."""

import hashlib
import os
import platform
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.config.engines import ENGINES
from ramet.config.fields import Role
from ramet.config.load import CODE, code_specs, every_value, general_key, settings_with, task_key
from ramet.config.task import COMMAND
from ramet.data.sources import sha256
from ramet.errors import UsageError, first_line
from ramet.execution.objects import is_object, object_fingerprint
from ramet.execution.user_code import source_files
from ramet.runs.folder import RunFolder
from ramet.version import VERSION

FREE_SETTINGS = settings_with(Role.FREE)
MODEL_FILES = "the model's files"
CHANGED_MODEL = (
    "The starting model has changed since the run began: the files of {model}, or of the model "
    "under it, are not those that were trained from. Put them back. A run's model/ is replaced "
    "when that run is extended, so start later runs from an export."
)


def versions(config: Config) -> dict[str, str]:
    names = ["torch", "transformers", "tokenizers", "safetensors", "numpy"]
    if package := ENGINES[config.rollout.engine].package:
        names += metadata.packages_distributions().get(package, [])[:1]
    if config.lora.quantize != "off" or config.optim.states == "8bit":
        names.append("bitsandbytes")
    packages = {name: metadata.version(name) for name in names}
    return {"python": platform.python_version(), "ramet": VERSION} | packages


def hardware(device: str) -> dict[str, Any]:
    return {"platform": platform.platform(), "cpus": os.cpu_count(), "device": device}


def code_hashes(config: Config, settings: Collection[str] = CODE) -> dict[str, list[str]]:
    def hashes(spec: str, setting: str) -> list[str]:
        if is_object(spec):
            return [object_fingerprint(spec, setting)]
        return [sha256(file) for file in source_files(spec)]

    by_key = {
        key: [digest for spec in specs for digest in hashes(spec, key)]
        for key, specs in code_specs(config).items()
        if general_key(key) in settings
    }
    for name, task in config.task_configs().items():
        if task.agent.startswith(COMMAND) and "task.agent" in settings:
            by_key[task_key(name, "task.agent")] = [*map(sha256, _scripts(task.agent))]
    return by_key


def _scripts(command: str) -> list[Path]:
    """Its arguments that are files, and a program that is a script. Not an interpreter."""
    program, *arguments = map(Path, shlex.split(command.removeprefix(COMMAND)) or [""])
    files = [path for path in arguments if os.path.isfile(path)]
    if os.path.isfile(program):
        with program.open("rb") as file:
            files += [program] if file.read(2) == b"#!" else []
    return files


def base_fingerprint(model: str, *, weights: bool = True) -> str:
    """Of a model's files or, for an adapter, of those of the model under it."""
    from ramet.models.loading import base_of, locate, model_files

    try:
        return _files_hash(model_files(base_of(locate(model)), weights=weights))
    except OSError as error:
        raise UsageError(f"The model {model} cannot be read ({first_line(error)}).") from None


def model_fingerprint(model: str) -> str:
    """Of all its weights, with those of an adapter in a folder."""
    return base_fingerprint(model) + "".join(map(sha256, Path(model).glob("adapter_model.*")))


def check_base(model: str, fingerprint: str | None, *, weights: bool = True) -> None:
    """Refuses a model, or an adapter's base, whose files no longer have this fingerprint."""
    if fingerprint not in (None, fingerprint and base_fingerprint(model, weights=weights)):
        raise UsageError(CHANGED_MODEL.format(model=model))


def check_run_base(run: RunFolder, model: str) -> None:
    """That is what a run's checkpoints need of its starting model: for an adapter, all of it."""
    info = run.info() or {}
    fingerprint = info.get("fingerprints", {}).get(MODEL_FILES)
    check_base(model, fingerprint, weights=bool(info["resolved"].get("lora.rank")))


def check_starting_model(run: RunFolder) -> None:
    """Refuses if the model that the run started from has changed since."""
    model, fingerprint = run.config().model, (run.info() or {}).get("starting_model")
    if fingerprint is None:
        check_run_base(run, model)
    elif fingerprint != model_fingerprint(model):
        raise UsageError(CHANGED_MODEL.format(model=model))


def _files_hash(files: Iterable[Path]) -> str:
    stamped = ((file.resolve(), file.stat()) for file in files)
    digests = (_sha256(file, stat.st_size, stat.st_ctime_ns) for file, stat in stamped)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


@cache
def _sha256(file: Path, size: int, changed_at: int) -> str:
    """Weights are read once in a process. The Hub's cache names them by their hash."""
    is_named = file.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", file.name)
    return file.name if is_named else sha256(file)


def find_differences(
    old: Config, old_hashes: Mapping[str, list[str]], new: Config, hashes: Mapping[str, list[str]]
) -> list[str]:
    """What differs in a way that affects results. A file may move, so long as it stays the same."""
    if [*old.tasks] != [*new.tasks]:
        return [f"the tables of [tasks] were {[*old.tasks]} and are now {[*new.tasks]}"]
    before, after = every_value(old), every_value(new)
    hashed = hashes.keys() & old_hashes.keys()
    changes = [
        f"the contents of {k} have changed" for k in sorted(hashed) if hashes[k] != old_hashes[k]
    ]
    for key, value in after.items():
        general = general_key(key)
        if general in FREE_SETTINGS or key not in before:
            continue
        if general == "task.frame" and "auto" in (value, before[key]):
            continue  # It is compared as resolved.
        may_move = key in hashed or key == "eval.sets"
        if (
            _names(general, value) != _names(general, before[key])
            if may_move
            else value != before[key]
        ):
            changes.append(f"{key} was {before[key]!r} and is now {value!r}")
    return changes


def _names(key: str, locations: str | list[str] | dict[str, str]) -> list[str]:
    """What a setting says beside its files: the functions, the class, or the names of the sets."""
    if isinstance(locations, dict):
        return sorted(locations)
    specs = [locations] if isinstance(locations, str) else locations
    return [spec.rpartition(":")[2] if key in CODE else "" for spec in specs]
