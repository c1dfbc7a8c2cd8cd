"""How fast code is graded, what an endless loop costs, and how fast a judge's calls go.

python benchmarks/code_speed.py DATA
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import ramet

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from helpers.judge import serving_judge
from helpers.tiny import save_tiny, write_rows

SLOW_PROBLEM = 123
"""Its reference solution computes for seconds, which would hide what grading itself costs."""
LOOP = "while True: pass"
Row = dict[str, Any]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def evaluate(rows: Sequence[Row], **settings: Any) -> tuple[float, float]:
    """The seconds and pass@1 of `ramet.evaluate` on saved responses, with reading the file."""
    with tempfile.TemporaryDirectory() as folder:
        file = write_rows(Path(folder, "responses.jsonl"), rows)
        overrides = {"task.name": "code", "eval.k": 1, **settings}
        seconds, result = timed(partial(ramet.evaluate, file, overrides=overrides))
    return seconds, result.metrics["eval/pass@1"]


def report(what: str, count: int, seconds: float, share: float) -> None:
    print(f"{what:52} {count / seconds:6.0f} a second, {share:.3f} of {count} pass", flush=True)


def in_two_threads(what: str, passes: Callable[[Row], bool], rows: Sequence[Row]) -> None:
    with ThreadPoolExecutor(2) as threads:
        seconds, passed = timed(lambda: [*threads.map(passes, rows)])
    report(what, len(rows), seconds, fmean(passed))


def program(row: Row) -> str:
    return "\n".join(["import math, sys", row["code"], *row["test_list"]])


def plain_python(row: Row) -> bool:
    """Unconfined, which is safe only because these are the data set's own solutions."""
    return subprocess.run([sys.executable, "-c", program(row)], capture_output=True).returncode == 0


def summing_problem(number: int, tests: int) -> Row:
    pairs = [(number + 10, i + 10) for i in range(tests)]
    table = {"inputs": [f"{a} {b}" for a, b in pairs], "outputs": [str(a + b) for a, b in pairs]}
    response = "print(sum(map(int, input().split())))"
    return {"question": f"Add ({number}).", "input_output": table, "response": response}


def overlap() -> None:
    """A random model writes the responses, and each one's tests begin with a sleep."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        model = save_tiny(Path(folder, "model"), max_position_embeddings=4096, **sizes)
        settings = {"model": model, "task.name": "code", "eval.samples": 4}
        settings |= {"rollout.max_tokens": 256, "rollout.max_rows": 16, "rollout.compile": False}
        for sleep in (0, 0, 0.5):  # The first warms up.
            test = f"import time\nslept = time.sleep({sleep})\ndef check(f): assert f()"
            rows = [{"question": f"{n}?", "test": test, "entry_point": "f"} for n in range(32)]
            both, _ = timed(partial(ramet.evaluate, settings, eval_dataset=rows))
            alone, _ = evaluate([row | {"response": "x"} for row in rows] * 4)
            print(
                f"128 tests that sleep {sleep} s: {alone:.1f} s alone, {both:.1f} s with generating"
            )


def main(data: Path) -> None:
    lines = (data / "mbpp" / "sanitized.jsonl").read_text().splitlines()
    every = [row | {"response": row["code"]} for row in map(json.loads, lines)]
    mbpp = [row for row in every if row["task_id"] != SLOW_PROBLEM]
    with gzip.open(data / "humaneval" / "HumanEval.jsonl.gz") as file:
        humaneval = [row | {"response": row["canonical_solution"]} for row in map(json.loads, file)]
    print(f"Starting and proving the sandbox: {timed(partial(ramet.run_python, ''))[0]:.2f} s")
    in_two_threads("MBPP, a plain Python for each", plain_python, mbpp)
    workloads = {
        "MBPP": mbpp,
        "MBPP, with its slow solution": every,
        "MBPP, ten times": mbpp * 10,
        "HumanEval": humaneval,
        "Standard input, 1 test": [summing_problem(n, 1) for n in range(400)],
        "Standard input, 20 tests": [summing_problem(n, 20) for n in range(40)],
    }
    for name, rows in workloads.items():
        report(f"{name}, ramet.evaluate", len(rows), *evaluate(rows))
    grader = ramet.grader("code")
    in_two_threads("MBPP, ramet.grader", lambda row: grader(row["response"], row).correct, mbpp)
    in_two_threads("MBPP, run_python", lambda r: ramet.run_python(program(r)).status == "ok", mbpp)
    for loops in (0, 1, 8):
        rows = [{**row, "response": LOOP} for row in mbpp[:loops]] + mbpp[loops:]
        seconds, _ = evaluate(rows, **{"task.timeout": 1})
        print(f"MBPP with {loops} endless loops, at a limit of 1 s: {seconds:.1f} s")
    overlap()
    with serving_judge() as server:
        rows = [{"question": "?", "answer": n, "response": str(n)} for n in range(2000)]
        judge = {"task.name": "custom", "task.reward": "judge", "judge.model": "stand-in"}
        seconds, share = evaluate(rows, **judge, **{"judge.base_url": server.url})
        report("A judge that answers at once, in this process", len(rows), seconds, share)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    main(parser.parse_args().data)
