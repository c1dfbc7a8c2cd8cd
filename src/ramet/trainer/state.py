"""What a run saves, and when it is safe to."""

import logging
import time
from dataclasses import dataclass

from ramet.errors import DivergedError, first_line
from ramet.learner.learner import Learner
from ramet.rollout.buffer import RolloutBuffer
from ramet.runs.checkpoint import Checkpoints
from ramet.runs.position import Position
from ramet.types import Metrics
from ramet.utils.signals import Interrupts

log = logging.getLogger(__name__)


@dataclass
class TrainerState:
    """The last point at which a run's state was whole, and so can be saved.

    That holds until a step first changes a weight. The buffer changes sooner, so it is copied.
    """

    learner: Learner
    buffer: RolloutBuffer
    checkpoints: Checkpoints
    saved: Position | None
    """The newest checkpoint, which at first is the one to resume from."""
    interrupts: Interrupts

    def __post_init__(self) -> None:
        self.position, self.saved_at = Position(False, 0), time.monotonic()
        self.row: Metrics | None = {}
        """The position's metrics so far, until they are in metrics.jsonl."""
        self.learner.runner.before_change = self.interrupts.hold

    def restore(self, *, is_fork: bool) -> bool:
        if self.saved is not None:
            stored = self.checkpoints.restore(self.saved, self.learner, is_fork=is_fork)
            self.buffer.load_state_dict(stored)
            self.learner.runner.load_state_dict(stored.get("passes", {}))
            self.position, self.row = self.saved, stored.get("metrics")
            self.checkpoints.prune(self.saved)
        self._buffer_state = self.buffer.state_dict()
        return self.saved is not None

    def reach(self, position: Position, row: Metrics | None) -> None:
        self.interrupts.hold()
        self.position, self.row, self._buffer_state = position, row, self.buffer.state_dict()
        self.interrupts.release()

    def save(self) -> None:
        self._write()
        self.interrupts.release()

    def save_on(self, error: BaseException) -> str:
        """Saves after whatever has stopped the run, if that is safe. Returns what became of it."""
        trained = self.position.number or "time/warmstart" in (self.row or {})
        sound = not (self.interrupts.held or isinstance(error, DivergedError))
        if trained and sound and self.position != self.saved:
            log.info("Saving the state after %s.", self.position)
            try:
                self._write()
            except Exception as failure:  # The first error is the one to report.
                log.warning("The state could not be saved (%s).", first_line(failure))
        if self.saved is None:
            return "There is no checkpoint yet, so the same command starts from the beginning."
        return f"The run is saved as it was after {self.saved}."

    def _write(self) -> None:
        self.interrupts.hold()
        runner = self.learner.runner.state_dict()
        stored = {**self._buffer_state, "metrics": self.row, "passes": runner}
        self.checkpoints.save(self.position, self.learner, stored)
        self.saved, self.saved_at = self.position, time.monotonic()
