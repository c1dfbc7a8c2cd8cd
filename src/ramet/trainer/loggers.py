"""Weights & Biases and TensorBoard. Whatever goes wrong in one, training continues."""

import logging
import textwrap
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ramet.config.run import LogConfig
from ramet.errors import first_line
from ramet.metrics.callbacks import Callback, Event
from ramet.metrics.rollouts import split_groups
from ramet.rewards.records import shown_response
from ramet.runs.atomic import write_atomic
from ramet.runs.folder import RunFolder
from ramet.types import Metrics, group_by

log = logging.getLogger(__name__)

SAMPLES = 16
"""How many problems of each task have their first response logged."""
COLUMNS = ["task", "problem", "prompt", "response", "reward", "correct"]
Samples = Sequence[Sequence[object]]


class Loggers(Callback):
    """Sends each step's metrics to the services in log.to."""

    def __init__(self, config: LogConfig, settings: dict[str, Any], folder: RunFolder) -> None:
        """`settings` are the whole run's."""
        self._config = config
        self._settings = settings
        self._folder = folder
        self._open: dict[str, _WandB | _TensorBoard] = {}

    def on_train_begin(self, event: Event) -> None:
        first_step = int(event.history[-1]["step"]) + 1 if event.history else 0
        if "wandb" in self._config.to:
            with self._trying("wandb"):
                self._open["wandb"] = _WandB(self._config, self._settings, self._folder)
        if "tensorboard" in self._config.to:
            with self._trying("tensorboard"):
                self._open["tensorboard"] = _TensorBoard(self._folder, first_step)

    def on_log(self, event: Event) -> None:
        by_task = group_by(event.rollouts, lambda row: row.get("task"))
        firsts = (row for rows in by_task.values() for row, *_ in split_groups(rows)[:SAMPLES])
        shown = ({**row, "response": shown_response(row)} for row in firsts)
        samples = [[row.get(column) for column in COLUMNS] for row in shown]
        metrics = {name: value for name, value in event.metrics.items() if name != "step"}
        for name, logger in list(self._open.items()):
            with self._trying(name):
                logger.record(event.step, metrics, samples)

    def close(self, status: int) -> None:
        """`status` is 0 if the run has finished."""
        for name, logger in list(self._open.items()):
            with self._trying(name):
                logger.close(status)

    @contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A service can fail in any way.
            self._open.pop(name, None)
            log.warning(
                f"{name} has failed ({first_line(error)}). The run continues without it, and "
                "metrics.jsonl has everything."
            )


class _WandB:
    def __init__(self, config: LogConfig, settings: dict[str, Any], folder: RunFolder) -> None:
        import wandb

        id_file = folder.path / "wandb" / "run-id"
        if not id_file.exists():
            write_atomic(id_file, uuid.uuid4().hex[:16])
        self._table = wandb.Table
        self._run = wandb.init(
            id=id_file.read_text(encoding="utf-8"),
            resume="allow",
            reinit="create_new",
            name="/".join(folder.path.absolute().parts[-2:]).removeprefix("runs/"),
            dir=folder.path,
            project=config.project,
            entity=config.entity or None,
            mode=None if config.mode == "auto" else config.mode,
            config=settings,
            settings=wandb.Settings(
                console="off", quiet=True, login_timeout=60, finish_timeout=120
            ),
        )
        # W&B drops what is logged below its own step, as the steps redone after a resume would be.
        self._run.define_metric("*", step_metric="step")

    def record(self, step: int, metrics: Metrics, samples: Samples) -> None:
        table = {"samples": self._table(columns=COLUMNS, data=samples)} if samples else {}
        self._run.log({"step": step, **metrics, **table})

    def close(self, status: int) -> None:
        self._run.finish(exit_code=status)


class _TensorBoard:
    def __init__(self, folder: RunFolder, first_step: int) -> None:
        from torch.utils import tensorboard

        writer: Any = tensorboard.SummaryWriter
        self._writer = writer(folder.path / "tensorboard", purge_step=first_step)

    def record(self, step: int, metrics: Metrics, samples: Samples) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        # Indented, so that Markdown shows a model's text and does not act on it.
        blocks = ("\n".join(map("{}: {}".format, COLUMNS, cells)) for cells in samples)
        if text := textwrap.indent("\n\n".join(blocks), "    "):
            self._writer.add_text("samples", text, step)
        self._writer.flush()

    def close(self, status: int) -> None:
        self._writer.close()
