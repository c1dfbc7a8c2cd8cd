"""What a run was made with, and whether a resume is made with the same."""

import hashlib
import os
import platform
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.config.load import CODE, code_specs, flatten
from ramet.data.sources import sha256
from ramet.utils.objects import is_object, object_fingerprint
from ramet.utils.user_code import source_files

_FREE = {
    "": ("out", "steps", "epochs", "tokenizer", "device", "kernels"),
    "task.": ("workers", "max_failures"),
    "checkpoint.": ("every", "keep", "minutes"),
    "eval.": ("every",),
    "optim.": ("pack_tokens", "activation_checkpointing"),
    "rollout.": ("engine", "tensor_parallel", "compile", "max_rows", "cache_gb", "reuse_gb"),
    "warmstart.": ("reuse",),
    "cluster.": ("workers", "rollout_workers", "address"),
    "log.": ("to", "project", "entity", "mode"),
}
FREE_SETTINGS = {section + key for section, keys in _FREE.items() for key in keys}
"""A resume may change these: they say how long and where a run lasts, not what a step does."""


def versions(config: Config) -> dict[str, str]:
    found = {"python": platform.python_version()}
    names = ["ramet", "torch", "transformers", "tokenizers", "safetensors", "numpy"]
    if config.rollout.engine == "vllm":
        names += metadata.packages_distributions().get("vllm", [])[:1]
    if config.lora.quantize != "off" or config.optim.states == "8bit":
        names.append("bitsandbytes")
    for name in names:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "unknown"
    return found


def hardware(device: str) -> dict[str, Any]:
    return {"platform": platform.platform(), "cpus": os.cpu_count(), "device": device}


def code_hashes(config: Config) -> dict[str, list[str]]:
    def hashes(spec: str, setting: str) -> list[str]:
        if is_object(spec):
            return [object_fingerprint(spec, setting)]
        return [sha256(file) for file in source_files(spec)]

    return {
        key: [own for spec in specs for own in hashes(spec, key)]
        for key, specs in code_specs(config).items()
    }


def files_hash(files: Iterable[Path]) -> str:
    return hashlib.sha256("".join(map(sha256, files)).encode()).hexdigest()


def find_differences(
    old: Config, old_hashes: Mapping[str, list[str]], new: Config, hashes: Mapping[str, list[str]]
) -> list[str]:
    """What differs in a way that affects results. A file may move, so long as it stays the same."""
    before, after = flatten(old.model_dump()), flatten(new.model_dump())
    hashed = hashes.keys() & old_hashes.keys()
    found = [
        f"the contents of {k} have changed" for k in sorted(hashed) if hashes[k] != old_hashes[k]
    ]
    for key, value in after.items():
        may_move = key in hashed or key == "eval.sets"
        same = _names(key, value) == _names(key, before[key]) if may_move else value == before[key]
        same |= key == "task.frame" and "auto" in (
            value,
            before[key],
        )  # It is compared as resolved.
        if not same and key not in FREE_SETTINGS:
            found.append(f"{key} was {before[key]!r} and is now {value!r}")
    return found


def _names(key: str, locations: str | list[str] | dict[str, str]) -> list[str]:
    """What a setting says beside its files: the functions, the class, or the names of the sets."""
    if isinstance(locations, dict):
        return sorted(locations)
    specs = [locations] if isinstance(locations, str) else locations
    return [spec.rpartition(":")[2] if key in CODE else "" for spec in specs]
