"""Times the loading of a million Countdown rows, and grading against a training step."""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from step_speed import WORKLOADS, measure_ramet, read_lines, run

import ramet
from ramet.rewards.grader import Grader
from ramet.rewards.inputs import GradeRequest
from ramet.tasks.registry import Tasks
from ramet.types import Completion, Problem, Trajectory

ROWS = 1_000_000
RESPONSES = WORKLOADS["short"].prompts * WORKLOADS["short"].samples
STEPS = 10


def loading(folder: Path, *, solvable: bool) -> None:
    """Random targets are the most work for the solver, and solvable ones for all that follows."""
    rng = np.random.default_rng(0)
    offsets = np.concatenate([[0], rng.integers(3, 5, ROWS).cumsum()])
    values = rng.integers(1, 100, offsets[-1])
    numbers = pa.ListArray.from_arrays(offsets, values)
    sums = abs(np.add.reduceat(values * rng.choice([-1, 1], len(values)), offsets[:-1]))
    targets = sums if solvable else rng.integers(10, 101, ROWS)
    path = folder / "puzzles.parquet"
    pq.write_table(pa.table({"nums": numbers, "target": targets}), path)
    flags = [f"--task.train={path}", f"--out={folder / 'run'}", "--steps=0", "--eval.every=0"]
    start = time.time()
    peak = run([sys.executable, Path(__file__), "ready", *flags], folder / "log")
    print((folder / "log").read_text().replace(f"{folder}/", ""), end="")
    print(f"{ROWS:,} rows are ready in {time.time() - start:.1f} s, at a peak of {peak:.2f} GB.")


def until_ready(flags: list[str]) -> None:
    """`ramet train`, up to the moment at which it would load the model's weights."""
    from ramet.cli.main import main
    from ramet.launch.local import ModelSetup

    ModelSetup.build_policy = lambda setup: sys.exit(0)
    sys.exit(main(["train", *flags]) or "The run did not reach the model.")


def grading_seconds(name: str, cases: list[tuple[dict, str]], **task: object) -> list[float]:
    """For each step's worth of responses, all given at once with no generation to hide behind."""
    seconds = []
    with (
        closing(Tasks(ramet.load_config(None, {"task": task}).task)) as tasks,
        closing(Grader(tasks, 64)) as grader,
    ):
        attempts = [
            GradeRequest(
                Problem("", tasks[name].read(row), kind=name),
                Trajectory.of_reply(text, Completion((), (), 0, False)),
            )
            for row, text in cases
        ]
        size = len(cases) // STEPS
        for at in range(0, len(cases), size):
            start = time.perf_counter()
            grader.grade_all([attempts[at : at + size]], "grade")
            seconds.append(time.perf_counter() - start)
    return seconds


def grading(data: Path, folder: Path) -> None:
    """Each problem is answered with the next one's real solution, so no comparison is trivial."""
    step = measure_ramet(data, WORKLOADS["short"], 2, folder).step
    print(
        f"A `short` training step of {RESPONSES} responses takes {step:.1f} s. Grading them takes:"
    )
    files = {
        "countdown": "countdown/train.jsonl",
        "gsm8k": "gsm8k/test.jsonl",
        "math": "math500/test.jsonl",
        "choice": "sciknoweval/physics/test.jsonl",
    }
    tasks = Tasks(ramet.Config().task)
    for name, file in files.items():
        rows = (read_lines(data / file) * STEPS)[: RESPONSES * STEPS + 1]
        cases = [(row, tasks[name].solution(other)) for row, other in pairwise(rows)]
        first, *rest = grading_seconds(name, cases)
        mean = sum(rest) / len(rest)
        print(
            f"  {name:<10} {mean * 1000:6.1f} ms, {mean / step:.2%} ({first:.2f} s the first time)"
        )
    (folder / "slow.py").write_text("import time\nscore = lambda r, p: time.sleep(1) or 1")
    slow = [({}, "")] * 64 * STEPS
    first, *rest = grading_seconds("custom", slow, reward=f"{folder}/slow.py:score")
    print(f"64 one-second rewards take {max(rest):.2f} s at most ({first:.2f} s the first time).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that the tests use")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder:
        loading(Path(folder), solvable=True)
        loading(Path(folder), solvable=False)
        grading(data, Path(folder))


if __name__ == "__main__":
    until_ready(sys.argv[2:]) if sys.argv[1:2] == ["ready"] else main()
