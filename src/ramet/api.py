"""`train` and `evaluate`, which the command line calls too."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ramet.check.golds import Findings, check_golds
from ramet.cli.data import evaluate_saved
from ramet.config import Config
from ramet.config.load import load_config, recipe_names
from ramet.errors import UsageError
from ramet.launch.process import torchrun_env
from ramet.metrics.console import Display
from ramet.runs.folder import check_free, load_run_config
from ramet.trainer.resume import claimed
from ramet.trainer.validate import resolve_config
from ramet.types import Result
from ramet.utils.signals import Interrupts


def train(config: Config | str | os.PathLike[str], *, accept_changes: bool = False) -> Result:
    """Trains by a Config, a recipe or a TOML file, or resumes the run that is in its folder.

    Raises UsageError for a mistake in the settings, the data or the reward. `accept_changes`
    resumes even if those differ from what the checkpoint was made with. Ctrl-C and SIGTERM
    save the run, and then raise KeyboardInterrupt. Under torchrun, only rank 0 has a result.
    """
    config = load_config(config)
    if _followed():
        return Result(None, {}, [])
    with (
        Interrupts().catching() as interrupts,
        Display().showing() as display,
        resolve_config(config, training=True) as plan,
        claimed(plan, accept_changes=accept_changes) as claim,
    ):
        if claim.done:
            if (place := torchrun_env()) is not None:
                from ramet.launch.ranks import release_torchrun

                release_torchrun(place.size)
            return claim.folder.result()
        from ramet.trainer import build as local  # torch takes seconds to import

        return local.train(plan, claim, display, interrupts)


def _followed() -> bool:
    """Under torchrun, every rank but the first only does as it is told."""
    place = torchrun_env()
    if place is None or place.rank == 0:
        return False
    from ramet.launch.ranks import serve

    serve(*place)
    return True


def check(config: Config, *, accept_changes: bool) -> Findings:
    if _followed():
        return Findings()
    with (
        Display().showing() as display,
        resolve_config(config, training=True) as plan,
        claimed(plan, accept_changes=accept_changes) as claim,
    ):
        findings = Findings()
        check_golds(plan, findings)
        from ramet.check.trial import run_trial

        run_trial(plan, claim, display, findings)
        return findings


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
    return load_config(load_run_config(path), overrides)


def evaluate(config: Config | str | os.PathLike[str]) -> Result:
    """Evaluates a Config's model, a run folder's final model, or a file of saved responses.

    Metrics and responses are saved only if `out` is set.
    """
    config = config if isinstance(config, Config) else evaluation_config(config)
    out = None if config.out == "auto" else Path(config.out).expanduser()
    if out is not None:
        check_free(out)
    if config.eval.responses:
        with Display().showing():
            return evaluate_saved(config, out)
    with Display().showing() as display, resolve_config(config, training=False) as plan:
        from ramet.trainer import build as local

        return local.evaluate(plan, out, display)
