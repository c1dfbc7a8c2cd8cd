"""`train_on_modal`: `ramet modal` for a notebook, with Python objects."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.data.tables import table_rows
from ramet.errors import ClusterError, require
from ramet.execution.objects import is_data, providing
from ramet.modal.launch import DEFAULT_HOURS, Launch, check_fetchable
from ramet.report.result import Result, read_result
from ramet.runs.folder import RunFolder
from ramet.trainer.objects import as_overrides, name_objects


def train_on_modal(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    *,
    gpu: str,
    max_hours: float = DEFAULT_HOURS,
    secrets: Sequence[str] = (),
    pip: Sequence[str] = (),
    accept_changes: bool = False,
    **objects: Any,
) -> Result:
    """Trains on GPUs rented from Modal, waits, and fetches the run without its checkpoints.

    Args:
        config: As for `train`, as is `accept_changes`. The setting `out` is a relative path, both
            on Modal's volume and here.
        gpu: A type and count, such as `L4` or `H100:2`.
        max_hours: The most for all the attempts together.
        secrets: Names of Modal secrets, whose keys become environment variables.
        pip: Packages that your code needs.
        objects: The data sets, functions and other objects that `train` takes, but for callbacks.
            Copies of them are sent.

    Examples:
        >>> ramet.train_on_modal("gsm8k", gpu="L4", reward_funcs=score)  # doctest: +SKIP
    """
    settings, named = name_objects(config, as_overrides(objects))
    # A Dataset would be pickled as the path of its files on this machine.
    named |= {spec: list(table_rows(table)) for spec, table in named.items() if is_data(spec)}
    launch = Launch(gpu, max_hours, list(secrets), list(pip), detach=False)
    with providing(named):
        launch.add_run("train", settings, accept_changes=accept_changes)
    out = str(launch.out)
    check_fetchable(out, Path(out))
    app = modal_app()
    if status := app.run(launch):
        raise ClusterError(f"The run on Modal ended with status {status}. Its output is above.")
    app.fetch(out, Path(out), checkpoints=False)
    return read_result(RunFolder(Path(out)))


def modal_app() -> Any:
    """The module `ramet.modal.app`, which needs the optional package."""
    require("modal", "A launch on Modal")
    from ramet.modal import app

    return app
