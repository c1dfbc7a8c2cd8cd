"""`ramet sample`: a model's responses to every row of a data set, and each row's pass rate."""

import logging
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.config.load import flatten, general_key, load_config, recipe_names
from ramet.data.keys import History
from ramet.data.splits import Datasets
from ramet.data.whole import WholeData
from ramet.data.writers import SUFFIXES, check_storable
from ramet.deploy.as_model import with_model_folders
from ramet.deploy.retarget import check_chosen, settings_of_run
from ramet.deploy.sample_filter import SampleFilter, held_out_ids
from ramet.deploy.sample_output import SampleOutput
from ramet.errors import UsageError, naming_task
from ramet.launch.allocator import GivingMemoryBack
from ramet.metrics.console import Display, quietly
from ramet.rollout.mix import open_mix
from ramet.runs.folder import RunFolder
from ramet.runs.lineage import run_history, run_of
from ramet.runs.policies import SavedPolicy, run_at
from ramet.runs.sample_store import SampleStore, check_output
from ramet.trainer.objects import as_overrides, using_objects
from ramet.trainer.validate import (
    ResolvedConfig,
    check_requirements,
    prepare_grading,
    with_absolute_paths,
    without_long_prompts,
)
from ramet.types import GroupRequest, Stream
from ramet.utils.signals import Interrupts

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]
INPUT = "input"
"""What messages call the problems that are sampled."""
MISTAKEN_SETTINGS = {
    **{f"rollout.{key}": f"Set eval.{key}." for key in ("samples", "temperature", "top_p")},
    **dict.fromkeys(
        ("rollout.top_k", "rollout.min_p", "eval.temperatures", "eval.families"), "Leave it out."
    ),
    **dict.fromkeys(
        ("task.train", "task.eval", "task.limit", "eval.problems", "eval.sets", "eval.responses"),
        "Every row of the file that you give is sampled.",
    ),
}
"""Those that look as if they would change what is sampled, each with its fix."""


def sample(
    source: Config | Mapping[str, Any] | Location,
    data: Any,
    out: Location,
    *,
    pass_rate: tuple[float, float] | None = None,
    correct_only: bool = False,
    keep_held_out: bool = False,
    overrides: Mapping[str, Any] | None = None,
    step: int | None = None,
    best: bool = False,
    only: str = "",
    **objects: Any,
) -> Path:
    """Writes each row of a data set with a model's `responses`, their `rewards` and a `pass_rate`.

    It samples and grades as an evaluation does. The same call resumes after an interruption, and a
    call that differs only in its filter does not generate again.

    Args:
        source: A run's folder or one of its checkpoints, a model's name or folder, or settings.
        data: A file, a folder or a Hub name, or a `datasets.Dataset`, DataFrame or list of dicts.
        out: A new `.jsonl` or `.parquet` file, which is returned.
        pass_rate: Keep only the rows whose pass rate is from the first value to the second.
        correct_only: Keep only the responses that are correct and whole, and the rows with one.
        keep_held_out: Let those two filters keep rows that the run holds out for evaluation.
        overrides: Settings that replace the source's, by nested or dotted keys.
        step: The run's checkpoint. By default it is the final model, or the newest checkpoint.
        best: Sample from the policy that `checkpoint.best` kept.
        only: The name of the task of a mix that the rows are for.
        objects: The rewards, task, environment, model and other objects that `train` takes.

    Examples:
        >>> ramet.sample("runs/mine", "a.csv", "b.jsonl", pass_rate=(0.1, 0.9))  # doctest: +SKIP
    """
    choice, path = SampleFilter(pass_rate, correct_only, keep_held_out), Path(out).expanduser()
    if path.suffix not in SUFFIXES:
        raise UsageError(f"The name of the output, {path}, should end in {' or '.join(SUFFIXES)}.")
    check_output(path)
    changes = flatten(overrides or {}) | as_overrides(objects)
    for key in changes:
        if fix := MISTAKEN_SETTINGS.get(general_key(key)):
            raise UsageError(f"{key} has no effect on ramet sample. {fix}")
    with Display().showing() as display, Interrupts().catching():
        settings, saved = _settings(source, changes, step, best=best)
        source_run = None if isinstance(source, Config | Mapping) else run_at(source)
        with using_objects(settings, changes | {"task.eval": data}) as config, GivingMemoryBack():
            check_chosen(config, only, changes)
            if config.tasks and not only:
                raise UsageError(
                    f"Say which task these rows are for, with --task: {', '.join(config.tasks)}."
                )
            located = with_absolute_paths(with_model_folders(config))
            _sample(located, only, source_run, saved, choice, path, display)
    return path


def _settings(
    source: Config | Mapping[str, Any] | Location,
    overrides: Mapping[str, Any],
    step: int | None,
    *,
    best: bool,
) -> tuple[Config | Mapping[str, Any], SavedPolicy | None]:
    """The settings that `overrides` apply to, and the policy if the source is a run."""
    wants_policy = best or step is not None
    if isinstance(source, Config | Mapping):
        if wants_policy:
            raise UsageError("A step and the best policy are a run's. Give its folder.")
        return source, None
    if wants_policy or run_at(source):
        return settings_of_run(source, overrides, step, best=best)
    if Path(source).suffix == ".toml" or (source in recipe_names() and not os.path.exists(source)):
        texts = {key: value for key, value in overrides.items() if isinstance(value, str)}
        return load_config(source, texts), None
    return {"model": source}, None


def _sample(
    config: Config,
    task: str,
    source_run: RunFolder | None,
    saved: SavedPolicy | None,
    choice: SampleFilter,
    out: Path,
    display: Display,
) -> None:
    """`source_run` has given the settings. Unless `saved` is its policy, the model is another's."""
    tables, location = config.task_configs(), config.task.eval
    config = _with_one_task(config, task)
    run = saved.run if saved else run_of(config.model)
    check_requirements(config, training=False)
    with open_mix(config, run.path if run else None) as mix:
        with naming_task(task):
            data = WholeData.load(location, mix[task].kinds, task, tables, out)
        check_storable(out, (row for _, row in data.rows()))
        datasets = Datasets([], {INPUT: data.problems}, {}, {INPUT: 0})
        resolved = ResolvedConfig(config, mix, datasets, History(), ())
        log.info(f"The {len(data.problems)} problems are graded by {resolved.graders[INPUT]}.")
        prepare_grading(resolved, run, training=False)
        if choice.flag and not data.problems[0].graded:
            raise UsageError(f"{choice.flag} needs a grader. Give --task.name or --task.reward.")
        mix[task].referee.needed_by = choice.flag
        if config.rollout.max_prompt_tokens:
            data.problems = without_long_prompts(resolved).data.sets[INPUT]
        runs = {folder.path: folder for folder in (source_run, run) if folder}
        held_out = held_out_ids(data.problems, map(run_history, runs.values()))
        _warn_of_held_out(len(held_out), choice)

        # Only now is torch imported, so that a mistake in the settings or the data costs a second.
        from ramet.deploy.sample_generation import generate_missing
        from ramet.deploy.sample_identity import describe_sampling
        from ramet.launch.local import ModelSetup

        requests = [GroupRequest(p, Stream.EVAL, i, index=i) for i, p in enumerate(data.problems)]
        sampling, checkpoint = config.eval_sampling(), saved.weights if saved else None
        tokens = len(requests) * sampling.samples * sampling.max_tokens
        set_up = partial(
            ModelSetup, config, mix, tokens=tokens, training=False, asked=data.problems
        )
        setup, referee = set_up(), mix[task].referee
        setup.check_lengths(data.problems, sampling.max_tokens, "eval.max_tokens")
        description = describe_sampling(config, checkpoint, data, setup)
        with SampleStore(out, description).opened(len(requests)) as store:
            if store:
                log.info(f"{store.folder} has the responses to {len(store)} of them already.")
            if len(store) < len(requests):
                with quietly():  # A resume has the precision that was chosen at first.
                    setup = set_up(store.earlier_choices()) if store else setup
                generate_missing(setup, checkpoint, requests, referee, store, display)
            SampleOutput(data, requests, store, referee, choice, held_out).write(out)


def _with_one_task(config: Config, task: str) -> Config:
    """The code of a mix's other tasks is then neither loaded nor needed."""
    tasks = {task: config.tasks[task]} if task else {}
    evaluation = config.eval.model_copy(update={"sets": {}})
    return config.model_copy(update={"tasks": tasks, "eval": evaluation})


def _warn_of_held_out(count: int, choice: SampleFilter) -> None:
    if not count:
        return
    held = f"The run holds out {count} of these problems for evaluation"
    if choice.flag and not choice.keep_held_out:
        log.warning(f"{held}, so they are left out. --keep-held-out keeps them.")
    else:
        log.warning(f"{held}. A model that is trained on them cannot be evaluated on them.")
