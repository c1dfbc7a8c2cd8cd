"""What goes wrong in a run, through the command line."""

import errno
import json
import math
import os
import resource
import signal
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers.runs import REWARD, RUN, column, contents
from helpers.tiny import read_rows, save_tiny, write_rows
from safetensors.torch import load_file

from ramet.config import limits
from ramet.inference import build, model_runner
from ramet.learner.learner import Learner
from ramet.models.policy import Policy

FLAKY = """
import math, os
import numpy
def score(response, problem):
    if sum(response.encode()) % 5 == 0:
        {fault}
    return len(response.encode()) / 10
"""
KEY = "abc123" * 4


def training_rollouts():
    return [row for path in sorted(RUN.glob("rollouts/train-*")) for row in read_rows(path)]


@pytest.mark.parametrize(
    ("fault", "workers", "shown"),
    [
        ("return 1 / 0", 0, 'reward.py", line 6, in score'),
        ("return 1 / 0", 2, 'reward.py", line 6, in score'),
        ("raise SystemExit", 0, "raised SystemExit"),
        ("os._exit(1)", 2, "ran your code died"),
        ("return 'good'", 0, "which is no number"),
        ("return {'score': [1]}", 0, "which is no number"),
        ("return {'score': 1, 'correct': numpy.ones(2)}", 0, "as `correct`"),
    ],
)
def test_a_reward_that_fails_now_and_then_ranks_last(train, fault, workers, shown):
    Path("reward.py").write_text(FLAKY.format(fault=fault))
    _, err = train("--task.workers", workers, "--eval.every", 0)
    rows = training_rollouts()
    failed = [row for row in rows if sum(row["response"].encode()) % 5 == 0]
    assert sum(column("train/failures")) == sum("failure" in row for row in rows) == len(failed) > 2
    assert {(row["reward"], row["correct"]) for row in failed} == {(0, False)}
    assert all(row["advantage"] <= 0 for row in failed)
    assert any(row["advantage"] < 0 for row in failed)
    assert min(column("train/grad_norm")) > 0
    for text in (err, (RUN / "train.log").read_text()):
        assert text.count(shown) == text.count("ranks last in training") == 1


def test_too_many_failures_stop_the_run_with_its_state_saved(train):
    """The reward calls a service that goes down for a while."""
    down = "    assert not all(map(os.path.exists, ['down', 'run/rollouts/train-3.jsonl']))\n"
    Path("reward.py").write_text("import os" + REWARD.replace("    return", down + "    return"))
    train("--out", "whole")
    Path("down").touch()
    _, err = train(expect=2)
    assert "Grading failed on 12 of 12 responses" in err
    assert "saved as it was after step 3" in err
    reward, evaluated = column("train/reward")[2], column("eval/pass@1")[1]
    assert err.splitlines()[-1].startswith(f"Last metrics: train/reward {reward:.3f} (step 3)")
    assert err.endswith(f"eval/pass@1 {evaluated:.3f} (step 2). The log is run/train.log.\n")
    assert "Stopped: Grading failed" in (RUN / "train.log").read_text()
    Path("down").unlink()
    train()
    assert contents(RUN) == contents(Path("whole"))


def test_a_reward_that_always_fails_is_caught_before_the_warm_start_and_can_be_mended(train):
    Path("reward.py").write_text("def score(r, p):\n    return p['gold']")
    assert "Warm start" not in train("--warmstart.steps", 2, expect=2)[1]
    train("--task.max-failures", 1, "--out", "tolerant")
    Path("reward.py").write_text(REWARD)
    train("--warmstart.steps", 2)


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(train, monkeypatch):
    forward, calls = Policy.forward, []

    def poisoned(policy, *arguments):
        scores = forward(policy, *arguments)
        calls.append(scores.logprobs.requires_grad)
        if calls[-1] and sum(calls) in (1, 4):
            scores.logprobs.register_hook(lambda gradient: gradient * math.inf)
        return scores

    monkeypatch.setattr(Policy, "forward", poisoned)
    _, err = train("--warmstart.steps", 2, "--checkpoint.every", 1, "--checkpoint.keep", 9)
    assert column("train/skipped_updates") == [0, 1, 0, 0]
    assert read_rows(RUN / "metrics.jsonl")[0]["warmstart/skipped_updates"] == 1
    assert err.count("a gradient was not finite") == 2
    for name in ("model", "optimizer"):
        first, second = (
            (RUN / f"checkpoints/step-{n}/{name}.safetensors").read_bytes() for n in (1, 2)
        )
        assert first == second


def test_weights_that_have_diverged_are_not_saved_over_sound_ones(train):
    train("--steps", 2, "--checkpoint.keep", 1)
    _, err = train(
        "--optim.lr", 1e30, "--accept-changes", "--checkpoint.keep", 1, "--steps", 9, expect=2
    )
    assert "lower optim.lr" in err
    assert "saved as it was after step 2" in err


def room_for(monkeypatch, tokens, error):
    """A pass over more tokens fails halfway through its backward pass."""
    hidden = Policy.hidden

    def fail(gradient):
        raise error

    def limited(policy, inputs):
        states = hidden(policy, inputs)
        if states.requires_grad and len(states) > tokens:
            states.register_hook(fail)
        return states

    monkeypatch.setattr(Policy, "hidden", limited)


def real_allocation_failure():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), real_allocation_failure()])
def test_out_of_memory_in_an_update_is_retried_with_smaller_packs(train, monkeypatch, error):
    flags = ["--algorithm.name", "ppo", "--eval.every", 0]
    train(*flags, "--out", "roomy", "--steps", 1)
    room_for(monkeypatch, 40, error)
    assert "Continuing with packs of" in train(*flags, "--out", "whole")[1]
    for name in ("train/grad_norm", "train/value_grad_norm", "train/loss"):
        assert column(name, Path("whole"))[0] == pytest.approx(
            column(name, Path("roomy"))[0], abs=1e-5
        )
    train(*flags, "--steps", 2)
    assert "Out of memory" not in train(*flags)[1]
    assert contents(RUN) == contents(Path("whole"))


def test_out_of_memory_with_one_rollout_a_pack_stops_with_the_state_saved(train, monkeypatch):
    step = Learner.step

    def squeezed(learner, number, groups):
        if number == 4:
            room_for(monkeypatch, 0, MemoryError())
        return step(learner, number, groups)

    monkeypatch.setattr(Learner, "step", squeezed)
    _, err = train(expect=2)
    assert "The device is out of memory" in err
    assert "saved as it was after step 3" in err


@contextmanager
def files_limited_to(size):
    """The kernel then refuses a longer write, as it does on a full disk."""
    before, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with patch("sys.dont_write_bytecode", True):  # The limit would cut a cached module.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("size", "file"),
    [(150_000, "checkpoints/step-4"), (9000, "rollouts/train-3.jsonl"), (100, "lineage.json")],
)
def test_a_full_disk_stops_the_run_with_its_last_checkpoint_intact(train, size, file):
    train = partial(train, "--rollout.samples", 8)  # A step's rollouts then outweigh run.json.
    train("--out", "whole")
    train("--steps", 2, "--checkpoint.keep", 1)
    with files_limited_to(size):
        _, err = train("--checkpoint.keep", 1, expect=1)
    assert f"ramet: run/{file} cannot be written" in err
    assert "Traceback" not in err
    assert {path.name for path in RUN.rglob(".*")} == {".lock", ".ramet-files.json"}
    assert "Resuming after step 2" in train()[1]
    assert contents(RUN, extended_at=2) == contents(Path("whole"))


def test_a_disk_that_fills_up_as_it_is_synced_and_one_that_is_too_small(train, monkeypatch):
    def full(descriptor):
        if os.path.exists(RUN / "checkpoints" / "step-2"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    _, err = train(expect=1)
    assert "No space left on device" in err
    assert "GB of disk" in err


def test_a_fault_of_ours_ends_with_the_last_metrics_and_the_log(train, monkeypatch):
    step = Learner.step
    monkeypatch.setattr(Learner, "step", lambda s, n, g: step(s, n, g) if n < 4 else {}[KEY])
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    _, err = train(expect=1)
    assert err.endswith("The log is run/train.log.\n")
    assert "saved as it was after step 3" in err
    for text in (err, (RUN / "train.log").read_text()):
        assert "KeyError: '[hidden]'" in text


def test_a_collapse_of_entropy_is_pointed_out_once_even_across_a_resume(train):
    Path("reward.py").write_text("score = lambda r, p: {'score': -len(set(r)), 'correct': False}")
    flags = ["--optim.lr", 0.05, "--eval.every", 0, "--rollout.samples", 8]
    train(*flags, "--steps", 2)
    assert train(*flags, "--steps", 40)[1].count("Entropy has collapsed") == 1


def test_a_sampler_that_disagrees_with_the_learner_is_pointed_out_once(train, monkeypatch):
    assert "disagree" not in train("--precision", "bf16", "--out", "rounding")[1]
    sample = model_runner.sample
    monkeypatch.setattr(model_runner, "sample", lambda logits, *rest: sample(1.05 * logits, *rest))
    assert "The native engine fails" in train("--out", "caught")[1]
    monkeypatch.setattr(build, "_failure", lambda engine: None)
    _, err = train()
    assert err.count("The sampler and the learner disagree") == 1
    assert err.count("Most responses are truncated") == 1


@pytest.mark.parametrize(
    ("column", "size", "message"),
    [
        (
            "tests",
            limits.ROW_CHARACTERS,
            "line 2: the row has 67,108,884 characters, most of them in `tests`",
        ),
        ("question", limits.TEXT_CHARACTERS + 1, "line 2: the prompt has 4,194,305 characters"),
    ],
)
def test_rows_over_the_limits_are_refused_before_a_model_is_read(train, column, size, message):
    value = "x" * size
    row = {"question": "2?", column: value if column == "question" else [{"input": value}]}
    write_rows(Path("rows.jsonl"), [{"question": "1?"}, row])
    assert message in train("--model", "./absent", expect=2)[1]


def test_lengths_over_the_limits_are_refused(command):
    assert "1048576" in command("train", "--rollout.max-tokens", 10**7)[2]
    assert "at most 1,048,576 responses" in command("train", "--rollout.prompts", 10**6)[2]
    file = write_rows(
        Path("a.jsonl"), [{"answer": 1, "response": "1" * (limits.TEXT_CHARACTERS + 1)}]
    )
    assert "the response has" in command("grade", "gsm8k", file)[2]


def test_a_models_own_code_runs_only_if_asked_for(train, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    folder = Path(save_tiny("custom"))
    (folder / "own.py").write_text(
        "import transformers\nopen('ran', 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    assert "set trust_remote_code to true" in train("--model", folder, expect=2)[1]
    assert not Path("ran").exists()
    train("--model", folder, "--trust-remote-code", "true", "--steps", 1)
    assert load_file(RUN / "model" / "model.safetensors")


def test_keys_reach_neither_the_run_folder_nor_the_terminal(train, monkeypatch):
    token = "hf_" + "Ab1" * 12
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    url = f"https://me:pass-word@judge.invalid/v1?key={'Zy9' * 8}"
    fault = f"raise ValueError(os.environ['JUDGE_API_KEY'] + ' {token} {url}')"
    feedback = "{'score': len(response), 'feedback': os.environ['JUDGE_API_KEY']}"
    Path("reward.py").write_text(
        FLAKY.format(fault=fault).replace("len(response.encode()) / 10", feedback)
    )
    texts = [
        *train("--algorithm.name", "sdpo"),
        *train("--task.max-failures", 0, "--steps", 9, "--algorithm.name", "sdpo", expect=2),
    ]
    for flags in (
        ["--task.options.api_key", "a1b2c3d4e5"],
        ["--task.system", f"Use {KEY}"],
        ["--steps", token],
    ):
        texts.append(train(*flags, expect=2)[1])
        assert "seems to hold a key" in texts[-1]
    texts += [path.read_text(errors="replace") for path in RUN.rglob("*") if path.is_file()]
    for secret in (KEY, token, "pass-word", "Zy9" * 8, "a1b2c3d4e5"):
        assert not any(secret in text for text in texts)
    assert "[hidden] [hidden] https://[hidden]@" in (RUN / "train.log").read_text()
    assert len(training_rollouts()) >= 48
