"""How far a run is, and the checkpoints' folders that are named for that."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ramet.runs.atomic import CHECKSUMS, STATE
from ramet.runs.folder import RunFolder


@dataclass(frozen=True, slots=True, order=True)
class Position:
    """How far a run is: so many updates into its warm start, or so many steps into RL."""

    in_rl: bool
    number: int

    @property
    def step(self) -> int:
        return self.number if self.in_rl else 0

    @property
    def name(self) -> str:
        return f"{'step' if self.in_rl else 'warm'}-{self.number}"

    @classmethod
    def from_name(cls, name: str) -> "Position | None":
        match = re.fullmatch(r"(warm|step)-(0|[1-9]\d*)", name)
        return cls(match[1] == "step", int(match[2])) if match else None

    def __str__(self) -> str:
        return f"step {self.number}" if self.in_rl else f"update {self.number} of the warm start"


def split_checkpoint_path(path: str | os.PathLike[str]) -> tuple[RunFolder, Position] | None:
    """The run and the position in RUN/checkpoints/step-N. Neither need exist."""
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    run, position = RunFolder(folder.parent.parent), Position.from_name(folder.name)
    return (run, position) if position and folder.parent == run.checkpoints else None


def saved_positions(checkpoints: Path) -> list[Position]:
    """From the oldest. A folder with neither of these files holds only the user's own."""
    files = (file for name in (STATE, CHECKSUMS) for file in checkpoints.glob(f"*/{name}"))
    return sorted(filter(None, {Position.from_name(file.parent.name) for file in files}))
