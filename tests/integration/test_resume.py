"""A run that is stopped, in any way and at any moment, goes on as if it had not been."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers.runs import REWARD, RUN, contents, run_helper
from helpers.tiny import read_rows
from safetensors.torch import load_file

from ramet.curriculum.problem_sampler import ProblemSampler
from ramet.evaluation.evaluator import Evaluator
from ramet.inference.engine import Engine
from ramet.learner.learner import Learner
from ramet.learner.optimizer import Optimizer
from ramet.learner.teacher import Teacher
from ramet.runs.checkpoint import Checkpoints

EVERYTHING = [
    *("--algorithm.name", "ppo", "--algorithm.distill-weight", 0.5, "--optim.minibatches", 2),
    *("--prompting.mode", "adaptive", "--warmstart.steps", 2, "--checkpoint.every", 0),
    *("--steps", 3),
]


def saved():
    return sorted(path.name for path in (RUN / "checkpoints").iterdir())


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def signal_after(monkeypatch, owner, method, call, *numbers):
    """Sends the signals to this process as the method returns from that call of it."""
    original, calls = getattr(owner, method), []

    def patched(*arguments):
        result = original(*arguments)
        calls.append(method)
        for number in numbers if len(calls) == call else ():
            signal.raise_signal(number)
        return result

    monkeypatch.setattr(owner, method, patched)


def test_runs_that_are_killed_end_bit_for_bit_as_an_unbroken_one():
    assert run_helper("kills", "--kills", 3).count("ended identical") == 4


@pytest.mark.parametrize(
    ("owner", "method", "call", "number", "checkpoint"),
    [
        (Optimizer, "step", 1, signal.SIGINT, "warm-1"),
        (Optimizer, "step", 2, signal.SIGTERM, "warm-2"),
        (Evaluator, "__call__", 2, signal.SIGTERM, "step-0"),
        (Checkpoints, "save", 1, signal.SIGTERM, "step-0"),
        (ProblemSampler, "remove", 2, signal.SIGINT, "step-1"),
        (Teacher, "prepare", 2, signal.SIGTERM, "step-1"),
        (Optimizer, "step", 3, signal.SIGTERM, "step-1"),
        (Teacher, "finish", 2, signal.SIGINT, "step-2"),
        (Evaluator, "__call__", 3, signal.SIGTERM, "step-2"),
        (Evaluator, "__call__", 4, signal.SIGINT, "step-3"),
    ],
)
def test_a_signal_saves_the_last_whole_state_and_says_how_to_resume(
    train, monkeypatch, owner, method, call, number, checkpoint
):
    train(*EVERYTHING, "--out", "whole")
    before = signal.getsignal(number)
    signal_after(monkeypatch, owner, method, call, number)
    _, err = train(*EVERYTHING, expect=128 + number)
    assert checkpoint in saved()
    assert "The run is saved as it was after" in err
    assert err.splitlines()[-1].startswith("To resume: ramet train my.toml --algorithm.name ppo")
    assert signal.getsignal(number) == before
    out, _ = train(*EVERYTHING)
    assert contents(RUN) == contents(Path("whole"))
    assert "warm start" in out


def test_a_second_ctrl_c_does_not_wait_and_saves_nothing_half_done(train, monkeypatch):
    train("--out", "whole")
    signal_after(monkeypatch, Optimizer, "step", 3, signal.SIGINT, signal.SIGINT)
    assert "saved as it was after step 2" in train(expect=130)[1]
    train()
    assert contents(RUN) == contents(Path("whole"))


def test_a_signal_does_not_wait_for_generation_to_end(train, monkeypatch):
    """The engine's check at the start takes fewer steps than these."""
    steps = []
    signal_after(monkeypatch, Engine, "step", 9, signal.SIGTERM)
    patched = Engine.step
    monkeypatch.setattr(Engine, "step", lambda *a: steps.append(1) or patched(*a))
    assert "There is no checkpoint yet" in train("--rollout.max-tokens", 400, expect=143)[1]
    assert len(steps) == 9


def test_sigterm_to_the_real_command_while_another_is_refused(train):
    flags = [
        "--steps",
        "100000",
        "--checkpoint.every",
        "0",
        "--eval.every",
        "0",
        "--task.workers",
        "2",
    ]
    command = [sys.executable, "-m", "ramet", "train", "my.toml", *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while not (RUN / "rollouts" / "train-3.jsonl").exists():
                assert process.poll() is None
                time.sleep(0.05)
            assert "Another run is using" in train(*flags, expect=2)[1]
        finally:
            process.terminate()
    assert process.returncode == 143
    [checkpoint] = saved()
    steps = int(checkpoint.removeprefix("step-")) + 2
    train(*flags, "--steps", steps)
    train(*flags, "--steps", steps, "--out", "whole")
    assert contents(RUN) == contents(Path("whole"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("optimizer.safetensors", lambda path: os.truncate(path, 100)),
        ("optimizer.safetensors", Path.unlink),
        ("state.json", flip_a_bit),
        ("checksums.json", lambda path: path.write_bytes(b"\0" * 50)),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, file, damage):
    train("--steps", 6, "--out", "whole")
    train()
    damage(RUN / "checkpoints" / "step-4" / file)
    _, err = train("--steps", 6)
    assert "step-4 is damaged" in err
    assert "Resuming after step 2" in err
    assert contents(RUN) == contents(Path("whole"))
    assert saved() == ["step-4", "step-6"]


def test_a_run_with_no_sound_checkpoint_is_refused_untouched(train):
    train()
    for path in RUN.glob("checkpoints/*/model.safetensors"):
        flip_a_bit(path)
    before = files(RUN)
    assert "There is no older one" in train(expect=2)[1]
    assert files(RUN) == before
    shutil.rmtree(RUN / "checkpoints")
    assert "checkpoints are gone" in train(expect=2)[1]


def test_metrics_that_were_lost_are_pointed_out(train):
    train()
    lines = (RUN / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (RUN / "metrics.jsonl").write_bytes(b"\0\xff\n".join([b"", b"".join(lines[2:])]))
    assert "has lost 2 of its steps" in train("--steps", 5)[1]


def test_nothing_is_unpickled_from_a_run_folder(train, command, monkeypatch):
    train("--algorithm.name", "ppo")
    for owner, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("unpickled"))
    train("--algorithm.name", "ppo", "--steps", 5)
    assert command("eval", "run")[0] == 0
    (RUN / "model" / "model.safetensors").rename(RUN / "model" / "pytorch_model.bin")
    assert "has no safetensors file" in command("eval", "run")[2]


def test_a_change_in_a_file_that_the_reward_imports_is_refused(train):
    Path("helpers_of_reward").mkdir()
    Path("helpers_of_reward/__init__.py").write_text("from . import inner")
    Path("helpers_of_reward/inner.py").write_text("")
    Path("reward.py").write_text("import json, helpers_of_reward\n" + REWARD)
    train("--steps", 1)
    Path("helpers_of_reward/inner.py").write_text("CHANGED = True")
    assert "contents of task.reward have changed" in train(expect=2)[1]


def test_after_a_peak_a_collapse_and_a_resume_best_holds_the_peak(train, command, monkeypatch):
    """The reward rises for eight steps, and from then on the policy is trained against it."""
    step = Learner.step

    def turning(learner, number, groups):
        learner.components[-1]._weight = 1 if number <= 8 else -1
        return step(learner, number, groups)

    monkeypatch.setattr(Learner, "step", turning)
    flags = ["--checkpoint.best", "true", "--checkpoint.best-by", "reward", "--checkpoint.keep", 99]
    train(*flags, "--steps", 20)
    train(*flags, "--steps", 24)
    scores = {
        row["step"]: row["eval/reward"]
        for row in read_rows(RUN / "metrics.jsonl")
        if "eval/reward" in row
    }
    peak = max(scores, key=scores.get)
    assert 0 < peak < 20
    assert scores[24] < scores[peak] - 0.1
    record = json.loads((RUN / "best" / "best.json").read_text())
    assert record["metric"] == "eval/reward"
    peak = record["step"]  # It is the best on half of the problems.
    assert min(record["value"], record["scores"]["reward"], scores[peak]) > scores[24] + 0.1
    kept, wanted = (
        load_file(p / "model.safetensors") for p in (RUN / "best", RUN / f"checkpoints/step-{peak}")
    )
    assert all(torch.equal(kept[name], wanted[name]) for name in wanted)
    code, out, _ = command("eval", "run", "--model", RUN / "best")
    assert (code, "On 1 held-out problems" in out) == (0, True)


def test_best_needs_a_metric_that_is_measured(train):
    assert "needs evaluations" in train("--checkpoint.best", "true", "--eval.every", 0, expect=2)[1]
    _, err = train(
        "--checkpoint.best",
        "true",
        "--checkpoint.best-by",
        "pass@9",
        "--warmstart.steps",
        2,
        expect=2,
    )
    assert "It measures: " in err
    assert "Warm start" not in err


def test_a_run_that_is_ended_where_it_stands_has_its_last_evaluation(train, monkeypatch):
    with monkeypatch.context() as patch:
        signal_after(patch, Learner, "step", 3, signal.SIGINT)
        train(expect=130)
    train("--steps", 3)
    train("--steps", 3, "--out", "whole")
    assert contents(RUN) == contents(Path("whole"))


def test_a_run_that_keeps_no_checkpoint_is_not_trained_again(train):
    first, _ = train("--checkpoint.keep", 0)
    assert not (RUN / "checkpoints").exists()
    assert train("--checkpoint.keep", 0)[0] == first
    assert "checkpoints are gone" in train("--checkpoint.keep", 0, "--steps", 5, expect=2)[1]


def test_an_edit_of_the_stored_settings_is_refused_as_a_flag_would_be(train, command):
    train("--steps", 1)
    stored = RUN / "config.toml"
    stored.write_text(stored.read_text().replace("lr = 0.01", "lr = 0.5"))
    code, _, err = command("train", stored, "--steps", 2)
    assert (code, "optim.lr was 0.01 and is now 0.5" in err) == (2, True)


@pytest.mark.parametrize(
    ("file", "message"),
    [("model.safetensors", "the model's files"), ("chat_template.jinja", "the rendered prompts")],
)
def test_a_change_in_the_base_model_is_noticed(train, llama, file, message):
    shutil.copytree(llama, "base")
    flags = ["--model", "base", "--lora.rank", 2]
    train(*flags, "--steps", 1)
    path, before = Path("base", file), files(RUN)
    if "model" in file:
        flip_a_bit(path)
    else:
        path.write_text("Hello" + path.read_text())
    assert f"{message} have changed" in train(*flags, expect=2)[1]
    assert files(RUN) == before
    assert "Resuming although" in train(*flags, "--accept-changes")[1]


def test_a_run_saves_by_the_clock_too(train):
    train(
        "--checkpoint.every", 0, "--checkpoint.minutes", 1e-9, "--checkpoint.keep", 9, "--steps", 2
    )
    assert saved() == ["step-0", "step-1", "step-2"]


def test_two_arms_have_default_folders_of_their_own(train, llama):
    flags, name = (
        ["--out", "auto", "--prompting.mode", "mixed"],
        f"runs/gsm8k-{Path(llama).name}-grpo",
    )
    train(*flags, "--steps", 1)
    assert "Resuming after step 1" in train(*flags, "--steps", 2)[1]
    train(*flags, "--steps", 1, "--curriculum.objective", "progress")
    assert sorted(map(str, Path("runs").iterdir())) == [
        f"{name}-mixed-1",
        f"{name}-mixed-progress-1",
    ]
