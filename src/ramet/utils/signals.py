"""Ctrl-C and SIGTERM end a run at once, unless its state is halfway from one step to the next."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


class Interrupts:
    """Turns Ctrl-C and SIGTERM into `Interrupted`, at a moment when the run can be saved."""

    def __init__(self) -> None:
        self.held = False
        """Whether the state is between two steps, and so cannot be saved."""
        self._waiting: int | None = None
        self._deferring = False

    @contextmanager
    def catching(self) -> Iterator["Interrupts"]:
        """Only the main thread can. In any other, signals stay the caller's business."""
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """For work that leaves the state whole, but that other processes take part in."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if not self.held:
            self.release()

    def hold(self) -> None:
        self.held = True

    def release(self) -> None:
        self.held = False
        if self._waiting is not None:
            raise Interrupted(self._waiting)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        """A second Ctrl-C does not wait. SIGTERM is often sent twice, so a second one does."""
        insists = self._waiting is not None and number == signal.SIGINT
        first, self._waiting = self._waiting is None, number
        if insists or (first and not (self.held or self._deferring)):
            raise Interrupted(number)
