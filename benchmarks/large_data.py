"""Time and memory from the command to its first step, on made-up data of real layouts and sizes.

The model is loaded, and the evaluation before the first step is off. docs/benchmarks.md gives the
figures.
"""

import random
import sys
import tempfile
import time
import uuid
from pathlib import Path

from step_speed import run

DISTINCT, COPIES, TEXTBOOK = 17_917, 100, 2_818
PROMPT = (
    "Solve the problem below, step by step. Your last line must have the form Answer: $Answer, "
    "where $Answer is the result.\n\n{}\n\nRemember to put the result on a line of its own."
)
WORDS = "let the sum of all positive integers $n$ such that $x^2$ triangle $ABC$ find be"


def question(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS.split(), k=rng.randint(40, 120)))


def write_dapo(path: Path) -> None:
    """DAPO-Math-17k's layout: verl's rows, the whole set a hundred times over."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = random.Random(0)
    rows = [
        {
            "data_source": "math_dapo",
            "prompt": [{"content": PROMPT.format(question(rng)), "role": "user"}],
            "ability": "MATH",
            "reward_model": {"ground_truth": str(rng.randint(0, 9999)), "style": "rule"},
            "extra_info": {"index": str(uuid.UUID(int=rng.getrandbits(128)))},
        }
        for _ in range(DISTINCT)
    ]
    pq.write_table(pa.concat_tables([pa.Table.from_pylist(rows)] * COPIES), path)


def write_textbook(path: Path) -> None:
    """Every answer is another expression in variables, which only the LaTeX parser can read."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = random.Random(0)
    terms = [r"\frac{{{0}^2+3}}{{{1}}}", r"\sqrt{{{0}+{1}}}", r"\sin({0})e^{{{1}}}", "2{0}^3{1}"]

    def answer() -> str:
        return "+".join(rng.choice(terms).format(*rng.sample("abcxyzt", 2)) for _ in range(3))

    rows = [{"problem": question(rng), "answer": answer()} for _ in range(TEXTBOOK)]
    pq.write_table(pa.Table.from_pylist(rows), path)


def until_first_step(path: str, out: str) -> None:
    from ramet.cli.main import main
    from ramet.rollout.buffer import RolloutBuffer

    RolloutBuffer.next_batch = lambda *_: sys.exit(0)
    flags = ["--task.name=math", f"--task.train={path}", f"--out={out}", "--eval.every=0"]
    sys.exit(main(["train", *flags]) or "The run did not reach its first step.")


def measure(name: str, writer: str, folder: Path) -> None:
    path = folder / f"{writer}.parquet"
    run([sys.executable, __file__, writer, path], folder / "log")  # Or its memory would count.
    start = time.perf_counter()
    peak = run([sys.executable, __file__, "train", path, folder / writer], folder / "log")
    print(f"{name}: the first step begins after {time.perf_counter() - start:.0f} s, {peak:.2f} GB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        until_first_step(*sys.argv[2:])
    elif sys.argv[1:]:
        {"dapo": write_dapo, "textbook": write_textbook}[sys.argv[1]](Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            measure(f"{DISTINCT * COPIES:,} rows, {DISTINCT:,} distinct", "dapo", Path(scratch))
            measure(f"{TEXTBOOK:,} symbolic answers", "textbook", Path(scratch))
