"""How memory and time grow with a run's size, on a tiny random model and one thread.

Each run is the whole command in a process of its own. docs/benchmarks.md gives the figures.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from helpers.runs import SETTINGS
from helpers.tiny import save_tiny, write_rows

REWARD = "def score(r, p):\n    return {'score': sum(r.encode()) % 7, 'feedback': 'No.'}"
ADAPTIVE = ["--prompting.mode=adaptive", "--curriculum.objective=advantage"]
EVERYTHING = [
    *ADAPTIVE,
    "--algorithm.name=ppo",
    "--algorithm.distill_weight=1",
    "--algorithm.kl=0.01",
]


def train(out: str, *flags: str) -> tuple[float, dict[int, float]]:
    """The seconds that it took, and the resident MB as each hundredth step was reached."""
    fixed = ["--eval.every=50", "--checkpoint.every=50", "--eval.problems=8", "--optim.lr=1e-4"]
    command = [sys.executable, "-m", "ramet", "train", "my.toml", f"--out={out}", *fixed, *flags]
    start, memory, quiet = time.monotonic(), {}, subprocess.DEVNULL
    with subprocess.Popen(
        [*command, "--curriculum.category=level"], stdout=quiet, stderr=quiet
    ) as process:
        while process.poll() is None:
            step = 100 * (len(memory) + 1)
            if Path(out, "rollouts", f"train-{step}.jsonl").exists():
                memory[step] = psutil.Process(process.pid).memory_info().rss / 1e6
            time.sleep(0.01)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return time.monotonic() - start, memory


def report(what: str, sizes: list[int], seconds: list[float]) -> None:
    cells = [f"{size:,}: {taken:.2f} s" for size, taken in zip(sizes, seconds, strict=True)]
    print(f"{what:<22} {'   '.join(cells)}   ({seconds[1] / seconds[0]:.1f} times)", flush=True)


def rows(count: int) -> str:
    found = [{"question": f"{i}+1?", "answer": i + 1, "level": i % 10} for i in range(count)]
    return write_rows(Path(f"rows-{count}.jsonl"), found)


def main() -> None:
    Path("reward.py").write_text(REWARD)
    Path("my.toml").write_text(SETTINGS.format(model=save_tiny("tiny")))
    Path(rows(100)).rename("rows.jsonl")
    runs = [train(f"steps-{n}", f"--steps={n}", *EVERYTHING) for n in (100, 1000)]
    report("Steps", [100, 1000], [seconds for seconds, _ in runs])
    print("  resident MB by step:", *(f"{step}: {mb:.0f}" for step, mb in runs[1][1].items()))
    resumed = [train(f"steps-{n}", f"--steps={n + 1}", *EVERYTHING)[0] for n in (100, 1000)]
    report("A resume after steps", [100, 1000], resumed)
    sizes = [100_000, 1_000_000]
    report(
        "Problems",
        sizes,
        [train(f"rows-{n}", f"--task.train={rows(n)}", *ADAPTIVE)[0] for n in sizes],
    )
    sizes = [64, 640]
    whole = [train(f"samples-{n}", f"--rollout.samples={n}", *EVERYTHING)[0] for n in sizes]
    report("Samples", sizes, whole)
    last = [Path(f"samples-{n}", "metrics.jsonl").read_text().splitlines()[1:] for n in sizes]
    report(
        "  their steps alone", sizes, [sum(json.loads(x)["time/step"] for x in own) for own in last]
    )


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
