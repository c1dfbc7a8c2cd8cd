"""Does an agent that rewrites its context learn? Trains examples/agents/notes.py and its control.

python benchmarks/note_taking.py               # seeds 1, 2 and 3, in a few minutes; it resumes
python benchmarks/note_taking.py --seeds 101   # the seed that the settings were tried on
"""

import argparse
import json
import random
import sys
from pathlib import Path
from statistics import fmean

from evidence import ROOT, keep

import ramet

sys.path.append(str(ROOT / "examples" / "agents"))
from notes import control, run

OUT = Path("runs", "notes")
LABELS = "abcd"
SHARED = {"task.frame": "raw", "precision": "fp32", "rollout.compile": False, "checkpoint.keep": 0}
LESSONS = {"model": "scratch:2x256", "algorithm.name": "sft", "steps": 300, "optim.lr": 5e-4}
LESSONS |= {"rollout.prompts": 32, "optim.warmup": 20, "optim.schedule": "linear", "eval.every": 0}
RL = {"steps": 15, "rollout.prompts": 8, "rollout.samples": 8, "optim.lr": 1e-4}
RL |= {"eval.every": 15, "eval.samples": 1, "task.holdout": 256}


def record(rng: random.Random) -> list[str]:
    return [f"{label}{rng.randrange(10)}" for label in LABELS]


def lesson(rng: random.Random) -> dict[str, str]:
    """A note on any one field, or the answer for any label from such a note or from none."""
    fields = record(rng)
    note = rng.choice(fields)
    asked = note if rng.random() < 0.7 else rng.choice(fields)
    if rng.random() < 0.6:
        return {"question": f"{' '.join(fields)} note:", "answer": note}
    return {"question": f"({note if rng.random() < 0.9 else '--'}) {asked[0]}=", "answer": asked[1]}


def useful_notes(stage) -> float:
    """The share of the notes that hold the field which is asked for."""
    opened = (rollout["messages"] for rollout in stage.rollouts)
    return fmean(m[1]["content"][:1] == "c" and m[1]["content"] in m[0]["content"] for m in opened)


def main(seeds: list[int]) -> dict:
    rng = random.Random(0)
    lessons = [lesson(rng) for _ in range(20_000)]
    model = ramet.train(SHARED | LESSONS | {"out": OUT / "lessons"}, train_dataset=lessons).out
    rows = [{"record": text} for text in sorted({" ".join(record(rng)) for _ in range(2000)})]
    results: dict = {}
    for name, agent in (("note", run), ("control", control)):
        for seed in seeds:
            placed = {"model": model / "model", "seed": seed, "out": OUT / f"{name}-{seed}"}
            stages = ramet.train(SHARED | RL | placed, train_dataset=rows, agent=agent).stages
            results.setdefault(name, {})[seed] = {
                "pass@1": [stage.metrics["pass@1"] for stage in stages],
                "useful_notes": [*map(useful_notes, stages)],
            }
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+")
    seeds = parser.parse_args().seeds
    print(json.dumps(results := main(seeds or [1, 2, 3])))
    if seeds is None:
        keep("notes", results)
