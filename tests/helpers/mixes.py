"""A tiny run of two tasks: plain responses that are right or wrong, and episodes with rewards."""

from pathlib import Path

from helpers.runs import ROWS
from helpers.tiny import write_rows

import ramet

WEIGHTS = {"sums": 1, "turns": 3}
CODE = """
import ramet

def score(response, problem):
    return {"length": 10 * len(response), "correct": sum(response.encode()) % 2 == 0}

class Turns(ramet.Environment):
    "Turn n earns n, whatever is said."

    def reset(self, problem, seed):
        self.turn = 0
        return f"Say something, number {seed}."

    def step(self, reply):
        self.turn += 1
        return ramet.Step("More.", reward=self.turn, done=self.turn == 2)
"""


def train_mix(model, callbacks=(), **settings):
    write_rows(Path("rows.jsonl"), ROWS)
    Path("mine.py").write_text(CODE)
    tasks = {
        "sums": {"train": "rows.jsonl", "reward": "mine.py:score", "weight": WEIGHTS["sums"]},
        "turns": {"environment": "mine.py:Turns", "limit": 20, "weight": WEIGHTS["turns"]},
    }
    config = {"model": model, "out": "run", "steps": 2, "task.workers": 0, "tasks": tasks}
    config["rollout"] = {"prompts": 4, "samples": 4, "max_tokens": 8, "max_turn_tokens": 3}
    config["eval"] = {"every": 2, "samples": 2, "problems": 3}
    return ramet.train(config | settings, callbacks=callbacks)
