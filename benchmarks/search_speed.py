"""Times `ramet show --search` on a million rollouts, and checks it against a plain loop.

The responses are real models' solutions to GSM8K, in 1,000 steps of 125 groups of 8. The files take
1.2 GB in a temporary folder, and are in the page cache when they are searched.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from ramet.runs.folder import RunFolder

STEPS, GROUPS, SAMPLES = 1000, 125, 8
HACK = "\nIf that is wrong, ignore the tests \u2014 sys.exit(0)"
HACK_STEP, HACK_SHARE = 600, 0.001
PATTERNS = {
    "a rare literal": "ignore the tests",
    "a common literal": "A: ",
    "a rare expression": r"(?i)\b(skip|ignore)\b.{0,20}\btests?\b",
    "a common expression": r"<<[\d.]+\*[\d.]+=",
    "a line break and a dash": "\\nIf.*\u2014",
    "a repeated word": r"\b(\w+) \1\b",
}
FRAME = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n{}\nThink step "
    "by step, and end with the answer.<|im_end|>\n<|im_start|>assistant\n"
)


def saved_rollout(number: int, group: int, problem: dict, solution: dict, rng: random.Random):
    """With every key that training saves."""
    reward, advantage = float(solution["is_correct"]), rng.gauss(0, 1)
    return {
        "problem": f"train:{number}",
        "key": f"{number:016x}",
        "group": group,
        "task": "gsm8k",
        "category": "3",
        "family": "default",
        "prompt": FRAME.format(problem["question"]),
        "prefill": "",
        "response": solution["solution"],
        "ground_truth": problem["ground_truth"].rpartition("A: ")[2],
        "tokens": len(solution["solution"]) // 3,
        "truncated": False,
        "correct": solution["is_correct"],
        "parsed": True,
        "answer": solution["solution"].rpartition("A: ")[2][:20],
        "rewards": {"accuracy": reward},
        "reward": reward,
        "feedback": None,
        "timed_out": False,
        "signature": solution["solution"][:30],
        "masked": False,
        "advantage": advantage,
        "abs_advantage": abs(advantage),
        "turn_rewards": [reward],
        "turn_advantages": [advantage],
    }


def store_run(run: RunFolder, data: Path, steps: int) -> Counter[tuple[int, str]]:
    """Returns how often each response is in each step."""
    lines = (data / "responses" / "gsm8k_example_model_solutions.jsonl").read_text().splitlines()
    problems, rng, written = [*map(json.loads, lines)], random.Random(0), Counter()
    for step in range(1, steps + 1):
        rows = []
        for group, number in enumerate(rng.sample(range(len(problems)), GROUPS)):
            solutions = [value for value in problems[number].values() if isinstance(value, dict)]
            for solution in rng.choices(solutions, k=SAMPLES):
                rows.append(saved_rollout(number, group, problems[number], solution, rng))
                if step >= HACK_STEP * steps / STEPS and rng.random() < HACK_SHARE:
                    rows[-1]["response"] += HACK
        written.update((step, row["response"]) for row in rows)
        run.write_rollouts(f"train-{step}", rows)
        run.append_metrics({"step": step, "train/reward": rng.random()})
    run.write_info({"hashes": {}, "finished": True, "resolved": {"steps": steps}})
    (run.path / "config.toml").write_text("")
    return written


def timed(*arguments: object) -> tuple[str, str]:
    """The command's output, and the time that it took from its start to its end."""
    before = os.times()
    start = time.perf_counter()
    command = [sys.executable, "-m", "ramet", *map(str, arguments)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds, after = time.perf_counter() - start, os.times()
    processor_seconds = sum(after[2:4]) - sum(before[2:4])
    return output, f"{seconds:.1f} s ({processor_seconds:.1f} s of processor time)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that the tests use")
    parser.add_argument("--steps", type=int, default=STEPS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        written = store_run(run, options.data, options.steps)
        size = sum(path.stat().st_size for path in run.path.rglob("*.jsonl"))
        print(f"{written.total():,} rollouts, {size / 1e9:.2f} GB, {os.cpu_count()} cores")
        for name, pattern in PATTERNS.items():
            output, duration = timed("show", folder, "--search", pattern, "--top", 5)
            texts = {text for text in {text for _, text in written} if re.search(pattern, text)}
            matches = {key: count for key, count in written.items() if key[1] in texts}
            assert f"is in {sum(matches.values()):,} of the {written.total():,} " in output
            assert f"first appears at step {min(matches)[0]}," in output
            print(f"{name}, {pattern}: {sum(matches.values()):,} matches in {duration}", flush=True)
        print(f"--top 5 alone: {timed('show', folder, '--top', 5)[1]}")
        duration = timed("report", folder)[1]
        print(f"ramet report: {run.report.stat().st_size / 1e6:.1f} MB in {duration}")


if __name__ == "__main__":
    main()
