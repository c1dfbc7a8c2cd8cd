"""`train` and `evaluate`, which the command line calls too."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ramet.check.golds import Findings, check_golds
from ramet.config import Config
from ramet.config.load import flatten, load_config, recipe_names, stored_values
from ramet.errors import UsageError
from ramet.evaluation.saved import evaluate_saved
from ramet.launch.gpus import parse_cards
from ramet.launch.process import ranks_for, torchrun_env
from ramet.metrics.console import Display, duration
from ramet.runs.folder import RunFolder, check_free, load_run_config, save_evaluation
from ramet.tasks.registry import STOCK_KEEPS
from ramet.trainer.resume import open_run
from ramet.trainer.validate import check_training_settings, resolve_config, with_absolute_paths
from ramet.types import Result
from ramet.utils.signals import Interrupts

log = logging.getLogger(__name__)


def train(config: Config | str | os.PathLike[str], *, accept_changes: bool = False) -> Result:
    """Trains a model, or resumes the run that is in the folder `out`.

    Ctrl-C and SIGTERM save the run, and then raise KeyboardInterrupt.

    Args:
        config: A `Config`, the name of a recipe, or a TOML file.
        accept_changes: Resume even if settings, data or reward code differ from the checkpoint's.

    Returns:
        The run's folder and evaluations. Under torchrun, only rank 0 has them.

    Raises:
        UsageError: For a mistake in the settings, the data or the reward.

    Examples:
        >>> result = ramet.train(ramet.load_config("quickstart", {"steps": 5}))  # doctest: +SKIP
    """
    config, start = load_config(config), time.monotonic()
    if _serve_as_other_rank():
        return Result(None, {}, [])
    with (
        Interrupts().catching() as interrupts,
        Display().showing() as display,
        resolve_config(config, training=True) as resolved,
        open_run(resolved, accept_changes=accept_changes) as resume,
    ):
        if resume.done:
            _release_other_ranks()
            return resume.folder.result()
        # Only now is torch imported, so that a mistake in the settings or the data costs a second.
        from ramet.trainer.build import build_trainer
        from ramet.trainer.loop import train_loop

        with build_trainer(resolved, resume, display, interrupts) as trainer:
            train_loop(trainer)
        taken = duration(time.monotonic() - start)
        log.info("Done in %s. The model is in %s.", taken, resume.folder.model)
        return resume.folder.result()


def evaluate(config: Config | str | os.PathLike[str]) -> Result:
    """Measures pass@k and diversity on held-out problems. It saves them only if `out` is set.

    Args:
        config: A `Config` with the model, a finished run's folder, or a file of saved responses.

    Examples:
        >>> ramet.evaluate("runs/mine").metrics["eval/pass@1"]  # doctest: +SKIP
    """
    config = config if isinstance(config, Config) else evaluation_config(config)
    folder = None if config.out == "auto" else RunFolder(Path(config.out).expanduser())
    if folder is not None:
        check_free(folder.path)
    with Display().showing() as display:
        if config.eval.responses:
            return save_evaluation(config, evaluate_saved(config, folder), folder)
        with resolve_config(config, training=False) as resolved:
            from ramet.trainer.build import evaluate_model

            stage = evaluate_model(resolved, folder, display)
            return save_evaluation(resolved.config, stage, folder)


def check(config: Config, *, accept_changes: bool) -> Findings:
    if _serve_as_other_rank():
        return Findings()
    with (
        Display().showing() as display,
        resolve_config(config, training=True) as resolved,
        open_run(resolved, accept_changes=accept_changes) as resume,
    ):
        findings = Findings()
        check_golds(resolved, findings)
        from ramet.check.trial import run_trial

        run_trial(resolved, resume, display, findings)
        return findings


def plan(config: Config, gpu: str) -> Findings:
    """Whether the run fits such a GPU. It reads only the model's config, and no data or weights."""
    card, count = parse_cards(gpu)
    config = with_absolute_paths(config)
    if count is not None:
        config = load_config(config, {"cluster.workers": ranks_for(config, count)})
    check_training_settings(config)
    from ramet.check.plan import plan_run

    return plan_run(config, card)


def prepare(config: Config, *, accept_changes: bool) -> None:
    """Fetches and checks the data and the tokenizer, which needs no GPU. It loads no weights."""
    with (
        Display().showing() as display,
        resolve_config(config, training=True) as resolved,
        open_run(resolved, accept_changes=accept_changes),
    ):
        from ramet.trainer.build import build_sft_batches, prepare_model

        build_sft_batches(resolved, prepare_model(resolved, display).renderer)


def evaluation_config(
    path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Config:
    overrides = overrides or {}
    if Path(path).suffix == ".toml" or (path in recipe_names() and not os.path.exists(path)):
        if "model" not in overrides:  # Their `model` is the untrained one, which few would mean.
            raise UsageError(
                f"{path} holds settings, and is not a run folder. Give the run's folder, or add "
                "--model NAME to evaluate that model with these settings."
            )
        return load_config(path, {"out": "auto", **overrides})
    if os.path.isfile(path):
        return load_config(None, {"eval.responses": path, **overrides})
    run, task = load_run_config(path), flatten(overrides).get("task.name")
    if task not in (None, run.task.name):  # The run's data, prompt and reward were for its own.
        values = stored_values(run)
        values["task"] = run.task.model_dump(include=STOCK_KEEPS)
        values["eval"]["families"], values["curriculum"]["category"] = [], "auto"
        run = load_config(None, values)
    return load_config(run, overrides)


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
