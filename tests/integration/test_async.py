"""Asynchronous rollouts: the order of the supply, the correction, and real Ray actors."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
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
    read_rows,
)

from ramet.launch.ray import PRIVATE

OWN_TASK = """
from ramet.tasks.gsm8k import GSM8K
class Loud(GSM8K):
    pass
"""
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


def test_without_staleness_a_private_ray_gives_the_synchronous_run(train, monkeypatch):
    """It is a mix, whose worker is sent one task's file and the other's reward as an object."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("tasks.py").write_text(OWN_TASK)
    settings = {"prompting.mode": "adaptive", "algorithm.distill_weight": 0.5, "steps": 8}
    settings |= {"tasks.a.weight": 2, "tasks.b.name": "tasks.py:Loud", "tasks.b.system": "Shout."}
    spread = settings | {"cluster.mode": "async", "cluster.staleness": 0}
    Path("script.py").write_text(  # With Ray imported first, it must still keep to loopback.
        f"import ray, ramet\n{REWARD}\n"
        f"ramet.train(ramet.load_config('my.toml', {spread}), tasks={{'a': {{'reward': score}}}})"
    )
    with running(module="script") as run:
        wait_for(run, RUN / "rollouts" / "train-1.jsonl")
        family = [run, *run.children(recursive=True)]
        assert_loopback_only(family)
        assert run.wait(120) == 0, Path("output").read_text()
        assert_all_end(family)
    train(*(f"--{key}={value}" for key, value in settings.items()), "--out", "sync")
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
    monkeypatch.setattr("ramet.errors.find_spec", lambda name: None)
    assert 'pip install ".[ray]"' in train("--cluster.mode", "async", expect=2)[1]
