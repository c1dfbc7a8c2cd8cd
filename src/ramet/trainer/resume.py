"""Whether a run may use its folder, and which checkpoint or warm start it begins from."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.config.fields import Role
from ramet.config.load import flatten, load_config, settings_with
from ramet.config.presets import is_scheduled
from ramet.config.task import USERS_AGENT
from ramet.errors import UsageError
from ramet.runs.branch import FORKED
from ramet.runs.checkpoint import Checkpoints
from ramet.runs.folder import RunFolder, check_free, lock_folder, run_path, runs_of_study
from ramet.runs.grading import grades_otherwise
from ramet.runs.migrate import as_begun
from ramet.runs.position import Position
from ramet.runs.provenance import check_starting_model, find_differences
from ramet.trainer.validate import ResolvedConfig
from ramet.types import DEFAULT_FAMILY

log = logging.getLogger(__name__)


class OtherRunError(UsageError):
    """The folder holds a run that cannot be resumed as this one."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}".rstrip())
        self.cause = cause


class ResumeState:
    """A run's folder, and where in it the run begins. One that exists is locked at once."""

    def __init__(self, resolved: ResolvedConfig, locks: ExitStack, *, accept_changes: bool) -> None:
        config = resolved.config
        self.resolved = resolved
        self.folder = RunFolder(run_path(config, resolved.task_name))
        self.is_fork = FORKED in (self.folder.info() or {})
        """Whether it is a branch that has yet to take its own settings."""
        self.accept_changes = accept_changes or self.is_fork
        self.is_evaluated_anew = False
        """Whether a fork's evaluations could not be compared with those of its source."""
        self.checkpoints = Checkpoints(self.folder.checkpoints, config.checkpoint.keep)
        self.start: Position | None = None
        self.source_run: RunFolder | None = None
        """The run whose warm start this one takes over."""
        self.done = False
        """Whether the run is over: a callback has stopped it, or it has kept no checkpoint."""
        self._locks, self._is_new = locks, self.folder.info() is None
        if self._is_new:
            check_free(self.folder.path)
        else:
            locks.enter_context(lock_folder(self.folder.path))
            self._find_start()
        if self.start is None and not self.done:
            self.source_run = _find_source_run(resolved)

    def _find_start(self) -> None:
        resolved, info = self.resolved, self.folder.info() or {}
        self.start = self.checkpoints.newest()
        if self.start is not None:
            self._check_same_run(self.start, info)
            stays_stopped = "stopped_at" in info and not resolved.config.checkpoint.resume_stopped
            self.done = stays_stopped and is_finished(resolved, self.folder)
            if self.done:
                log.info(
                    f"A callback or rollout.token_budget ended this run at {self.start}. To go on, "
                    "change `steps`, or raise the budget with --accept-changes."
                )
        elif not resolved.config.checkpoint.keep and is_finished(resolved, self.folder):
            self.done = True
        elif self.folder.model.exists():
            changes = _changes(resolved, self.folder, info)
            differs = f" It differs from this one: {'; '.join(changes)}." if changes else ""
            raise OtherRunError(
                f"{self.folder.path} holds a finished run whose checkpoints are gone, so it cannot "
                f"be resumed.{differs}",
                "Choose a new folder with --out.",
            )
        else:
            log.info("%s has no checkpoint yet, so the run starts anew.", self.folder.path)

    def earlier_choices(self) -> dict[str, Any] | None:
        """What the settings came to when the checkpoint was computed.

        A new run has the CPU's precision of its source run or its study, since a timing chose that.
        """
        if self.start and (info := self.folder.info()):
            return dict(info["resolved"])
        for folder in [self.source_run] if self.source_run else runs_of_study(self.folder.path):
            resolved = (folder.info() or {}).get("resolved", {})
            if resolved.get("device") == "cpu" and folder.trained_config().precision == "auto":
                return {"device": "cpu", "precision": resolved["precision"]}
        return None

    def check_model(self, info: Mapping[str, Any]) -> None:
        """Compares with the checkpoint what is known only once the model is loaded."""
        if self.start is None or (stored := self.folder.info()) is None:
            return
        before, now = stored.get("fingerprints", {}), info["fingerprints"]
        changes = [
            f"{name} have changed" for name in now if before.get(name, now[name]) != now[name]
        ]
        for key, frame in info["resolved"].items():
            if key.endswith(".frame") and (earlier := stored["resolved"].get(key, frame)) != frame:
                changes.append(f"{key} was {earlier!r} and is now {frame!r}")
        self._refuse(changes)

    def _check_same_run(self, start: Position, info: Mapping[str, Any]) -> None:
        config, steps, folder = self.resolved.config, self.resolved.steps, self.folder
        if start.step > steps:
            raise OtherRunError(
                f"{folder.path} is at step {start.step}, past the {steps} that are asked for.",
                "Raise --steps, or choose a new folder with --out.",
            )
        warm_steps = folder.trained_config().warmstart.steps
        if not start.in_rl and start.number >= config.warmstart.steps != warm_steps:
            raise OtherRunError(
                f"{folder.path} is at {start}.",
                "Raise --warmstart.steps above that, or choose a new folder with --out.",
            )
        self._refuse(_changes(self.resolved, folder, info))
        if self.is_fork:
            self.is_evaluated_anew = _evaluates_otherwise(self.resolved, folder, info)
            if start.in_rl and start.step == steps:
                log.warning("The branch begins at its last step. To train, raise --steps.")
        if is_scheduled(config) and steps != info["resolved"]["steps"]:
            log.warning("The run has a new length, so its falling learning rate or k jumps.")

    def _refuse(self, changes: list[str]) -> None:
        if changes and not self.accept_changes:
            raise OtherRunError(
                f"{self.folder.path} holds a different run: {'; '.join(changes)}.",
                "Choose a new folder with --out, or add --accept-changes to resume from its "
                "checkpoint all the same. In Python, those are `out` and `accept_changes=True`.",
            )
        if changes and self.is_fork:
            log.info("In this branch, %s.", "; ".join(changes))
        elif changes:
            log.warning("Resuming although %s.", "; ".join(changes))

    def create_folder(self) -> None:
        if self._is_new:
            self._locks.enter_context(lock_folder(self.folder.path))
            check_free(self.folder.path)  # Another run may have come and gone while this loaded.


@contextmanager
def open_run(resolved: ResolvedConfig, *, accept_changes: bool) -> Iterator[ResumeState]:
    with ExitStack() as locks:
        yield ResumeState(resolved, locks, accept_changes=accept_changes)


def is_finished(resolved: ResolvedConfig, folder: RunFolder) -> bool:
    info = folder.info()
    if info is None or not info["finished"] or info["resolved"]["steps"] != resolved.steps:
        return False
    return not _changes(resolved, folder, info)


def _changes(resolved: ResolvedConfig, folder: RunFolder, info: Mapping[str, Any]) -> list[str]:
    config = as_begun(resolved.config, folder)
    changes = find_differences(folder.trained_config(), info["hashes"], config, resolved.hashes)
    return changes or _reward_changes(resolved, folder)


def _evaluates_otherwise(
    resolved: ResolvedConfig, folder: RunFolder, info: Mapping[str, Any]
) -> bool:
    old, new = warm_config(folder.trained_config()), warm_config(resolved.config)
    later = settings_with(Role.RL)
    hashes = {key: value for key, value in resolved.hashes.items() if key not in later}
    changes = find_differences(old, info["hashes"], new, hashes)
    return bool(changes or _reward_changes(resolved, folder))


def _reward_changes(resolved: ResolvedConfig, folder: RunFolder) -> list[str]:
    changes = []
    for name, problems in resolved.problems_by_task().items():
        task = resolved.mix[name]
        is_users = task.config.reward or not task.kinds[problems[0].kind].traits.built_in
        is_agents = task.config.agent_name() == USERS_AGENT  # It would have to play again.
        # The episodes' instances, which some rewards read, are gone.
        can_regrade = is_users and not (task.environments.is_read_by_rewards or is_agents)
        if can_regrade and grades_otherwise(folder, name, task.grader, problems):
            changes.append(
                f"the reward {f'of {name} ' if name else ''}now gives saved responses other "
                "scores, so something it reads has changed"
            )
    return changes


def warm_config(config: Config) -> Config:
    """The run of 0 steps that ends where this one's RL begins."""
    families = config.prompting.families
    if not config.eval.families:  # The warm start and its evaluation then read only the default.
        families = {name: line for name, line in families.items() if name == DEFAULT_FAMILY}
    read_early = {"prompting.families": families, "curriculum.category": config.curriculum.category}
    later = settings_with(Role.RL)
    values = {key: value for key, value in flatten(config.model_dump()).items() if key not in later}
    return load_config(None, values | read_early | {"steps": 0, "checkpoint.keep": 1})


def _find_source_run(resolved: ResolvedConfig) -> RunFolder | None:
    if not resolved.config.warmstart.reuse:
        return None
    folder = RunFolder(Path(resolved.config.warmstart.reuse))
    info = folder.info()
    newest = info and info["finished"] and Checkpoints(folder.checkpoints, 1).newest()
    if info is None or newest != Position(True, 0):
        raise UsageError(
            f"warmstart.reuse is {folder.path}, which is not a finished run of 0 steps with its "
            "checkpoint. Make one with these settings and --steps 0."
        )
    theirs = warm_config(folder.trained_config())
    ours = warm_config(as_begun(resolved.config, folder))
    if changes := find_differences(theirs, info["hashes"], ours, resolved.hashes):
        raise UsageError(
            f"{folder.path} has another warm start than this run would: {'; '.join(changes)}. "
            "Leave out warmstart.reuse."
        )
    check_starting_model(folder)
    return folder
