"""Which of a run's policies is meant: the final one, the best one or a checkpoint's."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from ramet.config import Config
from ramet.config.load import load_config
from ramet.errors import UsageError
from ramet.runs.checkpoint import Checkpoints
from ramet.runs.folder import RunFolder, open_run_folder
from ramet.runs.lineage import (
    check_adapter_base,
    model_history,
    run_history,
    write_model_lineage,
)
from ramet.runs.position import Position, split_checkpoint_path
from ramet.runs.provenance import base_fingerprint, check_run_base
from ramet.types import ADAPTER_FILE

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class SavedPolicy:
    """A policy in a run folder."""

    run: RunFolder
    step: int | None
    """None within the warm start."""
    name: str
    model: Path | None = None
    """Its folder, if it has been saved as a model."""
    weights: Path | None = None
    """Otherwise, its trained weights in a checkpoint, which go into the run's starting model."""

    def config(self) -> Config:
        """The run's settings, with this policy's folder as the model if it has one."""
        config = load_config(self.run.config(), {"out": "auto"})
        if self.model is None or self.tower() != "off":  # It decides how the weights are named.
            config = load_config(config, {"vision.tower": self.tower()})
        if self.model is None:
            check_run_base(self.run, config.model)
            return config
        check_adapter_base(str(self.model))
        return load_config(config, {"model": self.model})

    def tower(self) -> str:
        """What vision.tower came to."""
        return str((self.run.info() or {})["resolved"].get("vision.tower", "off"))

    def write_lineage(self, folder: Path) -> None:
        """Writes lineage.json into a folder that this policy is exported to."""
        history = model_history(self.model) if self.model else run_history(self.run)
        is_adapter = (folder / ADAPTER_FILE).is_file()
        base = base_fingerprint(self.config().model) if is_adapter else None
        write_model_lineage(folder, history.trained_on, base)


def run_at(path: str | os.PathLike[str]) -> RunFolder | None:
    """The run that this is the folder of, or a checkpoint of."""
    run, _ = split_checkpoint_path(path) or (RunFolder(Path(path).expanduser()), None)
    return run if (run.path / "run.json").is_file() else None


def open_policy(
    path: str | os.PathLike[str], step: int | None = None, *, best: bool = False
) -> SavedPolicy:
    """From the folder of a run, or of one of its checkpoints."""
    parts = split_checkpoint_path(path)
    if parts is None:
        return find_policy(open_run_folder(path), step, best=best)
    if best or step is not None:
        raise UsageError(f"{path} is a checkpoint, so leave out the step and the best policy.")
    return find_policy(open_run_folder(parts[0].path), parts[1])


def find_policy(
    run: RunFolder, step: int | Position | None = None, *, best: bool = False
) -> SavedPolicy:
    """By default the final model or, if the run has not finished, its newest checkpoint."""
    info = run.info() or {}
    if best and step is not None:
        raise UsageError("Give either a step or the best policy, and not both.")
    if best:
        if not (run.best / "best.json").is_file():
            raise UsageError(f"{run.path} has no best policy. Train with checkpoint.best = true.")
        step = json.loads((run.best / "best.json").read_bytes())["step"]
        return SavedPolicy(run, step, f"step {step} (best)", model=run.best)
    last = info.get("stopped_at", info["resolved"]["steps"])
    if info["finished"] and step in (None, last):
        return SavedPolicy(run, last, "model", model=run.model)
    position, path = Checkpoints(run.checkpoints, 1).find(step)
    if step is None:
        log.info("%s has not finished, so its checkpoint of %s is used.", run.path, position)
    number = position.number if position.in_rl else None
    return SavedPolicy(run, number, str(position), weights=path / "model")
