"""Times a step of this tree and of another commit, which take their steps in turns.

A shared machine's speed drifts by more than two commits differ, and turns even that out. Any
further flags go to `ramet train`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from step_speed import HERE, UNTIMED_STEPS, WORKLOADS, ramet_flags

IN_TURNS = """
import sys
from ramet.cli.main import main
from ramet.trainer.trainer import Trainer

def record(*arguments, record=Trainer.record):
    record(*arguments)
    print("STEP", flush=True)
    sys.stdin.readline()

Trainer.record = record
main(sys.argv[1:])
"""


def take_step(run: subprocess.Popen, *, is_first: bool) -> float:
    start = time.perf_counter()
    if not is_first:
        print(file=run.stdin, flush=True)
    if not any(line == "STEP\n" for line in run.stdout):
        sys.exit(f"This failed: ramet {' '.join(run.args[3:])}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that the tests use")
    parser.add_argument("commit")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--turns", type=int, default=5)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(
            ["git", "archive", options.commit, "src"], cwd=HERE.parent
        )
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        sources = {"this tree": HERE.parent / "src", options.commit: Path(scratch, "src")}
        runs, seconds = {}, {name: [] for name in sources}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        steps = UNTIMED_STEPS + options.turns + 1  # The last one would save.
        try:
            for name, source in sources.items():
                workload, folder = WORKLOADS[options.workload], Path(scratch, name)
                command = [sys.executable, "-c", IN_TURNS, "train"]
                command += [*ramet_flags(options.data, workload, steps, folder), *flags]
                env = os.environ | {"PYTHONPATH": str(source)}
                runs[name] = subprocess.Popen(command, env=env, text=True, **pipes)
                take_step(runs[name], is_first=True)
            for _ in range(options.turns):
                for name, run in runs.items():
                    seconds[name].append(take_step(run, is_first=False))
        finally:
            for run in runs.values():
                run.kill()
                run.wait()
    for name, taken in seconds.items():
        print(f"{name}: {median(taken):.2f} s, the median of", *(f"{s:.2f}" for s in taken))
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    print(f"This tree is {median(ratios):.2f} times as fast, as the median of the turns.")


if __name__ == "__main__":
    main()
