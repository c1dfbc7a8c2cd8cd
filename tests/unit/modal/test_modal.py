"""`ramet modal`, as far as it goes without Modal's service."""

import json
import shutil
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import modal
import pytest
from datasets import Dataset
from helpers.runs import ROWS, column

from ramet import UsageError, load_config, train_on_modal
from ramet.modal import app, attempt, launch
from ramet.modal.attempt import AttemptOverError, ModalCall
from ramet.studies.spec import read_study

pytestmark = pytest.mark.filterwarnings("ignore:.*executing locally")


@pytest.fixture
def planned(train, command, monkeypatch):
    """The launch that a command would send."""

    def plan(*arguments):
        sent = []
        monkeypatch.setattr(app, "run", lambda plan: sent.append(plan) or 0)
        code, _, err = command("modal", *arguments)
        assert code == 0, err
        return sent[0]

    return plan


@pytest.fixture
def script(tmp_path, monkeypatch):
    """A call whose command is some Python, on a clock of fractions of a second."""
    monkeypatch.setattr(attempt, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(attempt, "gpu_count", lambda: 1)
    monkeypatch.setattr(attempt, "python_command", lambda *words: [sys.executable, "-c", words[-1]])
    return lambda code, seconds=60, gpus=1: ModalCall("x", [code], {}, str(tmp_path), gpus, seconds)


def test_the_function_of_the_real_app_trains_with_the_uploaded_files(
    planned, tmp_path, monkeypatch
):
    monkeypatch.setattr(launch, "FILES", PurePosixPath(tmp_path / "container"))
    sent = planned("my.toml", "--gpu", "none", "--out", "runs/mine")
    for here, there in sent.uploads.items():
        Path(there).parent.mkdir(parents=True, exist_ok=True)
        Path(there).symlink_to(here) if Path(here).is_dir() else Path(here).rename(there)
    [[call]] = sent.stages
    _, function, light, _ = app.build(sent)
    assert light.local(replace(sent.preparation[0], root=str(tmp_path / "volume"))) == 0
    assert function.local(replace(call, root=str(tmp_path / "volume"))) == 0
    assert column("step", tmp_path / "volume/runs/mine") == [1, 2, 3, 4]


def test_objects_reach_the_function_and_the_run_comes_back(train, tmp_path, monkeypatch):
    volume, scale = tmp_path / "volume", 3

    def run(sent):
        Path(sent.uploads.popitem()[1]).parent.mkdir(parents=True)
        Path(launch.path_under(launch.FILES, config.model)).symlink_to(config.model)
        return app.build(sent)[1].local(replace(sent.stages[0][0], root=str(volume)))

    config = load_config(None, {"model": load_config("my.toml").model, "out": "runs/mine"})
    config = load_config(config, {"steps": 1, "rollout.max_tokens": 2, "eval.every": 0})
    monkeypatch.setattr(launch, "FILES", PurePosixPath(tmp_path / "container"))
    monkeypatch.setattr(app, "run", run)
    monkeypatch.setattr(app, "fetch", lambda name, out, **_: shutil.copytree(volume / name, out))
    rows = Dataset.from_list(ROWS)
    result = train_on_modal(config, gpu="none", train_dataset=rows, reward_funcs=lambda r, p: scale)
    assert result.metrics["train/reward"] == 3
    with pytest.raises(UsageError, match="callbacks cannot be given here"):
        train_on_modal(config, gpu="none", callbacks=[])


def test_the_gpu_count_sets_the_ranks_and_the_container(planned):
    sent = planned(
        "my.toml", "--cluster.workers", 2, "--secret", "hf", "--pip", "sympy>1", "--max-hours", 2
    )
    info = app.build(sent)[1].info()
    assert (info.gpus, info.cpu, info.timeout) == ([("A100-80GB", 2)], 8, 7800)
    Path("sent.toml").write_text(*sent.stages[0][0].files.values())
    config = load_config("sent.toml")
    assert config.cluster.workers == 2
    assert config.task.train == f"/files{Path('rows.jsonl').absolute()}"
    assert {"sympy>1"} < set(sent.packages())
    assert {"openai", "pyseccomp", "sandlock"} < {name.split("==")[0] for name in sent.packages()}
    assert not [name for name in sent.packages() if "+" in name or name.startswith(("ray", "ruff"))]
    sent = planned("my.toml", "--gpu", "h100:4", "--cluster.mode", "async")
    assert "\nworkers = 3" in next(iter(sent.stages[0][0].files.values()))
    assert any(name.startswith("ray==") for name in sent.packages())


def test_the_image_keeps_compiled_code_and_has_flashinfers_kernels_for_vllm(planned, monkeypatch):
    steps = []
    for name in ("run_commands", "env"):
        record = lambda image, given: steps.append(given) or image  # noqa: E731
        monkeypatch.setattr(app.modal.Image, name, record)
    app.build(planned("my.toml", "--gpu", "L4"))
    [variables] = steps
    assert variables["TORCHINDUCTOR_CACHE_DIR"].startswith(f"{launch.CACHE}/")
    app.build(planned("my.toml", "--gpu", "L4", "--rollout.engine", "vllm"))
    assert "flashinfer download-kernels" in steps[1]
    assert steps[2] == variables


def test_each_of_several_training_files_is_uploaded(planned, command):
    shutil.copy("rows.jsonl", "more.jsonl")
    names = [str(Path(name).absolute()) for name in ("rows.jsonl", "more.jsonl")]
    sent = planned("my.toml", "--task.train", *names)
    assert set(names) <= sent.uploads.keys()
    Path("sent.toml").write_text(*sent.stages[0][0].files.values())
    assert load_config("sent.toml").task.train == [f"/files{name}" for name in names]
    code, _, err = command("modal", "my.toml", "--task.train", "rows.jsonl", "lost.jsonl.gz")
    assert (code, "lost.jsonl.gz, which does not exist" in err) == (2, True)


def test_check_eval_and_study_are_launched_too(planned):
    assert planned("check", "my.toml").stages[0][0].arguments[0] == "check"
    sent = planned("eval", "runs/mine", "--task.eval", "rows.jsonl", "--eval.k", "1,2")
    rows = f"--task.eval=/files{Path('rows.jsonl').absolute()}"
    assert sent.stages[0][0].arguments == ["eval", "runs/mine", rows, "--eval.k=[1, 2]"]
    assert sent.container()["gpu"] == "A100-80GB:1"
    trained = planned("my.toml")
    sent.add_files_of(*trained.stages[0][0].files.values())
    assert str(Path("reward.py").absolute()) in sent.uploads
    sent = planned("study", "prompting_small", "--gpu", "L4")
    assert [len(stage) for stage in sent.stages] == [3, 9, 1]
    assert sum(call.seconds for call in sent.stages[0] + sent.stages[1]) == pytest.approx(24 * 3600)
    assert [(call.light, call.gpus) for call in (*sent.preparation, *sent.stages[2])] == [
        (True, 0)
    ] * 2
    assert len({call.name for stage in sent.stages for call in stage}) == 13


def test_a_sweep_is_sent_with_its_arms_and_ranked_there(planned, command):
    sent = planned("study", "quickstart", "--grid", "optim.lr=1e-5,0.5", "--seeds", "1,2")
    [text] = sent.preparation[0].files.values()
    Path("sent.toml").write_text(text)
    there = read_study("sent.toml", {"out": sent.out})
    assert there.sweep
    assert [*there.arms] == ["lr=1e-5", "lr=0.5"]
    assert [call.arguments[1] for call in sent.stages[1]] == [
        job.settings.as_posix() for job in there.jobs()[1]
    ]
    Path("sent.toml").write_text(text.replace("confirm = 0", "confirm = 5"))
    assert "remove `confirm`" in command("modal", "study", "sent.toml", "--dry-run")[2]


def test_a_dry_run_prints_the_plan_and_needs_no_modal(train, command, monkeypatch):
    monkeypatch.setattr("ramet.errors.find_spec", lambda name: None)
    code, out, _ = command("modal", "my.toml", "--dry-run")
    assert code == 0
    for part in (
        "A100-80GB:1",
        "48 responses to train",
        "reward.py -> /files/",
        "ramet modal fetch run",
        "rollout.max_tokens = 6",
        "torch==",
    ):
        assert part in out
    assert 'pip install ".[modal]"' in command("modal", "my.toml")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "A101"], "T4, L4, A10"),
        (["--gpu", "A10:5"], "up to 4 of the A10"),
        (["--gpu", "H100:9"], "up to 8"),
        (["--gpu", "24GB"], "Modal does not have"),
        (["--gpu", "H100", "--cluster.mode", "async"], "asks for 2 GPUs"),
        (["--gpu", "H100:2", "--cluster.workers", 3], "asks for 3 GPUs"),
        (["--max-hours", "soon"], "--max-hours"),
        (["--max-hours", "nan"], "0.1 or more"),
        (["--secret", "HF_TOKEN=abc"], "modal secret create"),
        (["--task.train", "lost.jsonl"], "does not exist"),
        (["--task.reward", "lost.py:score"], "does not exist"),
        (["--out", "/elsewhere"], "relative path"),
        (["--log.to", "wandb"], "WANDB_API_KEY"),
        (["--task.reward", "judge", "--judge.base-url", "http://localhost:1/v1"], "cannot reach"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(train, command, flags, message):
    code, _, err = command("modal", "my.toml", "--dry-run", *flags)
    assert code == 2
    assert message in err


def test_a_failure_of_the_runs_own_is_never_tried_again(script, tmp_path):
    call = script("open('tries', 'a').write('x'); raise SystemExit(2)")
    assert [attempt.attempt(call, lambda: None) for _ in range(2)] == [2, 2]
    assert (tmp_path / "tries").read_text() == "x"


def test_attempts_go_on_after_a_time_out_until_the_hours_are_used(script, tmp_path, monkeypatch):
    monkeypatch.setattr(attempt, "LONGEST_SECONDS", 1.0)
    call, timeouts = script("import time; time.sleep(600)", seconds=2.5), 0
    while True:
        try:
            assert attempt.attempt(call, lambda: None) == attempt.OUT_OF_HOURS
            break
        except AttemptOverError:
            timeouts += 1
    assert 1 <= timeouts <= 3
    assert json.loads((tmp_path / "launches/x.json").read_text())["seconds"] >= 2.2


def test_a_pre_emption_lets_the_run_save_and_leaves_it_to_be_resumed(script, tmp_path):
    saving = "lambda *_: (open('saved', 'w'), exit(143))"
    call = script(
        f"import signal, time; signal.signal(15, {saving}); open('up', 'w'); time.sleep(600)"
    )

    def commit():
        if (tmp_path / "up").exists() and not (tmp_path / "saved").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        attempt.attempt(call, commit)
    assert (tmp_path / "saved").exists()
    assert attempt.attempt(script("pass"), lambda: None) == 0


def test_a_container_with_too_few_gpus_stops(script, tmp_path):
    assert attempt.attempt(script("open('ran', 'w')", gpus=2), lambda: None) == attempt.TOO_FEW_GPUS
    assert not (tmp_path / "ran").exists()


def test_fetch_leaves_out_checkpoints_and_writes_over_nothing_else(command, monkeypatch):
    names = [
        "runs/a/metrics.jsonl",
        "runs/a/model/config.json",
        "runs/a/checkpoints/step-1/state.json",
    ]
    entries = [SimpleNamespace(path=name, type=SimpleNamespace(name="FILE")) for name in names]
    volume = SimpleNamespace(
        listdir=lambda *_, **__: entries, read_file=lambda path: [path.encode()]
    )
    monkeypatch.setattr(modal.Volume, "from_name", lambda name: volume)
    for _ in range(2):
        assert command("modal", "fetch", "runs/a")[:2] == (0, "Fetched 2 files into runs/a\n")
    assert Path(names[1]).read_text() == names[1]
    assert command("modal", "fetch", "runs/a", "--out", "runs")[0] == 2


def test_a_launch_has_one_gpu_by_any_usual_name_and_saves_by_the_clock(planned):
    sent = planned("my.toml", "--gpu", "a10g")
    assert sent.container()["gpu"] == "A10:1"
    assert "minutes = 15.0" in next(iter(sent.stages[0][0].files.values()))


def test_a_dry_run_warns_of_evaluations_that_cost_more_than_training(command):
    assert "and training only 6,400" in command("modal", "--dry-run")[1]


class Spawner:
    """Stands in for a function of Modal's, and lists what it was started with."""

    def __init__(self, status=0):
        self.started, self.status = [], status

    def spawn(self, *arguments):
        self.started.append(arguments)
        return SimpleNamespace(get=lambda: self.status)


@pytest.mark.parametrize("status", [0, 2])
def test_a_detached_study_is_checked_without_a_gpu_and_then_left_to_one_call(
    command, monkeypatch, status
):
    heavy, light, conductor = Spawner(), Spawner(status), Spawner()
    sent = SimpleNamespace(run=lambda detach: nullcontext())
    monkeypatch.setattr(app, "build", lambda _: (sent, heavy, light, conductor))
    assert command("modal", "study", "prompting_small", "--detach")[0] == status
    assert (len(heavy.started), len(light.started), len(conductor.started)) == (
        0,
        1,
        int(not status),
    )
    if not status:
        assert app.run_stages(*conductor.started[0]) == 0
        assert (len(heavy.started), light.started[-1][0].arguments[0]) == (12, "report")


def test_the_memory_is_planned_again_where_the_model_can_be_read(planned, command):
    sent = planned("my.toml", "--gpu", "L4:2")
    _, planning = sent.preparation
    [(name, settings)] = planning.files.items()
    Path(name).parent.mkdir()
    Path(name).write_text(settings.replace('"/files/', '"/'))
    code, out, _ = command(*planning.arguments)
    assert (planning.gpus, code, "2 x L4" in out) == (0, 0, True)
