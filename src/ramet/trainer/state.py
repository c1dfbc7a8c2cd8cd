"""What a run saves, and when it is safe to."""

import logging
import time
from typing import Any

from ramet.curriculum.problem_sampler import ProblemSampler
from ramet.errors import DivergedError, first_line
from ramet.learner.learner import Learner
from ramet.runs.checkpoint import Checkpoints, Position
from ramet.types import Metrics
from ramet.utils.signals import Interrupts

log = logging.getLogger(__name__)


class TrainerState:
    """The last point at which a run's state was whole, and so can be saved.

    That holds until a step first changes a weight. The sampler changes sooner, so it is copied.
    """

    def __init__(
        self,
        learner: Learner,
        sampler: ProblemSampler,
        checkpoints: Checkpoints,
        saved: Position | None,
        interrupts: Interrupts,
    ) -> None:
        """`saved` is the checkpoint to resume from."""
        self._learner, self.saved = learner, saved
        self.position, self.saved_at = Position(False, 0), time.monotonic()
        self.row: Metrics | None = {}
        """The position's metrics so far, until they are in metrics.jsonl."""
        self._sampler, self.checkpoints, self._interrupts = sampler, checkpoints, interrupts
        self._sampler_state: dict[str, Any] = {}
        learner.runner.before_change = interrupts.hold

    def restore(self) -> bool:
        if self.saved is not None:
            stored = self.checkpoints.restore(self.saved, self._learner)
            self._sampler.load_state_dict(stored["sampler"])
            self._learner.runner.load_state_dict(stored.get("passes", {}))
            self.position, self.row = self.saved, stored.get("metrics")
            self.checkpoints.prune(self.saved)
        self._sampler_state = self._sampler.state_dict()
        return self.saved is not None

    def reach(self, position: Position, row: Metrics | None) -> None:
        self._interrupts.hold()
        self.position, self.row, self._sampler_state = position, row, self._sampler.state_dict()
        self._interrupts.release()

    def save(self) -> None:
        self._write()
        self._interrupts.release()

    def save_on(self, error: BaseException) -> str:
        """Saves after whatever has stopped the run, if that is safe. Returns what became of it."""
        trained = self.position.number or "time/warmstart" in (self.row or {})
        sound = not (self._interrupts.held or isinstance(error, DivergedError))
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
        self._interrupts.hold()
        runner = self._learner.runner.state_dict()
        stored = {"sampler": self._sampler_state, "metrics": self.row, "passes": runner}
        self.checkpoints.save(self.position, self._learner, stored)
        self.saved, self.saved_at = self.position, time.monotonic()
