"""What the tests of whole runs share: a tiny model learns to write letters."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean

import psutil
from helpers import TESTS
from helpers.tiny import read_rows

REWARD = """
def score(response, problem):
    return sum(c.isascii() and c.isalpha() for c in response) / problem["tokens"]
"""
SETTINGS = """
model = "{model}"
out = "run"
steps = 4
task.name = "gsm8k"
task.train = "rows.jsonl"
task.reward = "reward.py:score"
task.prompt = "{{question}}"
task.workers = 0
task.threshold = 0.5
rollout = {{ prompts = 3, samples = 4, max_tokens = 6 }}
optim.lr = 1e-2
eval = {{ every = 2, samples = 4 }}
checkpoint.every = 2
"""
RUN = Path("run")


def contents(folder, extended_at=None):
    """All that a run stores but for timings and the names of its folder.

    A run that was extended has also decoded greedily at its former end, which is left out.
    """
    rows, rollouts = read_rows(folder / "metrics.jsonl"), folder / "rollouts"
    if extended_at:
        rows[extended_at] = {k: v for k, v in rows[extended_at].items() if "greedy" not in k}
    greedy = f"temperature/0/eval-{extended_at}.jsonl"
    paths = [path for path in rollouts.rglob("*.jsonl") if not path.match(greedy)]
    return (
        [{key: value for key, value in row.items() if "time/" not in key} for row in rows],
        {str(path.relative_to(rollouts)): path.read_text() for path in paths},
        [path.read_bytes() for path in (folder / "model").glob("*model.safetensors")],
    )


def gain(folder):
    rewards = [row["train/reward"] for row in read_rows(folder / "metrics.jsonl")[1:]]
    return fmean(rewards[-3:]) - fmean(rewards[:3])


def column(name, folder=RUN):
    """A metric at each step from the first."""
    return [row.get(name) for row in read_rows(folder / "metrics.jsonl")[1:]]


@contextmanager
def running(*arguments, module="ramet", safe_path=False):
    """A command in a process of its own, whose output goes to the file `output`."""
    python = [sys.executable, "-P"] if safe_path else [sys.executable]
    command = [*python, "-m", module, *map(str, arguments)]
    with (
        open("output", "w") as file,
        psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT) as process,
    ):
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    member.kill()


def wait_for(process, path, seconds=240):
    end = time.monotonic() + seconds
    while not Path(path).exists():
        assert process.poll() is None, Path("output").read_text()
        assert time.monotonic() < end, Path("output").read_text()
        time.sleep(0.01)


def assert_loopback_only(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("inet"):
                addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, addresses


def assert_all_end(processes):
    end = time.monotonic() + 60
    while (alive := list(filter(_is_alive, processes))) and time.monotonic() < end:
        time.sleep(0.1)
    assert not [process.cmdline() for process in alive]


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def run_helper(module, *arguments, **options):
    """Runs a script of this folder in a process of its own, and returns its output."""
    command = [sys.executable, "-m", f"helpers.{module}", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=TESTS, capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


ROWS = [{"question": f"{i}+1?", "answer": i + 1} for i in range(15)]
"""What the `train` fixture writes to rows.jsonl."""


def letters(response, problem):
    """REWARD, as an object."""
    return sum(c.isascii() and c.isalpha() for c in response) / problem["tokens"]
