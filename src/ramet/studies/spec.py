"""A study's file, and the runs that it stands for."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import tomli_w

from ramet.config import Config
from ramet.config.load import (
    STUDIES,
    every_value,
    file_settings,
    flatten,
    load_config,
    read_toml,
    recipe_names,
    stored_values,
)
from ramet.errors import UsageError
from ramet.runs.scores import grading_keys, join_metric, split_metric
from ramet.studies.arms import build_arms
from ramet.studies.grid import read_grid
from ramet.studies.statistics import FEWEST_SEEDS, MOST_SEEDS
from ramet.trainer.resume import warm_config
from ramet.types import MAIN_SET

STUDY_KEYS = ("base", "seeds", "metric", "arms", "requires")
SWEEP_KEYS = ("ranked", "confirm", "stop_early")
SWEEP_SEEDS = [1, 2, 3]
METRIC = re.compile(
    r"eval/(?:[\w-]+/)?(?:(?:pass|max|(?:correct_)?clusters)@([1-9]\d*)|reward|greedy)"
)
"""The metrics that have a value for each problem. Its group is k."""


@dataclass(frozen=True, slots=True)
class Job:
    """One run of a study."""

    name: str
    config: Config
    settings: Path
    """Where its settings are written, for `ramet train`."""

    @property
    def arm(self) -> str:
        return Path(self.name).parent.name


@dataclass(frozen=True, slots=True)
class Sweep:
    """How a study that ranks its arms goes about it."""

    confirm: int = 0
    """On how many fresh seeds the two best arms are compared."""
    stop_early: bool = False


@dataclass(frozen=True, slots=True)
class Study:
    """Arms, each a run's settings, to be trained with the same seeds and compared."""

    arms: dict[str, Config]
    seeds: list[int]
    metric: str
    out: Path
    requires: dict[str, Config] = field(default_factory=dict)
    """Runs whose models the arms start from or learn from, by their recipe or file."""
    sweep: Sweep | None = None
    """Without one, each arm is compared with the first."""

    def caveats(self) -> list[str]:
        """A warning for each setting that differs among the arms and changes what is measured."""
        first, *others = (
            every_value(config) | {"eval.max_tokens": config.eval_sampling().max_tokens}
            for config in self.arms.values()
        )
        metrics = (join_metric(name, split_metric(self.metric)[1]) for name in self.judged_sets())
        keys = [key for metric in metrics for key in grading_keys(first, metric, "task.timeout")]
        keys += ["eval.temperature", "eval.top_p", "eval.max_tokens"]
        return [
            f"The arms are evaluated with different {key}, which alone can make a difference, so "
            "no verdict can be firm. Give them all the same."
            for key in dict.fromkeys(keys)
            if any(other.get(key) != first.get(key) for other in others)
        ]

    def judged_sets(self) -> list[str]:
        return judged_sets(self.metric, next(iter(self.arms.values())).tasks)

    def jobs(self) -> tuple[list[Job], list[Job]]:
        """The warm starts, each shared by all the arms that would compute the same, and the runs.

        The runs go seed by seed, so that a study which is stopped has whole pairs.
        """
        warm: dict[str, Job] = {}
        runs = []
        for seed, (arm, config) in product(self.seeds, self.arms.items()):
            name, seeded = f"{arm}/seed-{seed}", load_config(config, {"seed": seed})
            if config.warmstart.steps and not config.warmstart.reuse:
                start = warm_config(seeded)
                job = warm.setdefault(start.model_dump_json(), self._job(f"_warm/{name}", start))
                seeded = load_config(seeded, {"warmstart.reuse": job.config.out})
            runs.append(self._job(name, seeded))
        return list(warm.values()), runs

    def to_toml(self) -> str:
        arms = {arm: stored_values(config) for arm, config in self.arms.items()}
        for values in arms.values():
            del values["seed"], values["out"]
        sweep = {"ranked": True, **asdict(self.sweep)} if self.sweep else {}
        return tomli_w.dumps({"seeds": self.seeds, "metric": self.metric, **sweep, "arms": arms})

    def _job(self, name: str, config: Config) -> Job:
        settings = self.out / "_settings" / f"{name.replace('/', '.')}.toml"
        return Job(name, load_config(config, {"out": self.out / name}), settings)


def judged_sets(metric: str, tasks: Iterable[str]) -> list[str]:
    """The evaluation sets that a metric reads. In a mix, one that names no set is of each task."""
    subset, _ = split_metric(metric)
    return [subset] if subset else [*tasks] or [MAIN_SET]


def is_rate(metric: str) -> bool:
    """Whether it is a share of the problems, from 0 to 1."""
    return split_metric(metric)[1].startswith(("pass@", "greedy"))


def read_study(
    source: str,
    flags: Mapping[str, Any],
    seeds: Any = None,
    metric: Any = None,
    grid: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Any] | None = None,
) -> Study:
    """An arm is the `base`, then the file's settings, its own, and the flags with the grid's.

    `grid` and `sweep`, which has any of SWEEP_KEYS, are from the command line. With a grid,
    `source` can also be the settings of a run.
    """
    is_run = bool(grid) and _is_run(source)
    values, folder = ({}, None) if is_run else read_toml(source, STUDIES)
    base, file_seeds, file_metric, arms, requires = (values.pop(key, None) for key in STUDY_KEYS)
    axes = read_grid(values.pop("grid", {}), folder) | read_grid(grid or {}, None)
    sweep = {key: values.pop(key) for key in SWEEP_KEYS if key in values} | dict(sweep or {})
    flags = flatten(flags)
    shared = file_settings(values, folder, source)
    out = shared.pop("out", "auto")
    if out == "auto" or grid:  # The file's own folder is for what the file describes.
        out = Path("runs", Path(source).stem + ("-sweep" if grid else ""))
    if (named_out := flags.pop("out", "auto")) != "auto":
        out = named_out
    if not isinstance(base, str | None):
        raise UsageError(f"base is {base!r}. Name a recipe or a TOML file.")
    if "seed" in flags or "seed" in shared:
        raise UsageError("A study has no seed of its own. List them as seeds, or --seeds 1,2,3.")
    start = source if is_run else load_config(load_config(base and _beside(base, folder)), shared)
    configs = build_arms({} if arms is None else arms, axes, start, flags, folder)
    if len(configs) < 2:
        raise UsageError(
            f"{source} needs two arms or more, each a table [arms.NAME] of settings, or a grid "
            "such as --grid optim.lr=1e-6,3e-6."
        )
    if seeds is None:
        seeds = SWEEP_SEEDS if axes and file_seeds is None else file_seeds
    return Study(
        configs,
        _seeds(seeds),
        _metric(metric or file_metric or "auto", configs),
        Path(str(out)).expanduser(),
        _requirements(requires or [], folder),
        _sweep(sweep, len(seeds), has_grid=bool(axes)),
    )


def _is_run(source: str) -> bool:
    """Whether it is a recipe or a file for `ramet train`."""
    if source in recipe_names(STUDIES):
        return False
    return not read_toml(source)[0].keys() & {*STUDY_KEYS, *SWEEP_KEYS, "grid"}


def _beside(name: str, folder: Path | None) -> str:
    """A recipe's name, or a file's path from the folder of the study's file."""
    return str(folder / name) if folder is not None and (folder / name).is_file() else name


def _requirements(names: Any, folder: Path | None) -> dict[str, Config]:
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"requires is {names!r}. List recipes or TOML files.")
    configs = {path: load_config(path) for path in (_beside(name, folder) for name in names)}
    for name, config in configs.items():
        if config.out == "auto":
            raise UsageError(
                f"The study requires {name}, which must say where it goes. Set its out."
            )
    return configs


def _seeds(seeds: Any) -> list[int]:
    if seeds is None:
        raise UsageError("The study has no seeds. Put seeds = [1, 2, 3] first in its file.")
    whole = isinstance(seeds, list) and all(type(seed) is int and seed >= 0 for seed in seeds)
    if not whole or not seeds or len(set(seeds)) < len(seeds):
        raise UsageError(f"seeds is {seeds!r}. List different whole numbers: seeds = [1, 2, 3].")
    return list(seeds)


def _sweep(values: Mapping[str, Any], num_seeds: int, *, has_grid: bool) -> Sweep | None:
    confirm, stop_early = values.get("confirm", 0), values.get("stop_early", False)
    if type(confirm) is not int or confirm == 1 or not 0 <= confirm <= MOST_SEEDS:
        raise UsageError(
            f"confirm is {confirm!r}. Give the number of fresh seeds, from 2 to {MOST_SEEDS:,}. "
            f"A firm verdict takes {FEWEST_SEEDS} or more."
        )
    for key in ("ranked", "stop_early"):
        if not isinstance(values.get(key, False), bool):
            raise UsageError(f"{key} is {values[key]!r}. Set it to true or false.")
    if not values.get("ranked", has_grid):
        if confirm or stop_early:
            raise UsageError(
                "Only a sweep confirms its best arm or stops others early. Give the study a grid, "
                "or put ranked = true first in its file."
            )
        return None
    if stop_early and num_seeds < 2:
        raise UsageError(
            "Stopping early saves a hopeless arm's later seeds, and this sweep has only one. "
            "Give it more, as in --seeds 1,2,3."
        )
    return Sweep(confirm, stop_early)


def _metric(metric: Any, arms: Mapping[str, Config]) -> str:
    name = "eval/reward" if metric == "auto" else f"eval/{str(metric).removeprefix('eval/')}"
    if not (match := METRIC.fullmatch(name)):
        raise UsageError(
            f"metric is {metric!r}. A study compares eval/pass@K, max@K, clusters@K, "
            "correct_clusters@K, greedy or reward. Name a set or a task as eval/NAME/pass@K."
        )
    for arm, config in arms.items():
        if not config.eval.every or int(match[1] or 1) > config.eval.samples:
            raise UsageError(f"Arm {arm} does not measure {name}. See eval.every and eval.samples.")
        if name.endswith("/greedy") and not config.eval.greedy:
            raise UsageError(f"Arm {arm} does not measure {name}. Set eval.greedy = true.")
    return "auto" if metric == "auto" else name
