"""The run folder, and the JSON Lines files in it. docs/run-folder.md gives the format."""

import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import from_json

from ramet.config import Config
from ramet.config.load import load_config, to_toml
from ramet.config.run import SCRATCH
from ramet.errors import UsageError
from ramet.metrics.rollouts import strip_prefix, with_means, without_evaluation
from ramet.rewards.records import PICTURES, picture_file, shown_pictures
from ramet.runs.atomic import append, recover, remove, write_atomic
from ramet.runs.migrate import as_begun, upgrade_info
from ramet.types import BASE, WARM, Group, Metrics, Stage

log = logging.getLogger(__name__)

FORMAT = 3
"""runs/migrate.py has all that the earlier ones need."""
_CORRECTNESS = re.compile(
    r"(.*/)?(pass(_low|_high|_gain)?@\d+|correct|greedy(_low|_high)?|(correct_clusters|solutions)@\d+)"
)
_ROLLOUTS = re.compile(r"(?:train|eval)-(0|[1-9]\d*)|base")
STUDY_MANIFEST = "study.json"


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "train.log"
        self.report = path / "report.html"
        self.model = path / "model"
        self.best = path / "best"
        self.checkpoints = path / "checkpoints"
        self.exports = path / "exports"
        """The checkpoints that serve as models. They outlive the pruning."""
        self.evaluation = path / "evaluation.json"
        self._config = path / "config.toml"
        self._info = path / "run.json"
        self._metrics = path / "metrics.jsonl"
        self._rollouts = path / "rollouts"

    def info(self) -> dict[str, Any] | None:
        """The contents of `run.json`, if the folder holds a run."""
        info = read_versioned(self._info, ("hashes", "resolved", "finished"))
        return info and upgrade_info(info)

    def grading_info(self) -> dict[str, Any]:
        """That of a run, or the like for a folder from `ramet eval --out`. It may be empty."""
        is_evaluation = self.evaluation.is_file()
        return (
            dict(json.loads(self.evaluation.read_bytes())) if is_evaluation else self.info() or {}
        )

    def config(self) -> Config:
        return as_begun(load_config(self._config), self)

    def trained_config(self) -> Config:
        """The settings that the checkpoints were made with, even if config.toml has been edited."""
        return as_begun(self.stored_config(), self)

    def stored_config(self) -> Config:
        """The same before any migration."""
        settings = (self.info() or {}).get("settings")
        return load_config(self._config) if settings is None else _parsed(json.dumps(settings))

    def has_begun(self) -> bool:
        """Whether it holds a run that would be resumed, and not started anew."""
        info = self.info()
        return info is not None and (info["finished"] or any(self.checkpoints.glob("[sw]*-*")))

    def write_info(self, info: Mapping[str, Any]) -> None:
        write_versioned(self._info, info)

    def write_config(self, config: Config) -> None:
        write_atomic(self._config, to_toml(config))

    def metrics(self) -> list[Metrics]:
        return read_lines(self._metrics)

    def append_metrics(self, metrics: Metrics) -> None:
        append(self._metrics, to_lines([metrics]))

    def rollouts(self, name: str, subset: str = "") -> list[dict[str, Any]]:
        return read_lines(self._rollouts / subset / f"{name}.jsonl")

    def rollouts_of_tasks(self, name: str) -> list[dict[str, Any]]:
        """An evaluation's responses, without eval.sets. A mix has a file for each task."""
        tasks = self.trained_config().tasks
        return [row for task in ("", *tasks) for row in self.rollouts(name, task)]

    def rollouts_by_temperature(self, name: str) -> dict[float, list[dict[str, Any]]]:
        """The same for greedy decoding, which is 0, and for each of eval.temperatures."""
        by_temperature: dict[float, list[dict[str, Any]]] = {}
        for task in ("", *self.trained_config().tasks):
            for path in sorted((self._rollouts / task).glob(f"temperature/[0-9]*/{name}.jsonl")):
                by_temperature.setdefault(float(path.parent.name), []).extend(read_lines(path))
        return by_temperature

    def stages(self) -> list[Stage]:
        """The first and last evaluations. They are read back, so a resumed run has them all."""
        rows = self.metrics()
        evaluated = [row for row in rows if strip_prefix("eval", row)]
        stages = [(BASE, strip_prefix("base", row), "base") for row in rows[:1]]
        for row in evaluated[:1] + evaluated[1:][-1:]:
            name = WARM if "time/warmstart" in row else BASE
            if step := row["step"]:
                name = f"step {step}" if "train/loss/sft" in row else f"RL step {step}"
            stages.append((name, strip_prefix("eval", row), f"eval-{step}"))
        return [
            Stage(name, scores, self.rollouts_of_tasks(file), self.rollouts_by_temperature(file))
            for name, scores, file in stages
            if scores
        ]

    def rollout_steps(self, kind: str) -> list[int]:
        """The steps that have a file of this kind, train or eval."""
        names = {path.stem.partition("-")[2] for path in self._rollouts.rglob(f"{kind}-*.jsonl")}
        return sorted(int(name) for name in names if name.isdecimal())

    def copy_start(self, other: "RunFolder") -> Metrics:
        """Copies the responses of a run of 0 steps, and returns its metrics."""
        for path in other._rollouts.rglob("*.jsonl"):
            copy = self._rollouts / path.relative_to(other._rollouts)
            write_atomic(copy, path.read_text(encoding="utf-8"))
        return {
            key: value for row in other.metrics() for key, value in row.items() if key != "step"
        }

    def copy_history(self, other: "RunFolder", step: int) -> None:
        """Copies another run's metrics and responses up to this step."""
        rows = [row for row in other.metrics() if row.get("step") in range(step + 1)]
        write_atomic(self._metrics, to_lines(rows))
        for path, number in other._rollout_files().items():
            if number <= step:
                copy = self._rollouts / path.relative_to(other._rollouts)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)

    def forget_evaluations(self) -> None:
        write_atomic(self._metrics, to_lines(map(without_evaluation, self.metrics())))
        for path in self._rollout_files():
            if not path.name.startswith("train-"):
                path.unlink()
        remove(self.best)

    def write_rollouts(
        self, name: str, rows: Iterable[Mapping[str, Any]], subset: str = ""
    ) -> None:
        write_atomic(self._rollouts / subset / f"{name}.jsonl", to_lines(rows))

    def write_pictures(self, groups: Iterable[Group]) -> None:
        """A small copy of each that their rollouts name."""
        shown = (p for g in groups for rollout in g.rollouts for p in shown_pictures(g, rollout))
        for picture in set(shown):
            if not (path := self.path / picture_file(picture)).exists():
                write_atomic(path, picture.thumbnail())

    def read_picture(self, name: str) -> bytes:
        """Nothing, if the folder lacks it."""
        path = self.path / name
        is_ours = re.fullmatch(rf"{PICTURES}/[0-9a-f]+\.webp", name) and not path.is_symlink()
        return path.read_bytes() if is_ours and path.is_file() else b""

    def retract_correctness(self, task: str, kept_sets: Collection[str]) -> None:
        """Takes back all that one task has called right or wrong, and every mean that holds it."""
        kept = tuple(
            f"{stage}/{name}/" for stage in ("base", "eval", "train") for name in kept_sets
        )
        rows = (
            {k: v for k, v in row.items() if k.startswith(kept) or not _CORRECTNESS.fullmatch(k)}
            for row in self.metrics()
        )
        write_atomic(self._metrics, to_lines(rows))
        for path in self._rollout_files():
            if path.relative_to(self._rollouts).parts[0] not in kept_sets:
                saved = (
                    row if task and row["task"] != task else row | {"correct": None}
                    for row in read_lines(path)
                )
                write_atomic(path, to_lines(saved))

    def rewind(self, step: int | None, task_weights: Metrics, *, complete: bool) -> list[Metrics]:
        """Forgets what came after `step`, or all for None. Returns the metrics that are left.

        If the step is not `complete`, its own line goes too, to be written again. A mix's means
        are taken with today's weights, or a change of those would look like a gain.
        """
        count = 0 if step is None else step + complete
        rows = {row["step"]: row for row in self.metrics() if row.get("step") in range(count)}
        for stage in ("base", "eval") if task_weights else ():
            rows = {number: with_means(row, task_weights, stage) for number, row in rows.items()}
        if len(rows) < count:
            log.warning("%s has lost %d of its steps.", self._metrics, count - len(rows))
        write_atomic(self._metrics, to_lines(rows.values()))
        for folder in (self.path, self._rollouts, *self._rollouts.rglob("*/")):
            recover(folder)
        for path, number in self._rollout_files().items():
            if step is None or number > step:
                path.unlink()
        if step is None:
            remove(self.best)
        return list(rows.values())

    def _rollout_files(self) -> dict[Path, int]:
        """With their steps. Any other name or folder in `rollouts/` is the user's."""
        config = self.config()
        subsets = ["", *config.tasks, *config.eval.sets]
        patterns = product(subsets, ("*.jsonl", "family/*/*.jsonl", "temperature/*/*.jsonl"))
        paths = [path for name, files in patterns for path in (self._rollouts / name).glob(files)]
        matches = {path: _ROLLOUTS.fullmatch(path.stem) for path in paths}
        return {path: int(match[1] or 0) for path, match in matches.items() if match}


@contextmanager
def lock_folder(path: Path, user: str = "run") -> Iterator[None]:
    """Makes the folder and keeps others out of it. A killed process leaves no lock."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise UsageError(
            f"Another {user} is using {path}. Wait for it, or choose a folder with --out."
        ) from None
    with lock:
        yield


def run_path(config: Config, task: str) -> Path:
    """`out`, or runs/TASK-MODEL-ALGORITHM-SEED with any prompt mode and curriculum before SEED."""
    if config.out != "auto":
        return Path(config.out).expanduser()
    choices = config.prompting.mode, config.curriculum.objective, config.curriculum.sampler
    variant = [name.rpartition(":")[2] for name in choices if name not in ("off", "")]
    model = Path(config.model).name.replace(SCRATCH, "scratch-")
    parts = [task.rpartition(":")[2], model, config.algorithm.name, *variant, str(config.seed)]
    return Path("runs", "-".join(parts))


@lru_cache(maxsize=256)
def _parsed(settings: str) -> Config:
    """A report and a study ask for each run's settings many times."""
    return load_config(json.loads(settings))


def check_free(path: Path) -> None:
    """Refuses a place that holds something already, or in which nothing can be written."""
    if os.path.lexists(path) and (not path.is_dir() or any(path.glob("[!.]*"))):
        raise UsageError(f"{path} already holds something else. Choose a new folder with --out.")
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(
            f"{path} cannot be made inside {nearest}. Choose another folder with --out."
        )


def open_run_folder(path: str | os.PathLike[str]) -> RunFolder:
    folder = RunFolder(Path(path).expanduser())
    if folder.info() is None:
        raise UsageError(f"{path} is not a run folder: it has no run.json. Give a run's --out.")
    return folder


def write_versioned(path: Path, values: Mapping[str, Any]) -> None:
    write_atomic(path, json.dumps({"format": FORMAT, **values}, indent=2) + "\n")


def read_versioned(path: Path, keys: Iterable[str]) -> dict[str, Any] | None:
    """A JSON file with a `format` and these keys, or None if there is no such file."""
    if not path.is_file():
        return None
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = stored["format"] > FORMAT
        if not is_newer and not stored.keys() >= {*keys}:
            raise KeyError
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is not ramet's. Choose another folder.") from None
    if is_newer:
        raise UsageError(f"{path} was written by a newer ramet. Upgrade ramet to open it.")
    return stored


def to_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    # ASCII, so that no reader takes a model's U+2028 for the end of a line.
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A line that a kill or a power cut has left unfinished is not a record."""
    rows, data = [], path.read_bytes() if path.exists() else b""
    for line in data.split(b"\n")[:-1]:
        try:
            rows.append(from_json(line, cache_strings="keys"))
        except ValueError:  # The faster parser refuses half of a surrogate pair.
            with suppress(ValueError):
                rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def runs_in_study(study: Path) -> list[RunFolder]:
    """All the runs and warm starts in a study's folder."""
    paths = [*study.glob("*/seed-*"), *study.glob("_warm/*/seed-*")]
    return [RunFolder(path) for path in sorted(paths)]


def runs_of_study(run: Path) -> list[RunFolder]:
    """All the runs and warm starts of the study that this run belongs to, if there is one."""
    for parent in run.absolute().parents[1:3]:
        if (parent / STUDY_MANIFEST).is_file():
            return runs_in_study(parent)
    return []
