"""Tabulates finished quickstart runs: pass rates at each stage, and how varied the answers are."""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

COLUMNS = ["base", "warm", "RL", "RL adds", "warm@4", "RL@4", "shapes", "commonest"]


def figures(run: Path) -> list[float]:
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    first, last = metrics[0], metrics[-1]
    lines = (run / "rollouts" / f"eval-{last['step']}.jsonl").read_text().splitlines()
    # A shape is an answer without its numbers, such as n*n-n.
    right = [row["answer"] for row in map(json.loads, lines) if row["correct"]]
    shapes = Counter(re.sub(r"\d+", "n", answer.replace(" ", "")) for answer in right)
    rates = [first["base/pass@1"], first["eval/pass@1"], last["eval/pass@1"]]
    rates += [rates[2] - rates[1], first["eval/pass@4"], last["eval/pass@4"]]
    return [*rates, len(shapes), max(shapes.values(), default=0) / max(len(right), 1)]


def main(runs: list[str]) -> None:
    rows = {run: figures(Path(run)) for run in runs}
    rows["mean"] = [fmean(column) for column in zip(*rows.values(), strict=True)]
    print(*(f"{name:>9}" for name in COLUMNS))
    for name, values in rows.items():
        print(*(f"{value:9.3f}" for value in values), name)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit("usage: quickstart_seeds.py RUN_DIR ..."))
