"""Times a GRPO step of ramet and of TRL's GRPOTrainer, one after the other, on the same prompts.

Each runs in a process of its own, on the CPU in fp32. docs/performance.md gives the method.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNTIMED_STEPS = 1


@dataclass(frozen=True)
class Workload:
    prompts: int
    samples: int
    max_tokens: int


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]
    tokens: list[float]
    peak_gb: float

    @property
    def step(self) -> float:
        return fmean(self.seconds[UNTIMED_STEPS:])

    @property
    def generated(self) -> float:
        return fmean(self.tokens[UNTIMED_STEPS:])


WORKLOADS = {"short": Workload(4, 8, 64), "long": Workload(2, 8, 256)}


def run(command: list[object], log: Path) -> float:
    """Runs a command to its end, and returns its peak resident memory in GB."""
    with log.open("w") as file:
        process = subprocess.Popen([str(part) for part in command], stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed:\n{log.read_text()[-3000:]}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def ramet_command(verb: str, data: Path, workload: Workload, steps: int, folder: Path) -> list[str]:
    settings = {
        "model": MODEL,
        "out": folder / "ramet",
        "steps": steps,
        "device": "cpu",
        "precision": "fp32",
        "task.name": "gsm8k",
        "task.train": data,
        "task.reward": f"{HERE / 'coin.py'}:flip",
        "task.workers": 0,  # The coin has a state, and TRL calls it in its own process too.
        "eval.every": 0,
        **{f"rollout.{name}": value for name, value in asdict(workload).items()},
    }
    return [sys.executable, "-m", "ramet", verb, *(f"--{k}={v}" for k, v in settings.items())]


def measure_ramet(
    data: Path, workload: Workload, steps: int, folder: Path, *flags: str
) -> Measurement:
    peak = run(
        [*ramet_command("train", data, workload, steps, folder), *flags], folder / "ramet.log"
    )
    rows = read_lines(folder / "ramet" / "metrics.jsonl")[1:]
    if any(row["train/dead_groups"] for row in rows):
        sys.exit("A group had equal rewards and was skipped, which would flatter ramet.")
    return Measurement([r["time/step"] for r in rows], [r["tokens/completion"] for r in rows], peak)


def measure_trl(python: str, workload: Workload, steps: int, folder: Path) -> Measurement:
    """TRL gets the rendered prompts that ramet has just trained on, in the same order."""
    files = [folder / "ramet" / "rollouts" / f"train-{step}.jsonl" for step in range(1, steps + 1)]
    texts = [row["prompt"] for file in files for row in read_lines(file)[:: workload.samples]]
    job = {"model": MODEL, "steps": steps, "texts": texts, **asdict(workload)}
    (folder / "job.json").write_text(json.dumps(job))
    peak = run([python, HERE / "trl_grpo.py", folder], folder / "trl.log")
    return Measurement(**json.loads((folder / "trl.json").read_text()), peak_gb=peak)


def report(name: str, ramet: Measurement, trl: Measurement) -> None:
    print(f"\n{name:<7}  s a step  tokens a step  peak GB  each step, s (the first is not counted)")
    for trainer, found in (("ramet", ramet), ("TRL", trl)):
        each = " ".join(f"{seconds:.1f}" for seconds in found.seconds)
        print(
            f"{trainer:<7} {found.step:9.1f} {found.generated:14.0f} {found.peak_gb:8.2f}  {each}"
        )
    speed = trl.step / ramet.step
    print(
        f"ramet has {speed:.2f} times TRL's speed ({speed * ramet.generated / trl.generated:.2f} "
        f"a generated token) and {ramet.peak_gb / trl.peak_gb:.2f} of its peak memory.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a JSON Lines file of GSM8K problems")
    parser.add_argument("--trl-python", required=True, help="the Python of an environment with TRL")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, choices=range(1, 21), default=3, metavar="TIMED")
    options = parser.parse_args()
    steps = UNTIMED_STEPS + options.steps
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            ramet = measure_ramet(options.gsm8k, WORKLOADS[name], steps, Path(folder))
            report(
                name, ramet, measure_trl(options.trl_python, WORKLOADS[name], steps, Path(folder))
            )


if __name__ == "__main__":
    main()
