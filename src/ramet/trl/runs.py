"""The run folders in `output_dir`, and which of them `resume_from_checkpoint` means."""

import logging
import re
from pathlib import Path
from typing import Any

from ramet.errors import UsageError
from ramet.runs.atomic import MODEL_WEIGHTS, is_foreign
from ramet.runs.checkpoint import Checkpoints
from ramet.runs.folder import RunFolder
from ramet.trl.config import GRPOConfig, batches

log = logging.getLogger(__name__)

STATE_FILE = "trainer_state.json"


def warn_of_foreign_files(output_dir: Path) -> None:
    """Before training, of those that would stop a script at its end. It may save elsewhere."""
    patterns = (*MODEL_WEIGHTS, "*_results.json", STATE_FILE)
    names = sorted(path.name for pattern in patterns for path in output_dir.glob(pattern))
    if foreign := ", ".join(name for name in names if is_foreign(output_dir, name)):
        log.warning(
            f"{output_dir} holds {foreign}, which this release of ramet did not write and will not "
            "replace. If the script saves there, move them before the training ends."
        )


def next_run(args: GRPOConfig) -> RunFolder:
    return RunFolder(Path(args.output_dir, f"run-{max(_runs(args), default=0) + 1}"))


def find_run(args: GRPOConfig, checkpoint: Any) -> RunFolder | None:
    """For True, a run folder, one of its checkpoints, or TRL's `output_dir/checkpoint-N`."""
    if not checkpoint:
        return None
    output_dir, runs = Path(args.output_dir).resolve(), _runs(args)
    path = Path(args.output_dir if checkpoint is True else checkpoint)
    if (path / STATE_FILE).is_file() and path.resolve() != output_dir:
        raise UsageError(f"{path} is TRL's own checkpoint. To go on from it, give it as `model`.")
    inside = (place for place in (path, path.parent.parent) if (place / "run.json").is_file())
    named = re.fullmatch(r"(checkpoint|step)-(\d+)", path.name)
    in_output = (path.parent if named else path).resolve() == output_dir
    run = next(map(RunFolder, inside), runs[max(runs)] if runs and in_output else None)
    if run is None:
        raise UsageError(f"There is no run to resume in {path}.")
    newest = Checkpoints(run.checkpoints, 1).find(None)[0].step
    newest *= batches(args).updates if named and named[1] == "checkpoint" else 1
    if named and int(named[2]) != newest:
        raise UsageError(f"A run resumes from its newest checkpoint, {named[1]}-{newest}.")
    return run


def _runs(args: GRPOConfig) -> dict[int, RunFolder]:
    paths = Path(args.output_dir).glob("run-*")
    return {int(path.name[4:]): RunFolder(path) for path in paths if path.name[4:].isdecimal()}
