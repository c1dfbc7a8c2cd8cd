"""Times a GRPO step of ramet and of TRL's GRPOTrainer, one after the other, on the same prompts.

Each runs in a process of its own, on the CPU. docs/performance.md gives the method.
"""

import argparse
import json
import os
import re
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
    task: str = "gsm8k"
    file: str = "gsm8k/train.jsonl"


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


WORKLOADS = {
    "short": Workload(4, 8, 64),
    "long": Workload(2, 8, 256),
    "choice": Workload(4, 8, 8, "choice", "sciknoweval/physics/train.jsonl"),
}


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


def ramet_flags(data: Path, workload: Workload, steps: int, folder: Path) -> list[str]:
    settings = {
        "model": MODEL,
        "out": folder / "ramet",
        "steps": steps,
        "device": "cpu",
        "task.name": workload.task,
        "task.train": data / workload.file,
        "task.reward": f"{HERE / 'coin.py'}:flip",
        "task.workers": 0,  # The coin has a state, and TRL calls it in its own process too.
        "eval.every": 0,
        "rollout.prompts": workload.prompts,
        "rollout.samples": workload.samples,
        "rollout.max_tokens": workload.max_tokens,
    }
    return [f"--{key}={value}" for key, value in settings.items()]


def measure_ramet(
    data: Path, workload: Workload, steps: int, folder: Path, *flags: str
) -> Measurement:
    command = [sys.executable, HERE / "phases.py", folder / "phases.json", "train", *flags]
    peak = run([*command, *ramet_flags(data, workload, steps, folder)], folder / "ramet.log")
    rows = read_lines(folder / "ramet" / "metrics.jsonl")[1:]
    if any(row["train/dead_groups"] for row in rows):
        sys.exit("A group had equal rewards and was skipped, which would flatter ramet.")
    return Measurement([r["time/step"] for r in rows], [r["tokens/completion"] for r in rows], peak)


def measure_trl(
    python: str, workload: Workload, steps: int, folder: Path, precision: str
) -> Measurement:
    """TRL gets the rendered prompts that ramet has just trained on, in the same order."""
    files = [folder / "ramet" / "rollouts" / f"train-{step}.jsonl" for step in range(1, steps + 1)]
    texts = [row["prompt"] for file in files for row in read_lines(file)[:: workload.samples]]
    job = {
        "model": MODEL,
        "steps": steps,
        "texts": texts,
        "cpu": True,
        "bf16": precision == "bf16",
        **asdict(workload),
    }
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


def report_shares(folder: Path, limits: dict[str, float]) -> None:
    """A decode step is bound by its products or by reading the weights, whichever is slower."""
    steps = json.loads((folder / "phases.json").read_text())[UNTIMED_STEPS:]
    rows = read_lines(folder / "ramet" / "metrics.jsonl")[1 + UNTIMED_STEPS :]
    rate, bandwidth = limits["flops"], limits["bytes"]
    prefill = fmean(step["prefill"]["seconds"] for step in steps)
    phases = {
        "prefill": (prefill, [step["prefill"]["flops"] / rate for step in steps]),
        "decode": (
            fmean(row["time/rollout"] for row in rows) - prefill,
            [sum(max(f / rate, b / bandwidth) for f, b in step["decode"]) for step in steps],
        ),
        "update": (fmean(row["time/update"] for row in rows), [s["update"] / rate for s in steps]),
    }
    for name, (seconds, least) in phases.items():
        print(f"  {name:<8}{seconds:6.1f} s, {fmean(least) / seconds:.0%} of the processor's limit")
    print(f"  {fmean(row['tokens/prompt'] for row in rows):.0f} prompt tokens a step", flush=True)


def report_check(flags: list[str], real: Measurement) -> None:
    command = [sys.executable, "-m", "ramet", "check", *flags]
    text = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    for label, unit, found in (("Time a step", "s", real.step), ("Memory", "GB", real.peak_gb)):
        expected = float(re.search(rf"^{label} +([\d.]+) {unit}", text, re.MULTILINE)[1])
        print(f"  ramet check expects {expected} {unit}: {expected / found - 1:+.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that the tests use")
    parser.add_argument("--trl-python", required=True, help="the Python of an environment with TRL")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, choices=range(1, 21), default=3, metavar="TIMED")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--check", action="store_true", help="compare what `ramet check` expects")
    options = parser.parse_args()
    data, steps, precision = options.data, UNTIMED_STEPS + options.steps, options.precision
    limits = json.loads(subprocess.check_output([sys.executable, HERE / "phases.py", precision]))
    print(f"This processor: {limits['flops'] / 1e9:.0f} GFLOP/s, {limits['bytes'] / 1e9:.1f} GB/s")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            workload, folder, flag = WORKLOADS[name], Path(scratch), f"--precision={precision}"
            ramet = measure_ramet(data, workload, steps, folder, flag)
            report(name, ramet, measure_trl(options.trl_python, workload, steps, folder, precision))
            report_shares(folder, limits)
            if options.check:
                report_check([*ramet_flags(data, workload, steps, folder / "new"), flag], ramet)


if __name__ == "__main__":
    main()
