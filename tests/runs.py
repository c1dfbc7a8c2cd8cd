"""What the tests of whole runs share: a tiny model learns to write letters."""

from pathlib import Path
from statistics import fmean

from tiny import read_rows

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
rollout = {{ prompts = 3, samples = 4, max_tokens = 6 }}
optim.lr = 1e-2
eval = {{ every = 2, samples = 4 }}
checkpoint.every = 2
"""
RUN = Path("run")


def contents(folder):
    """All that a run stores but for timings and the names of its folder."""
    rows = read_rows(folder / "metrics.jsonl")
    return (
        [{key: value for key, value in row.items() if "time/" not in key} for row in rows],
        {path.name: path.read_text() for path in (folder / "rollouts").iterdir()},
        [path.read_bytes() for path in (folder / "model").glob("*model.safetensors")],
    )


def gain(folder):
    rewards = [row["train/reward"] for row in read_rows(folder / "metrics.jsonl")[1:]]
    return fmean(rewards[-3:]) - fmean(rewards[:3])


def column(name, folder=RUN):
    """A metric at each step from the first."""
    return [row.get(name) for row in read_rows(folder / "metrics.jsonl")[1:]]
