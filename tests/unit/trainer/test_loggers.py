"""The services of log.to, with their real packages. MLflow and trackio are not in `dev`."""

import json
import shutil
from unittest.mock import Mock

import pytest
from helpers.runs import RUN, column
from helpers.tiny import read_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ramet.learner.learner import Learner
from ramet.trainer import loggers


def test_tensorboard_has_each_step_once_after_a_resume(train):
    train("--log.to", "tensorboard")
    shutil.rmtree(RUN / "checkpoints/step-4")
    train("--log.to", "tensorboard", "--steps", 5)
    events = EventAccumulator(str(RUN / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/reward")] == [1, 2, 3, 4, 5]
    assert [e.value for e in events.Scalars("train/reward")] == pytest.approx(
        column("train/reward")
    )
    assert (
        b"    response: " in events.Tensors("samples/text_summary")[-1].tensor_proto.string_val[0]
    )


def test_wandb_offline_goes_on_with_the_same_run(train, monkeypatch, tmp_path):
    import wandb

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = ["--log.to", "wandb", "--log.mode", "offline", "--log.project", "mine"]
    try:
        for steps in (2, 3):
            assert "has failed" not in train(*flags, "--steps", steps)[1]
    finally:
        wandb.teardown()
    files = sorted(RUN.glob("wandb/offline-*/run-*.wandb"))
    assert {file.name for file in files} == {f"run-{(RUN / 'wandb/run-id').read_text()}.wandb"}
    assert b"train/reward" in files[-1].read_bytes()
    table = json.loads(next(RUN.glob("wandb/offline-*/files/media/table/*.json")).read_text())
    logged = [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]
    saved = read_rows(RUN / "rollouts/eval-0.jsonl")[::4]
    assert [(row["task"], row["prompt"]) for row in logged] == [
        ("gsm8k", row["prompt"]) for row in saved
    ]


def test_mlflow_goes_on_with_the_same_run(train, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    client = pytest.importorskip("mlflow").MlflowClient()
    flags = ["--log.to", "mlflow", "--log.project", "mine", "--log.name", "first"]
    for steps in (2, 3):
        assert "has failed" not in train(*flags, "--steps", steps)[1]
    [run] = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert run.data.params["rollout.samples"] == "4"
    assert run.data.metrics["eval/max_at_1"] == column("eval/max@1")[-1]
    history = client.get_metric_history(run.info.run_id, "train/reward")
    assert [(m.step, m.value) for m in history] == [*enumerate(column("train/reward"), 1)]


def test_trackio_goes_on_with_the_same_run(train, monkeypatch, tmp_path):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    storage = pytest.importorskip("trackio.sqlite_storage").SQLiteStorage
    for steps in (2, 3):
        assert "has failed" not in train("--log.to", "trackio", "--steps", steps)[1]
    [name] = storage.get_runs("ramet")
    rows = [row for row in storage.get_logs("ramet", name) if "train/reward" in row]
    logged = [(row["step"], row["train/reward"]) for row in rows]
    assert logged == [*enumerate(column("train/reward"), 1)]


def test_a_failing_logger_or_report_does_not_stop_training(train, monkeypatch):
    monkeypatch.setattr(loggers._TensorBoard, "record", lambda *_: 1 / 0)
    monkeypatch.setattr("ramet.report.html.write_report", lambda *_: 1 / 0)
    _, err = train("--log.to", "tensorboard")
    assert err.count("tensorboard has failed") == 1
    assert "report.html could not be written" in err
    assert column("step") == [1, 2, 3, 4]


def test_wandb_is_told_of_a_crash_and_is_not_waited_for_without_end(train, monkeypatch):
    run = Mock()
    monkeypatch.setattr("wandb.init", start := Mock(return_value=run))
    monkeypatch.setattr(Learner, "step", lambda *_: 1 / 0)
    train("--log.to", "wandb", "--log.mode", "offline", expect=1)
    run.finish.assert_called_once_with(exit_code=1)
    assert 0 < start.call_args.kwargs["settings"].finish_timeout <= 600
