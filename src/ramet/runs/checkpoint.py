"""Checkpoints: tensors as safetensors by parameter name, the rest as JSON. Nothing is pickled."""

import json
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from ramet.errors import UsageError, first_line, suggestion
from ramet.metrics.health import reward_after
from ramet.metrics.rollouts import with_means
from ramet.runs.atomic import (
    CHECKSUMS,
    STATE,
    checksum,
    checksums,
    recover,
    remove,
    replace_folder,
)
from ramet.runs.folder import RunFolder
from ramet.runs.position import Position, saved_positions
from ramet.types import Metrics

log = logging.getLogger(__name__)

if TYPE_CHECKING:  # Which steps are saved is asked before torch is imported.
    from ramet.learner.learner import Learner


class Checkpoints:
    """A run's `checkpoints/`: it saves, verifies, restores and prunes them."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder
        self._keep = keep

    def newest(self) -> Position | None:
        """The newest checkpoint that is intact. None if there is none at all."""
        recover(self._folder)
        faults = []
        for position in reversed(saved_positions(self._folder)):
            if fault := _damage(self._folder / position.name):
                faults.append(f"The checkpoint {self._folder / position.name} is damaged: {fault}.")
                continue
            for fault in faults:
                log.warning("%s Going back to that of %s.", fault, position)
            return position
        if faults:
            raise UsageError(
                f"{' '.join(faults)} There is no older one. Restore it from a copy, or start again "
                "in a new folder with --out."
            )
        return None

    def find(self, step: int | Position | None) -> tuple[Position, Path]:
        """A step's checkpoint, or the newest. It changes nothing, so the run may be going on."""
        position = Position(True, step) if isinstance(step, int) else step
        wanted = [at for at in saved_positions(self._folder) if position in (None, at)]
        if not wanted:
            which = "" if position is None else f" of {position}"
            raise UsageError(f"{self._folder.parent} has no checkpoint{which}. {self.listing()}")
        path = self._folder / wanted[-1].name
        if fault := _damage(path):
            raise UsageError(f"The checkpoint {path} is damaged: {fault}. Choose another --step.")
        return wanted[-1], path

    def listing(self) -> str:
        saved = saved_positions(self._folder)
        return f"It has: {', '.join(map(str, saved))}." if saved else "It has none."

    def save(self, position: Position, learner: "Learner", state: dict[str, Any]) -> None:
        with replace_folder(self._folder / position.name) as path:
            learner.save(path)
            text = json.dumps({"step": position.step, **state})
            (path / STATE).write_text(text, encoding="utf-8")
            (path / CHECKSUMS).write_text(json.dumps(checksums(path)), encoding="utf-8")
        self.prune(position)

    def restore(
        self, position: Position, learner: "Learner", *, is_fork: bool = False
    ) -> dict[str, Any]:
        """Loads the tensors into the learner, and returns the rest.

        A branch may need a part that its source had not, such as the reference of a KL penalty.
        """
        from ramet.models.device import is_out_of_memory

        path = self._folder / position.name
        saved = {entry.stem for entry in path.iterdir()}
        missing = [name for name in learner.state_dict() if name not in saved]
        if missing and not is_fork:
            raise UsageError(
                f"The checkpoint {path} has no {missing[0]}, which these settings need. Go on from "
                "it in a new folder, with --branch and --out."
            )
        if missing:
            log.info("New in this branch, and so begun at %s: %s.", position, ", ".join(missing))
        try:
            learner.restore(path, missing)
            state: dict[str, Any] = json.loads((path / STATE).read_text(encoding="utf-8"))
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            if is_out_of_memory(error):
                raise
            raise UsageError(
                f"The checkpoint {path} is damaged or is another model's ({first_line(error)}). "
                "Remove it to resume from the one before, or choose a new folder with --out."
            ) from error
        return state

    def prune(self, newest: Position, *, spare_best: bool = True) -> None:
        """Keeps the last few up to `newest`, and the best in case of a fall. Later are damaged."""
        saved = saved_positions(self._folder)
        kept = [position for position in saved if position <= newest][-max(self._keep, 1) :]
        best = self.best(newest.step)[1] if spare_best else None
        for position in set(saved) - {*kept, best}:
            remove(self._folder / position.name)

    def best(self, step: int) -> tuple[float, Position | None]:
        """The highest training reward of a saved policy up to this step, and whose it is."""
        history = RunFolder(self._folder.parent).metrics()
        history = [row for row in history if row.get("step") in range(step + 1)]
        positions = [saved for saved in saved_positions(self._folder) if saved.in_rl and self._keep]
        scores = [(reward_after(history, saved.step), saved) for saved in positions]
        return max((score for score in scores if score[0] > -math.inf), default=(-math.inf, None))

    def clear(self) -> None:
        for position in saved_positions(self._folder):
            remove(self._folder / position.name)
        with suppress(OSError):  # It holds something of the user's, or is a link.
            self._folder.rmdir()


def _damage(path: Path) -> str | None:
    """What is wrong with a checkpoint's files, if anything."""
    try:
        if not (path / CHECKSUMS).exists():  # As after a change by hand: loading is then the test.
            json.loads((path / STATE).read_bytes())
            return None
        listed = json.loads((path / CHECKSUMS).read_bytes())
        wrong = [name for name, wanted in listed.items() if checksum(path / name) != wanted]
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, AttributeError):
        return "its JSON cannot be read"
    except OSError as error:  # The fault may pass, so nothing is given up for it.
        raise UsageError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    return f"{wrong[0]} is not as it was written" if wrong else None


class BestModel:
    """A run's `best/`. The score to beat is kept in it, so no resume can forget a peak."""

    def __init__(
        self, folder: Path, metric: str, export: Callable[[Path], None], weights: Metrics
    ) -> None:
        """`weights` are those of a mix's tasks, which a resume may have changed."""
        self._weights = weights
        self._folder = folder
        self._export = export
        self._metric = metric.removeprefix("eval/")
        self._key = f"eval/{self._metric}"

    def check(self, evaluation: Metrics) -> None:
        if self._metric not in evaluation:
            listed = ", ".join(name for name in evaluation if "category/" not in name)
            raise UsageError(
                f"checkpoint.best_by is {self._metric!r}, which evaluation does not measure."
                f"{suggestion(self._metric, evaluation)} It measures: {listed}."
            )

    def consider(self, step: int, selection: Metrics, rest: Metrics) -> None:
        """It is chosen on half of the problems, and scored on the rest. A tie keeps the first."""
        score = selection.get(self._metric)
        if score is None or score <= self._score_to_beat():
            return
        with replace_folder(self._folder) as partial:
            self._export(partial)
            record = {"step": step, "metric": self._key, "value": score, "scores": rest}
            record |= {"selection": selection} if self._weights else {}
            (partial / "best.json").write_text(json.dumps(record) + "\n", encoding="utf-8")
        log.info("%s now holds step %d, with %s %.3f.", self._folder, step, self._metric, score)

    def _score_to_beat(self) -> float:
        try:
            record = json.loads((self._folder / "best.json").read_bytes())
            if self._weights:
                return with_means(record["selection"], self._weights)[self._metric]
            return float(record["value"]) if record["metric"] == self._key else -math.inf
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return -math.inf
