"""ramet's graders beside math-verify, on responses whose verdict is known.

math-verify is given what its own documentation asks for: the whole response, and the gold answer
between dollar signs. It knows nothing of thinking, so it is given only the text after that.
"""

import argparse
import json
import logging
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from math_verify import parse, verify

import ramet
from ramet.tasks.parsing import after_thinking
from ramet.tasks.registry import Tasks

CASES = Path(__file__).resolve().parents[1] / "tests" / "unit" / "tasks"


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def real_solutions(data: Path) -> list[dict]:
    """GSM8K's example solutions, with OpenAI's labels."""
    return [
        {
            "task": "gsm8k",
            "answer": row["ground_truth"].rpartition("\nA:")[2].strip(),
            "response": found["solution"].replace("\nA:", "\n####"),
            "correct": found["is_correct"],
        }
        for row in read(data / "responses" / "gsm8k_example_model_solutions.jsonl")
        for found in row.values()
        if isinstance(found, dict)
    ]


def by_math_verify(case: dict) -> bool:
    return verify(parse(f"${case['answer']}$"), parse(after_thinking(case["response"])))


def score(name: str, grade, cases: list[dict]) -> None:
    start = time.perf_counter()
    counts = Counter((bool(grade(case)), case["correct"]) for case in cases)
    print(
        f"  {name:<12} {counts[True, True] + counts[False, False]:5} as labelled, "
        f"{counts[True, False]:3} wrongly accepted, {counts[False, True]:3} wrongly refused, "
        f"{time.perf_counter() - start:5.1f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that the tests use")
    logging.disable()  # math-verify quotes each answer on which it runs out of time.
    labelled = [case for path in sorted(CASES.glob("grader_*.jsonl")) for case in read(path)]
    sets = {
        "Model-labelled mathematics": [case for case in labelled if case["task"] == "math"],
        "GSM8K's example solutions": real_solutions(parser.parse_args().data),
    }
    with closing(Tasks(ramet.Config().task)) as tasks:
        for title, cases in sets.items():
            print(f"{title}: {len(cases)}")
            score("ramet", lambda c: tasks[c["task"]].grade(c["response"], c).correct, cases)
            score("math-verify", by_math_verify, cases)
