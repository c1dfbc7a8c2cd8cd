"""Whether a run may use its folder, and where in it the run goes on from."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ramet.errors import UsageError
from ramet.learner.checkpoint import Checkpoints, Position
from ramet.report.folder import RunFolder, check_free, default_path, locked
from ramet.report.provenance import differences
from ramet.report.study import runs_of_study
from ramet.runtime.donor import checked_donor
from ramet.runtime.plan import Plan

log = logging.getLogger(__name__)

BEFORE_THEY_WERE_SETTINGS = {"rollout.compile": False, "rollout.reuse_gb": 0}
"""What holds for a stored run whose run.json lacks these."""


class OtherRunError(UsageError):
    """The folder holds a run that cannot go on as this one."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}".rstrip())
        self.cause = cause


class Claim:
    """A folder that holds a run is locked at once. A new one is not made until `occupy`."""

    def __init__(self, plan: Plan, locks: ExitStack, *, accept_changes: bool) -> None:
        config = plan.config
        auto = default_path(config, plan.data.train[0].task)
        self.folder = RunFolder(auto if config.out == "auto" else Path(config.out).expanduser())
        self.checkpoints = Checkpoints(self.folder.checkpoints, config.checkpoint.keep)
        self.start: Position | None = None
        self.donor: RunFolder | None = None
        """The run whose warm start this one takes over."""
        self.done = False
        """Whether the run has finished, and has removed its checkpoints as it was asked to."""
        self._locks, self._is_new = locks, self.folder.info() is None
        if self._is_new:
            check_free(self.folder.path)
        else:
            locks.enter_context(locked(self.folder.path))
            self._find_start(plan, accept_changes=accept_changes)
        if self.start is None and not self.done:
            self.donor = checked_donor(plan)

    def _find_start(self, plan: Plan, *, accept_changes: bool) -> None:
        self.start = self.checkpoints.newest()
        if self.start is not None:
            _check_same_run(plan, self.folder, self.start, accept_changes=accept_changes)
        elif not plan.config.checkpoint.keep and is_finished(plan, self.folder):
            self.done = True
        elif self.folder.model.exists():
            raise OtherRunError(
                f"{self.folder.path} holds a finished run whose checkpoints are gone, so it cannot "
                "be resumed.",
                "Choose a new folder with --out.",
            )
        else:
            log.info("%s has no checkpoint yet, so the run starts anew.", self.folder.path)

    def earlier(self) -> dict[str, Any] | None:
        """What the settings came to when the checkpoint was computed.

        A new run has the CPU's precision of its donor or its study, since a timing chose that.
        """
        if self.start and (info := self.folder.info()):
            return {**BEFORE_THEY_WERE_SETTINGS, **info["resolved"]}
        for folder in [self.donor] if self.donor else runs_of_study(self.folder.path):
            info = folder.info()
            if info and info["resolved"]["device"] == "cpu" and folder.config().precision == "auto":
                return {"device": "cpu", "precision": info["resolved"]["precision"]}
        return None

    def occupy(self) -> None:
        if self._is_new:
            self._locks.enter_context(locked(self.folder.path))
            check_free(self.folder.path)  # Another run may have come and gone while this loaded.


@contextmanager
def claimed(plan: Plan, *, accept_changes: bool) -> Iterator[Claim]:
    with ExitStack() as locks:
        yield Claim(plan, locks, accept_changes=accept_changes)


def is_finished(plan: Plan, folder: RunFolder) -> bool:
    info = folder.info()
    if info is None or not info["finished"] or info["resolved"]["steps"] != plan.steps:
        return False
    return not differences(folder.config(), info["hashes"], plan.config, plan.hashes)


def _check_same_run(
    plan: Plan, folder: RunFolder, start: Position, *, accept_changes: bool
) -> None:
    config = plan.config
    info: dict[str, Any] = folder.info() or {}
    if start.step > plan.steps:
        raise OtherRunError(
            f"{folder.path} is at step {start.step}, past the {plan.steps} that are asked for.",
            "Raise --steps, or choose a new folder with --out.",
        )
    if (
        not start.in_rl
        and start.number >= config.warmstart.steps != folder.config().warmstart.steps
    ):
        raise OtherRunError(
            f"{folder.path} is at {start}.",
            "Raise --warmstart.steps above that, or choose a new folder with --out.",
        )
    if changes := "; ".join(differences(folder.config(), info["hashes"], config, plan.hashes)):
        if not accept_changes:
            raise OtherRunError(
                f"{folder.path} holds a different run: {changes}.",
                "Choose a new folder with --out, or add --accept-changes to go on from its "
                "checkpoint all the same.",
            )
        log.warning("Resuming although %s.", changes)
    if config.optim.schedule != "constant" and plan.steps != info["resolved"]["steps"]:
        log.warning("The run has a new length, so its falling learning rate jumps to match.")
