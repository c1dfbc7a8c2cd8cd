"""W&B, TensorBoard, MLflow and trackio. Whatever goes wrong in one, training continues."""

import logging
import os
import re
import textwrap
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from ramet.config.load import flatten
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


@dataclass(frozen=True, slots=True)
class LoggedRun:
    """What a service is told when it starts."""

    config: LogConfig
    settings: dict[str, Any]
    folder: RunFolder
    first_step: int

    def name(self) -> str:
        ending = "/".join(self.folder.path.absolute().parts[-2:]).removeprefix("runs/")
        return self.config.name or ending

    def id(self, service: str, create: Callable[[], str]) -> str:
        """It is kept in the run folder, so that a resume continues the service's run."""
        file = self.folder.path / service / "run-id"
        if not file.exists():
            write_atomic(file, create())
        return file.read_text(encoding="utf-8")


class Service(Protocol):
    def record(self, step: int, metrics: Metrics, samples: Samples) -> None: ...

    def close(self, status: int) -> None: ...


class Loggers(Callback):
    """Sends each step's metrics to the services in log.to."""

    def __init__(self, config: LogConfig, settings: dict[str, Any], folder: RunFolder) -> None:
        """`settings` are the whole run's."""
        self._config = config
        self._settings = settings
        self._folder = folder
        self._open: dict[str, Service] = {}

    def on_train_begin(self, event: Event) -> None:
        first_step = int(event.history[-1]["step"]) + 1 if event.history else 0
        run = LoggedRun(self._config, self._settings, self._folder, first_step)
        for name in dict.fromkeys(self._config.to):
            with self._trying(name):
                self._open[name] = SERVICES[name](run)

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
    def __init__(self, run: LoggedRun) -> None:
        import wandb

        self._table = wandb.Table
        self._run = wandb.init(
            id=run.id("wandb", lambda: uuid.uuid4().hex[:16]),
            resume="allow",
            reinit="create_new",
            name=run.name(),
            dir=run.folder.path,
            project=run.config.project,
            entity=run.config.entity or None,
            mode=None if run.config.mode == "auto" else run.config.mode,
            config=run.settings,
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
    def __init__(self, run: LoggedRun) -> None:
        from torch.utils import tensorboard

        writer: Any = tensorboard.SummaryWriter
        self._writer = writer(run.folder.path / "tensorboard", purge_step=run.first_step)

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


class _MLflow:
    """Through a client, which leaves alone any run that the user's own code has started."""

    def __init__(self, run: LoggedRun) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient()
        self._id = run.id("mlflow", lambda: self._create(run))
        self._client.update_run(self._id, "RUNNING")

    def _create(self, run: LoggedRun) -> str:
        from mlflow.entities import Param

        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", run.config.project)
        existing = client.get_experiment_by_name(name)
        experiment = existing.experiment_id if existing else client.create_experiment(name)
        run_id: str = client.create_run(experiment, run_name=run.name()).info.run_id
        settings = flatten(run.settings).items()
        client.log_batch(run_id, params=[Param(key, str(value)) for key, value in settings])
        return run_id

    def record(self, step: int, metrics: Metrics, samples: Samples) -> None:
        from mlflow.entities import Metric

        milliseconds = int(1000 * time.time())
        # MLflow refuses most punctuation in a name.
        names = (re.sub(r"[^\w/ -]", "_", name.replace("@", "_at_")) for name in metrics)
        pairs = zip(names, metrics.values(), strict=True)
        self._client.log_batch(self._id, [Metric(*pair, milliseconds, step) for pair in pairs])

    def close(self, status: int) -> None:
        self._client.set_terminated(self._id, "FAILED" if status else "FINISHED")


class _Trackio:
    def __init__(self, run: LoggedRun) -> None:
        import trackio

        # trackio resumes by name, which must not be that of an earlier run in a folder now gone.
        name = run.id("trackio", lambda: f"{run.name()}-{uuid.uuid4().hex[:6]}")
        self._run = trackio.init(
            run.config.project, name, config=run.settings, resume="allow", private=True, embed=False
        )

    def record(self, step: int, metrics: Metrics, samples: Samples) -> None:
        self._run.log(metrics, step)

    def close(self, status: int) -> None:
        import trackio

        trackio.finish()


SERVICES: dict[str, Callable[[LoggedRun], Service]] = {
    "wandb": _WandB,
    "tensorboard": _TensorBoard,
    "mlflow": _MLflow,
    "trackio": _Trackio,
}
