"""The learner on two real CPU ranks."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers.runs import (
    RUN,
    assert_all_end,
    assert_loopback_only,
    column,
    run_helper,
    running,
    wait_for,
)
from helpers.tiny import read_rows, save_tiny, stock_model
from torch.nn.utils import parameters_to_vector as to_vector

from ramet.learner.microbatch import balance_ranks
from ramet.types import Example


def responses(folder, name):
    rows = read_rows(folder / "rollouts" / f"{name}.jsonl")
    return [(row["response"], row["reward"]) for row in rows]


def test_two_ranks_compute_what_one_does_with_half_the_optimiser_state(tmp_path):
    run_helper("two_ranks", tmp_path, timeout=400)
    for rank in (0, 1):
        for name, case in json.loads((tmp_path / f"rank-{rank}.json").read_text()).items():
            assert bool(case["errors"]) == (name != "no live group")
            assert max(case["errors"], default=0) < 1e-4, name
            for actual, wanted in zip(*case["metrics"], strict=True):
                assert actual == pytest.approx(wanted, rel=1e-3, abs=1e-5), name
            held, whole = case["held"]
            assert held == pytest.approx(whole / 2, rel=0.02), name


def test_groups_are_dealt_whole_and_by_their_tokens():
    lengths = {1: [50, 40], 2: [10, 10], 3: [30, 5], 4: [20, 12]}
    examples = [Example((p,), (0,) * n) for p, group in lengths.items() for n in group]
    assert balance_ranks(examples, 2) == [[0, 1], [2, 3, 4, 5, 6, 7]]
    assert balance_ranks(examples[:2], 3) == [[0, 1], [], []]


def test_a_killed_rank_ends_the_run_which_resumes_at_other_rank_counts(train, monkeypatch):
    tied = save_tiny(Path("tied").absolute(), tie_word_embeddings=True)
    flags = ["--model", tied, "--algorithm.name", "ppo", "--warmstart.steps", 2, "--optim.lr", 1e-4]
    flags += ["--warmstart.lr", 1e-4, "--checkpoint.every", 1]
    Path("other.py").write_text("def score(response, problem):\n    return len(set(response)) / 6")
    flags += ["--tasks.a.weight", 2, "--tasks.b.reward", "other.py:score", "--tasks.b.system", "B."]
    with running("train", "my.toml", *flags, "--steps", 9999, "--cluster.workers", 2) as leader:
        wait_for(leader, RUN / "rollouts" / "train-3.jsonl")
        [follower] = [
            child for child in leader.children() if "ramet.launch.ranks" in child.cmdline()
        ]
        assert_loopback_only([leader, follower])
        follower.kill()
        assert leader.wait(60) == 1
    output = Path("output").read_text()
    assert "Rank 1 was ended by signal 9" in output
    assert "Traceback" not in output

    middle = len(column("step")) + 2
    assert "Resuming after step" in train(*flags, "--steps", middle)[1]
    launcher = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher += ["--local-addr=127.0.0.1"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    arguments = ["-m", "ramet", "train", "my.toml", *flags, "--steps", middle + 2]
    with running(*launcher, *arguments, module="torch.distributed.run") as torchrun:
        assert torchrun.wait(240) == 0, Path("output").read_text()

    train(*flags, "--steps", middle + 2, "--out", "one")
    for name in ("a/eval-0", "b/eval-0", "train-1", f"train-{middle + 2}"):
        assert responses(RUN, name) == responses(Path("one"), name)
    actual, wanted = stock_model(RUN / "model"), stock_model("one/model")
    assert actual.lm_head.weight is actual.model.embed_tokens.weight
    # By the norm, since Adam makes a full step of a gradient that is only rounding.
    ours, theirs, start = (to_vector(m.parameters()) for m in (actual, wanted, stock_model(tied)))
    assert (ours - theirs).norm() < 0.01 * (theirs - start).norm()


def test_sigterm_saves_a_run_of_two_ranks_in_mixed_precision(train):
    flags = [
        "--steps",
        9999,
        "--precision",
        "bf16",
        "--checkpoint.every",
        0,
        "--cluster.workers",
        2,
    ]
    with running("train", "my.toml", *flags) as leader:
        wait_for(leader, RUN / "rollouts" / "train-2.jsonl")
        family = [leader, *leader.children(recursive=True)]
        for member in family:
            member.send_signal(signal.SIGTERM)
        assert leader.wait(60) == 143, Path("output").read_text()
        assert_all_end(family)
    [saved] = (RUN / "checkpoints").iterdir()
    assert int(saved.name.removeprefix("step-")) >= 2
    assert 0 < max(column("train/logprob_gap")) < 0.1


def test_counts_that_the_machine_cannot_meet_are_refused(train, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "needs 2 GPUs here, and torch finds 1" in train("--cluster.workers", 2, expect=2)[1]
    assert "needs 2 GPUs here" in train("--cluster.mode", "async", expect=2)[1]
    assert "a device for each" in train("--cluster.workers", 2, "--device", "cuda:0", expect=2)[1]
    place = {
        "TORCHELASTIC_RUN_ID": "x",
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 2,
        "LOCAL_WORLD_SIZE": 2,
    }
    for name, value in place.items():
        monkeypatch.setenv(name, str(value))
    assert "torchrun has 2 ranks" in train("--cluster.workers", 3, expect=2)[1]
