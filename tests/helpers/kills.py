"""Kills runs with SIGKILL at seeded moments, and compares what they end with to an unbroken run.

cd tests && python -m helpers.kills --kills 100

Half the kills come after a random time. The others come at a random operation on a file in the run
folder, which puts many of them inside the writing of a checkpoint.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import peft  # noqa: F401
import torch
from helpers.runs import SETTINGS
from helpers.tiny import read_rows, save_tiny, write_rows

import ramet.trainer.build  # noqa: F401 (imported once, for all the forks)
from ramet.cli.main import main

REWARD = """
def score(response, problem):
    letters = sum(c.isascii() and c.isalpha() for c in response) / problem["tokens"]
    return {"letters": letters, "feedback": "Use letters."}
"""
FLAGS = [
    *("--prompting.mode", "adaptive", "--curriculum.objective", "advantage"),
    *("--curriculum.category", "level", "--curriculum.temperature", "0.1", "--steps", "5"),
    *("--warmstart.steps", "3", "--warmstart.lr", "0.001", "--optim.schedule", "cosine"),
    *("--checkpoint.best", "true", "--checkpoint.best-by", "reward"),
]
ALGORITHMS = {
    "grpo": ["--lora.rank", "2", "--algorithm.kl", "0.01"],
    "ppo": ["--algorithm.kl", "0.01", "--optim.minibatches", "2"],
    "sdpo": ["--algorithm.policy-weight", "0.5"],
    "dapo": [
        *("--task.environment", "guess", "--task.prompt", "auto", "--prompting.families", "a=Hi."),
        *("--rollout.max-turn-tokens", "2", "--task.workers", "0"),
    ],
}
FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.rmtree")


def attempt(arguments, *, seconds=None, operations=None):
    """Runs the command in a fork. Returns its exit code, or minus the signal that ended it."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    seen = []

    def count(event, details):
        if event in FILE_EVENTS and str(details[0]).startswith(arguments[-1]):
            seen.append(event)
            if len(seen) == operations:
                os.kill(os.getpid(), signal.SIGKILL)

    code = 99
    try:
        for stream in (1, 2):
            os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        sys.addaudithook(count)
        if seconds is not None and os.fork() == 0:
            victim = os.getppid()
            time.sleep(seconds)
            if os.getppid() == victim:
                os.kill(victim, signal.SIGKILL)
            os._exit(0)
        code = main(arguments)
        os.write(os.open("operations", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), b"%d" % len(seen))
    finally:
        os._exit(code)


def stored(folder):
    """Every weight, moment and rollout, byte for byte, and the metrics but for timings."""
    patterns = ["rollouts/**/*.jsonl", "**/*.safetensors", "best/best.json"]
    files = [path for pattern in patterns for path in folder.glob(pattern)]
    rows = read_rows(folder / "metrics.jsonl")
    contents = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    hidden = sorted(path.name for path in folder.rglob(".*"))
    return contents | {
        "metrics": [{k: v for k, v in r.items() if "time/" not in k} for r in rows],
        "hidden": hidden,
    }


def torment(name, kills, seed):
    """Returns how many runs it took, and how many kills left a checkpoint half written."""
    command = ["train", "my.toml", "--algorithm.name", name, *FLAGS, *ALGORITHMS[name], "--out"]
    start, rng = time.monotonic(), random.Random(f"{name}/{seed}")
    assert attempt([*command, name]) == 0, Path("output").read_text()
    seconds, operations = time.monotonic() - start, int(Path("operations").read_text())
    wanted, folder = stored(Path(name)), Path("killed")
    runs = inside = 0
    while kills:
        shutil.rmtree(folder, ignore_errors=True)
        code = None
        while code != 0:
            moments = [
                {"seconds": rng.uniform(0, seconds)},
                {"operations": rng.randint(1, operations)},
            ]
            code = attempt([*command, str(folder)], **rng.choice(moments) if kills else {})
            assert code in (0, -signal.SIGKILL), Path("output").read_text()[-2000:]
            kills -= code != 0
            inside += any(folder.glob("checkpoints/.*"))
        resumed = stored(folder)
        different = [key for key in wanted | resumed if wanted.get(key) != resumed.get(key)]
        assert not different, different
        runs += 1
    return runs, inside


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="for each algorithm")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        rows = [{"question": f"{i}+1?", "answer": i + 1, "level": i % 3} for i in range(15)]
        write_rows(Path("rows.jsonl"), rows)
        Path("reward.py").write_text(REWARD)
        Path("my.toml").write_text(SETTINGS.format(model=save_tiny("tiny")))
        for algorithm in ALGORITHMS:
            runs, inside = torment(algorithm, options.kills, options.seed)
            print(
                f"{algorithm}: {options.kills} kills, {inside} inside a checkpoint; all {runs} "
                "runs ended identical",
                flush=True,
            )
