"""A run or a checkpoint, wherever a setting names a model."""

import logging
import os
from pathlib import Path

from ramet.config import Config
from ramet.config.algorithm import SELF_TEACHERS
from ramet.config.load import flatten, is_location, load_config
from ramet.runs.atomic import CHECKSUMS, write_atomic
from ramet.runs.folder import RunFolder
from ramet.runs.policies import find_policy
from ramet.runs.position import split_checkpoint_path

log = logging.getLogger(__name__)

MODEL_SETTINGS = ("model", "teacher.model", "judge.model")


def with_model_folders(config: Config) -> Config:
    """Each run or checkpoint that stands for a model becomes a folder that transformers loads."""
    values, folders = flatten(config.model_dump()), {}
    for key in MODEL_SETTINGS:
        is_path = is_location(key, values) and values[key] not in ("", *SELF_TEACHERS)
        if is_path and (folder := _model_folder(Path(values[key]).expanduser())):
            folders[key] = os.path.abspath(folder)
    return load_config(config, folders) if folders else config


def _model_folder(path: Path) -> Path | None:
    if (path / "config.json").is_file():  # ramet.trl saves a model in its run's folder.
        return None
    if (path / "run.json").is_file():
        saved = find_policy(RunFolder(path))
        return _model_folder(saved.weights.parent) if saved.weights else saved.model
    parts = split_checkpoint_path(path)
    if parts is None or parts[0].info() is None:
        return None
    folder = parts[0].exports / path.name
    record, checksums = folder / ".checkpoint.json", path / CHECKSUMS
    identity = checksums.read_text(encoding="utf-8") if checksums.is_file() else ""
    if record.is_file() and identity in ("", record.read_text(encoding="utf-8")):
        return folder
    from ramet.deploy.export import export_policy

    saved = find_policy(parts[0], parts[1])
    log.info("Writing the checkpoint of %s as a model, in %s.", saved.name, folder)
    export_policy(saved, folder, merge=False, dtype="fp32")
    write_atomic(record, identity)
    return folder
