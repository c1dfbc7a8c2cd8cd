"""Asynchronous rollouts: the order of the supply, the correction, and real Ray actors."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from helpers.runs import (
    REWARD,
    RUN,
    assert_all_end,
    assert_loopback_only,
    column,
    contents,
    gain,
    running,
    wait_for,
)
from helpers.tiny import (
    assert_same_gradients,
    generate,
    make_group,
    make_learner,
    naive_advantages,
    naive_logprobs,
    read_rows,
    step_gradients,
    stock_model,
)

from ramet import load_config
from ramet.records import Problem, Sampling
from ramet.rollout.supply import Supply
from ramet.runtime.actors import PRIVATE
from ramet.sampling.drawer import Drawer

PROBLEMS = [Problem(str(i), {}, "slow" if i % 2 else "quick") for i in range(8)]
TWO_NODES = """
import os, sys
from ray.cluster_utils import Cluster
small = {"object_store_memory": 10**8, "include_dashboard": False}
cluster = Cluster(True, head_node_args={"num_cpus": 0, **small})
cluster.add_node(num_cpus=1, **small)
open("address.partial", "w").write(cluster.address)
os.rename("address.partial", "address")
sys.stdin.read()
cluster.shutdown()
"""


class SlowHalf:
    """Gives back one group at a time. A slow problem's takes ten times as long."""

    def __init__(self):
        self.now, self.due = 0, {}

    def submit(self, draws):
        self.due |= {
            d.number: (self.now + (10 if d.problem.category == "slow" else 1), d) for d in draws
        }

    def take(self):
        self.now, draw = self.due.pop(min(self.due, key=lambda number: self.due[number][0]))
        return [replace(make_group([1], [[2], [3]], [0, draw.number % 5 > 0]), draw=draw)]


def supply(staleness, resample=0, steps=12):
    return Supply(
        Drawer(load_config(), PROBLEMS, ["default"]), SlowHalf(), 2, resample, staleness, steps
    )


@pytest.mark.parametrize("resample", [0, 2])
def test_slow_problems_are_trained_as_often_and_staleness_is_bounded(resample):
    own = supply(3, resample)
    steps = [own.gather(step) for step in range(1, 13)]
    groups = [group for step in steps for group in step]
    assert [group.draw.number for group in groups] == list(range(len(groups)))
    assert Counter(g.draw.problem.category for g in groups[:24]) == {"slow": 12, "quick": 12}
    assert [max(g.staleness for g in step) for step in steps][:2] == [0, 1]
    assert max(group.staleness for group in groups) == 3
    assert resample or not own.rollouts.due


def test_a_resume_draws_again_what_was_under_way():
    first, second = supply(2), supply(0)
    first.gather(1)
    second.sampler.load_state_dict(json.loads(json.dumps(first.sampler.state_dict())))
    for step in (2, 3, 4, 5):
        assert [g.draw for g in second.gather(step)] == [g.draw for g in first.gather(step)]


def test_stale_samples_are_weighted_by_a_capped_importance_ratio(llama):
    learner, rewards = make_learner(llama), [0, 1, 0.3]
    [fresh] = generate(learner.policy, [[1, 5]], Sampling(3, 8))
    shifts = [-1.5, 0.4, -0.2]  # The first ratio is above the cap of 2.
    stale = [
        replace(c, logprobs=tuple(p + s for p in c.logprobs))
        for c, s in zip(fresh, shifts, strict=True)
    ]
    _, [gradients] = step_gradients(
        learner, [replace(make_group([1, 5], stale, rewards), staleness=1)]
    )
    stock = stock_model(llama)
    logprobs = naive_logprobs(stock, [([1, 5], c.token_ids) for c in fresh])
    weights = [
        a * min(2, torch.e**-s) for a, s in zip(naive_advantages(rewards), shifts, strict=True)
    ]
    torch.cat([-w * lp for w, lp in zip(weights, logprobs, strict=True)]).mean().backward()
    assert_same_gradients(gradients, stock)


def test_without_staleness_a_private_ray_gives_the_synchronous_run(train, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = ["--prompting.mode", "adaptive", "--algorithm.distill-weight", 0.5, "--steps", 8]
    with running(
        "train", "my.toml", *flags, "--cluster.mode", "async", "--cluster.staleness", 0
    ) as run:
        wait_for(run, RUN / "rollouts" / "train-1.jsonl")
        family = [run, *run.children(recursive=True)]
        assert_loopback_only(family)
        assert run.wait(120) == 0, Path("output").read_text()
        assert_all_end(family)
    train(*flags, "--out", "sync")
    assert contents(RUN) == contents(Path("sync"))


def test_it_learns_on_two_nodes_with_shipped_code_and_survives_a_killed_worker(train, monkeypatch):
    for name, value in (PRIVATE | {"OMP_NUM_THREADS": "1"}).items():
        monkeypatch.setenv(name, value)
    os.mkdir("code")
    Path("code/letters.py").write_text(REWARD)
    Path("code/own.py").write_text(
        f"import os\nfrom letters import score\nif 'ramet-' in __file__:\n"
        f"    open({os.getcwd()!r} + '/worker', 'w').write(str(os.getpid()))"
    )
    flags = [
        "--task.reward",
        "code/own.py:score",
        "--steps",
        20,
        "--eval.every",
        0,
        "--checkpoint.every",
        0,
    ]
    flags += [
        "--curriculum.objective",
        "advantage",
        "--curriculum.category",
        "answer",
        "--curriculum.floor",
        0,
    ]
    with psutil.Popen([sys.executable, "-c", TWO_NODES], stdin=subprocess.PIPE) as cluster:
        Path("output").touch()
        wait_for(cluster, "address")
        flags += ["--cluster.mode", "async", "--cluster.address", Path("address").read_text()]
        with running("train", "my.toml", *flags) as run:
            wait_for(run, RUN / "rollouts" / "train-3.jsonl")
            shutil.rmtree("code")  # The new worker has only what was shipped.
            psutil.Process(int(Path("worker").read_text())).kill()
            family = [cluster, run, *cluster.children(recursive=True)]
            assert_loopback_only(family)
            assert run.wait(240) == 0, Path("output").read_text()
    assert_all_end(family)
    assert "A rollout worker died" in Path("output").read_text()
    assert "disagree" not in Path("output").read_text()
    assert column("train/staleness") == [0] + [1] * 19
    assert gain(RUN) > 0.2
    last = read_rows(RUN / "metrics.jsonl")[-1]
    assert len({value for name, value in last.items() if name.endswith("/weight")}) > 1


def test_async_without_ray_says_what_to_install(train, monkeypatch):
    monkeypatch.setattr("ramet.extras.find_spec", lambda name: None)
    assert 'pip install ".[ray]"' in train("--cluster.mode", "async", expect=2)[1]
