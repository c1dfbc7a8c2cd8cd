"""Checkpoints: tensors as safetensors by parameter name, the rest as JSON. Nothing is pickled."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ramet.errors import UsageError, first_line

if TYPE_CHECKING:  # Which steps are saved is asked before torch is imported.
    from ramet.learner.learner import Learner


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `path` only once it is complete."""
    partial = path.with_name(f".partial-{path.name.split('-')[0]}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    _remove(path)
    partial.rename(path)


def _remove(path: Path) -> None:
    """Renames first, so that a kill cannot leave half a folder under its real name."""
    discarded = path.with_name(".discarded")
    shutil.rmtree(discarded, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(discarded))


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder
        self._keep = keep

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(match[1]) for match in names if match)

    def save(self, step: int, learner: "Learner", state: dict[str, Any]) -> None:
        from safetensors.torch import save_file

        with replacing(self._path(step)) as path:
            for name, tensors in learner.state_dict().items():
                save_file(
                    {k: t.contiguous() for k, t in tensors.items()}, path / f"{name}.safetensors"
                )
            (path / "state.json").write_text(json.dumps({"step": step, **state}), encoding="utf-8")
        for old in self.steps()[: -self._keep]:
            _remove(self._path(old))

    def restore(self, step: int, learner: "Learner") -> dict[str, Any]:
        """Loads the tensors into the learner, and returns the rest."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        path = self._path(step)
        for name in learner.state_dict().keys() - {"model", "optimizer"}:
            if not (path / f"{name}.safetensors").exists():
                raise UsageError(
                    f"The checkpoint {path} has no {name}, which these settings need. Start a new "
                    "run with --out, and if you like from this one's model, with --model."
                )
        try:
            parts = {name: load_file(path / f"{name}.safetensors") for name in learner.state_dict()}
            learner.load_state_dict(parts)
            state: dict[str, Any] = json.loads((path / "state.json").read_text(encoding="utf-8"))
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            raise UsageError(
                f"The checkpoint {path} is damaged or is another model's ({first_line(error)}). "
                "Remove it to resume from the one before, or choose a new folder with --out."
            ) from error
        return state

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"
