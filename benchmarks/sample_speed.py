"""Whether `ramet sample` generates as fast as evaluation does, and what memory it takes.

python benchmarks/sample_speed.py [--memory]

Both get the same rows and seeds, so they generate the same tokens. The large input is several times
what `sample` has under way at once. With --memory, a tiny random model samples long files instead.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ramet

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from helpers.tiny import read_rows, save_tiny, write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "task.name": "gsm8k",
    "eval.samples": 4,
    "eval.max_tokens": 16,
    "rollout.max_rows": 32,
    "precision": "fp32",
}
SIZES = {"small": 8, "large": 72}


def write_problems(count: int) -> str:
    rows = [{"question": f"What is {n} plus {n % 89}?", "answer": n + n % 89} for n in range(count)]
    write_rows(Path(f"{count}.jsonl"), rows)
    return f"{count}.jsonl"


def evaluate(file: str) -> int:
    """Returns how many tokens it has generated, as `sample` does."""
    settings = {"model": MODEL, "task.eval": file, "eval.greedy": False}
    return sum(row["tokens"] for row in ramet.evaluate(settings | SETTINGS).stages[0].rollouts)


def sample(file: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        out = ramet.sample(MODEL, file, Path(folder, "out.jsonl"), overrides=SETTINGS)
        return sum(verdict["tokens"] for row in read_rows(out) for verdict in row["verdicts"])


def timed(work: Callable[[], int]) -> tuple[float, int]:
    start = time.perf_counter()
    tokens = work()
    return time.perf_counter() - start, tokens


def compare_speed() -> None:
    """The times are of whole calls, with loading the model and writing the output."""
    sample(write_problems(1))  # Imports, and the timing of kernels.
    for size, count in SIZES.items():
        for work in (evaluate, sample):
            seconds, tokens = timed(partial(work, write_problems(count)))
            figures = f"{tokens:5} tokens in {seconds:5.1f} s, {tokens / seconds:4.0f} a second"
            print(f"{size}, {count:3} rows: {work.__name__:8} {figures}", flush=True)


def compare_memory() -> None:
    model = save_tiny("model")
    for count, samples in ((1_000, 1), (1_000, 32), (32_000, 1)):
        command = [sys.executable, "-m", "ramet", "sample", model, write_problems(count)]
        command += [f"--out=out-{count}-{samples}.jsonl", f"--eval.samples={samples}"]
        command += ["--task.name=gsm8k", "--eval.max-tokens=8"]
        _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
        assert status == 0
        print(f"{count:6} rows, {samples:2} responses each: {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true")
    compare = compare_memory if parser.parse_args().memory else compare_speed
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        compare()
