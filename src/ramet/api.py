"""`train`, `evaluate`, `export` and `load_run`, which the command line calls too."""

import json
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ramet.check.findings import Findings
from ramet.check.golds import check_golds
from ramet.config import Config
from ramet.config.load import flatten, load_config, recipe_names
from ramet.deploy.as_model import with_model_folders
from ramet.deploy.retarget import check_chosen, settings_of_run
from ramet.errors import UsageError
from ramet.evaluation.saved import evaluate_saved
from ramet.launch.allocator import GivingMemoryBack
from ramet.launch.process import torchrun_env
from ramet.metrics.callbacks import Callback, check_callback
from ramet.metrics.console import Display, duration
from ramet.metrics.rollouts import add_prefix
from ramet.metrics.sharpening import paired_changes
from ramet.report.result import Result, read_result
from ramet.runs.atomic import write_atomic
from ramet.runs.branch import find_branch
from ramet.runs.folder import RunFolder, check_free, open_run_folder
from ramet.runs.policies import SavedPolicy, open_policy
from ramet.runs.provenance import check_starting_model, code_hashes
from ramet.trainer.correctness import GRADING_CODE
from ramet.trainer.objects import SETTINGS, as_overrides, using_objects
from ramet.trainer.resume import ResumeState, open_run
from ramet.trainer.validate import resolve_config, with_absolute_paths
from ramet.types import BASE, Stage
from ramet.utils.signals import Interrupts

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]


def train(
    config: Config | Mapping[str, Any] | Location,
    *,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    reward_funcs: Any = None,
    task: Any = None,
    tasks: Mapping[str, Mapping[str, Any]] | None = None,
    environment: Any = None,
    agent: Any = None,
    tools: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    sampler: Any = None,
    advantage: Any = None,
    loss: Any = None,
    callbacks: Sequence[Callback] = (),
    accept_changes: bool = False,
    branch: Location | None = None,
) -> Result:
    """Trains a model, or resumes the run that is in the folder `out`.

    Each object that is given replaces the setting that would name its file. Ctrl-C, SIGTERM and a
    notebook's interrupt save the run, and then raise KeyboardInterrupt.

    Args:
        config: A `Config`, a dict of settings, the name of a recipe, or a TOML file.
        train_dataset: A `datasets.Dataset`, a DataFrame or a list of dicts.
        eval_dataset: The same, to evaluate on. By default some training problems are held out.
        reward_funcs: A reward function or a reward model, or a list of them.
        task: A subclass of `Task`, or an instance of one.
        tasks: Several tasks by name. Each is a dict with any keys of [task] and a `weight`, or with
            `train_dataset`, `eval_dataset`, `reward_funcs`, `task`, `environment`, `agent`
            and `tools`.
        environment: A subclass of `Environment` or a class written for TRL, or what makes one.
        agent: A plain or async function `(problem, endpoint)` that calls the model itself.
        tools: Functions that the model may call.
        model: A model from transformers or peft. A copy is trained, and this one stays as it is.
        tokenizer: A tokenizer from transformers, in place of the model's own.
        sampler: A subclass of `Sampler`, or a function that makes one.
        advantage: An advantage function of your own.
        loss: A loss function of your own.
        callbacks: Instances of `Callback`.
        accept_changes: Resume even if settings, data or reward code differ from the checkpoint's.
        branch: Another run's checkpoint, as RUN/checkpoints/step-N, to go on from in the new folder
            `out`. A dict in `config` then holds only what differs from that run's settings.

    Returns:
        The run's folder, history and evaluations. Under torchrun, only rank 0 has them.

    Raises:
        UsageError: For a mistake in the settings, the data or the reward.

    Examples:
        >>> rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(100)]
        >>> def score(response, answer): return float(response.strip() == str(answer))
        >>> ramet.train({"steps": 5}, train_dataset=rows, reward_funcs=score)  # doctest: +SKIP
    """
    objects = {name: value for name, value in locals().items() if name in (*SETTINGS, "tasks")}
    if _serve_as_other_rank():
        return Result(None, {}, [])
    callbacks = callbacks if isinstance(callbacks, Sequence) else [callbacks]
    for callback in callbacks:
        check_callback(callback)
    with (
        Display().showing() as display,
        _settings_to_train(config, as_overrides(objects), branch) as settings,
        GivingMemoryBack(),
    ):
        return read_result(_train(settings, display, callbacks, accept_changes))


@contextmanager
def _settings_to_train(
    config: Config | Mapping[str, Any] | Location,
    objects: Mapping[str, Any],
    checkpoint: Location | None,
) -> Iterator[Config]:
    """With a checkpoint, the folder of the branch is made too."""
    if checkpoint is None:
        with using_objects(config, objects) as settings:
            yield settings
        return
    if isinstance(config, Mapping):
        branch = find_branch(checkpoint, config.get("out"))
        objects = flatten(config) | dict(objects)
        config = branch.settings()
    else:
        branch = find_branch(checkpoint, load_config(config).out)
    with (
        using_objects(config, objects) as settings,
        branch.forked(with_absolute_paths(with_model_folders(settings))),
    ):
        yield settings


def _train(
    config: Config, display: Display, callbacks: Sequence[Callback], accept_changes: bool
) -> RunFolder:
    start = time.monotonic()
    with Interrupts().catching() as interrupts, _opened(config, accept_changes) as run:
        if run.done:
            _release_other_ranks()
            return run.folder
        # Only now is torch imported, so that a mistake in the settings or the data costs a second.
        from ramet.trainer.build import build_trainer
        from ramet.trainer.loop import train_loop

        with build_trainer(run, display, interrupts, callbacks) as trainer:
            train_loop(trainer)
        taken = duration(time.monotonic() - start)
        log.info("Done in %s. The model is in %s.", taken, run.folder.model)
        return run.folder


@contextmanager
def _opened(config: Config, accept_changes: bool) -> Iterator[ResumeState]:
    """A run whose settings, data and folder have been checked."""
    with (
        resolve_config(with_model_folders(config), training=True) as resolved,
        open_run(resolved, accept_changes=accept_changes) as run,
    ):
        yield run


def evaluate(
    config: Config | Mapping[str, Any] | Location,
    *,
    overrides: Mapping[str, Any] | None = None,
    step: int | None = None,
    best: bool = False,
    base: bool = False,
    only: str = "",
    **objects: Any,
) -> Result:
    """Measures pass@k and diversity on held-out problems. It saves them only if `out` is set.

    A run does not store the objects that it was given, so give them here again.

    Args:
        config: A run or a checkpoint, a file of saved responses, or settings that name a model.
        overrides: Settings that replace those, by nested or dotted keys.
        step: The run's checkpoint to evaluate. By default it is the final model or, if the run has
            not finished, its newest checkpoint.
        best: Evaluate the policy that `checkpoint.best` kept.
        base: Also evaluate the model that the run started from. The metrics then have its scores
            as `base/...`, and the differences with paired intervals as `change/...`.
        only: The name of the one task of a mix to evaluate.
        objects: The data sets, rewards, tasks, model and other objects that `train` takes.

    Examples:
        >>> ramet.evaluate("runs/mine", base=True).metrics["change/pass@1"]  # doctest: +SKIP
    """
    changes = flatten(overrides or {}) | as_overrides(objects)
    with Display().showing() as display:
        source, saved = _evaluation_source(config, changes, step, best=best)
        if saved is None and (base or best or step is not None):
            raise UsageError(
                "A step, the best policy and the base are a run's. Give only its folder."
            )
        with using_objects(source, changes) as settings, GivingMemoryBack():
            check_chosen(settings, only, changes)
            return _evaluate(with_model_folders(settings), saved, only, display, base=base)


def _evaluation_source(
    source: Config | Mapping[str, Any] | Location,
    overrides: Mapping[str, Any],
    step: int | None,
    *,
    best: bool,
) -> tuple[Config | Mapping[str, Any], SavedPolicy | None]:
    """The settings that `overrides` apply to, and the run's policy if it is one that is meant."""
    if isinstance(source, Config | Mapping):
        return source, None
    if Path(source).suffix == ".toml" or (source in recipe_names() and not os.path.exists(source)):
        # Their `model` is the untrained one, which few would mean.
        if not {"model", "eval.responses"} & overrides.keys():
            raise UsageError(
                f"{source} holds settings, and is not a run folder. Give the run's folder, or add "
                "--model NAME to evaluate that model with these settings."
            )
        texts = {key: value for key, value in overrides.items() if isinstance(value, str)}
        return load_config(source, {"out": "auto", **texts}), None
    if os.path.isfile(source):
        return {"eval.responses": source}, None
    return settings_of_run(source, overrides, step, best=best)


def _evaluate(
    config: Config, saved: SavedPolicy | None, only: str, display: Display, *, base: bool
) -> Result:
    folder = None if config.out == "auto" else RunFolder(Path(config.out).expanduser())
    if folder is not None:
        check_free(folder.path)
    if saved and base:
        check_starting_model(saved.run)
    if config.eval.responses:
        stage = evaluate_saved(config.for_task(only) if only else config, folder)
        return _save_evaluation(config, [stage], folder)
    with resolve_config(config, training=False, run=saved.run if saved else None) as resolved:
        from ramet.trainer.build import evaluate_model

        if only:  # The other tasks had a say in which rows of a shared file are this one's.
            data = replace(resolved.data, sets={only: resolved.data.sets[only]})
            resolved = replace(resolved, data=data)
        stages = []
        if saved and base:
            start = load_config(resolved.config, {"model": saved.run.config().model})
            untrained = replace(resolved, config=start)
            with GivingMemoryBack():
                stages.append(evaluate_model(untrained, folder, display, BASE))
        name, weights = (saved.name, saved.weights) if saved else ("model", None)
        stages.append(evaluate_model(resolved, folder, display, name, weights))
        if folder is not None:
            grading = {
                "hashes": code_hashes(resolved.config, (*GRADING_CODE, "eval.signature")),
                "graders": resolved.graders,
                "resolved": {"task.name": resolved.task_name},
            }
            write_atomic(folder.evaluation, json.dumps(grading, indent=2))
        return _save_evaluation(resolved.config, stages, folder)


def _save_evaluation(config: Config, stages: list[Stage], folder: RunFolder | None) -> Result:
    metrics = {"step": 0, **add_prefix("eval", stages[-1].metrics)}
    if len(stages) > 1:
        metrics |= add_prefix("base", stages[0].metrics)
        ks, first_k = config.eval.ks(), config.eval.subsets == "first"
        metrics |= add_prefix("change", paired_changes(stages[0], stages[1], ks, first_k=first_k))
    if folder is not None:
        folder.write_config(config)
        folder.append_metrics(metrics)
    return Result(folder.path if folder else None, metrics, stages, [metrics])


def export(
    run: Location,
    out: Location,
    *,
    step: int | None = None,
    best: bool = False,
    merge: bool = False,
    dtype: str = "fp32",
) -> Path:
    """Writes a run's policy as a model that stock transformers loads, with a model card.

    Args:
        run: The run's folder, or a checkpoint's. The run need not have finished.
        out: A new folder, which is returned.
        step: The checkpoint to export. By default it is the final model, or the newest checkpoint.
        best: Export the policy that `checkpoint.best` kept.
        merge: Add a LoRA adapter into its base, to make a model that needs neither peft nor a base.
        dtype: The type of the stored weights: fp32, bf16 or fp16.

    Examples:
        >>> ramet.export("runs/mine", "my-model", merge=True, dtype="bf16")  # doctest: +SKIP
    """
    with Display().showing(), GivingMemoryBack():
        saved, path = open_policy(run, step, best=best), Path(out).expanduser()
        check_free(path)
        from ramet.deploy.export import export_policy

        export_policy(saved, path, merge=merge, dtype=dtype)
        log.info("The model is in %s.", path)
        return path


def load_run(folder: Location) -> Result:
    """The `Result` of a run, from its folder. The run may be unfinished, or still going.

    Args:
        folder: The run's `out`.

    Examples:
        >>> ramet.load_run("runs/mine").history[-1]["train/reward"]  # doctest: +SKIP
    """
    return read_result(open_run_folder(folder))


def check(config: Config, *, accept_changes: bool) -> Findings:
    if _serve_as_other_rank():
        return Findings()
    with Display().showing() as display, _opened(config, accept_changes) as run:
        findings = check_golds(run.resolved)
        from ramet.check.trial import run_trial

        run_trial(run, display, findings)
        return findings


def prepare(config: Config, *, accept_changes: bool) -> None:
    """Fetches and checks the data and the tokenizer, which needs no GPU. It loads no weights."""
    with Display().showing() as display, _opened(config, accept_changes) as run:
        from ramet.trainer.build import build_sft_batches, prepare_model

        build_sft_batches(run.resolved, prepare_model(run.resolved, display))


def _serve_as_other_rank() -> bool:
    """Under torchrun, every rank but the first only does as it is told."""
    env = torchrun_env()
    if env is None or env.rank == 0:
        return False
    from ramet.launch.ranks import serve

    serve(*env)
    return True


def _release_other_ranks() -> None:
    if (env := torchrun_env()) is not None:
        from ramet.launch.ranks import release_torchrun

        release_torchrun(env.size)
