"""Times a GRPO step of ramet and of TRL's GRPOTrainer, one after the other, on the same prompts.

Each runs in a process of its own, on the CPU. docs/benchmarks.md gives the method.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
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
    start_seconds: float = 0.0
    """From the command to the first step."""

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
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file)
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
    phases = folder / "phases.json"
    command = [sys.executable, HERE / "phases.py", phases, "train"]
    command += [*ramet_flags(data, workload, steps, folder), *flags]
    folder.mkdir(exist_ok=True)
    start = time.time()
    peak = run(command, folder / "ramet.log")
    rows = read_lines(folder / "ramet" / "metrics.jsonl")[1:]
    if any(row.get("train/dead_groups") for row in rows):
        sys.exit("A group had equal rewards and was skipped, which would flatter ramet.")
    seconds, tokens = ([row[key] for row in rows] for key in ("time/step", "tokens/completion"))
    first_step = json.loads(phases.read_text())["first_step"]
    return Measurement(seconds, tokens, peak, first_step - start)


def measure_trl(
    python: str, workload: Workload, steps: int, folder: Path, precision: str, **job: object
) -> Measurement:
    """TRL gets the rendered prompts that ramet has just trained on, in the same order."""
    files = [folder / "ramet" / "rollouts" / f"train-{step}.jsonl" for step in range(1, steps + 1)]
    rows = (row for file in filter(Path.exists, files) for row in read_lines(file))
    texts = [row["prompt"] for row in rows][:: workload.samples]
    job = {"model": MODEL, "steps": steps, "texts": texts, "cpu": True} | asdict(workload) | job
    (folder / "job.json").write_text(json.dumps(job | {"bf16": precision == "bf16"}))
    start = time.time()
    peak = run([python, HERE / "trl_grpo.py", folder], folder / "trl.log")
    timed = json.loads((folder / "trl.json").read_text())
    return Measurement(timed["seconds"], timed["tokens"], peak, timed["first_step"] - start)


def measure_llama(python: str, program: str, workload: Workload, folder: Path) -> float:
    """Its tokens a second, with prompts of the mean length of those that ramet has just read."""
    length = fmean(row["tokens/prompt"] for row in timed_rows(folder)) / workload.prompts
    job = {"model": MODEL, "prompt_tokens": round(length)}
    (folder / "job.json").write_text(json.dumps(job | asdict(workload)))
    run([python, HERE / "llama_cpp.py", program, folder], folder / "llama.log")
    measured = json.loads((folder / "llama.json").read_text())
    return measured["tokens"] / measured["seconds"]


def timed_rows(folder: Path) -> list[dict]:
    return read_lines(folder / "ramet" / "metrics.jsonl")[1 + UNTIMED_STEPS :]


def report(trainer: str, measured: Measurement) -> None:
    each = " ".join(f"{seconds:.1f}" for seconds in measured.seconds)
    print(
        f"{trainer}: {measured.step:.1f} s and {measured.generated:.0f} tokens a step, "
        f"{measured.peak_gb:.2f} GB. Each step, of which the first is not counted: {each}",
        flush=True,
    )


def report_against(ramet: Measurement, trl: Measurement) -> None:
    speed = trl.step / ramet.step
    print(
        f"  {speed:.2f} times TRL's speed ({speed * ramet.generated / trl.generated:.2f} a "
        f"generated token), in {ramet.peak_gb / trl.peak_gb:.2f} of its peak memory\n"
        f"  {ramet.start_seconds:.0f} s to the first step, against {trl.start_seconds:.0f}"
    )


def report_generation(folder: Path, llama: float) -> None:
    rows = timed_rows(folder)
    rate = sum(row["tokens/completion"] for row in rows) / sum(row["time/rollout"] for row in rows)
    print(
        f"  generates {rate:.0f} tokens a second, {rate / llama:.2f} times llama.cpp's {llama:.0f}"
    )


def report_shares(folder: Path, limits: dict[str, float]) -> None:
    """A decode step is bound by its products or by reading the weights, whichever is slower."""
    steps = json.loads((folder / "phases.json").read_text())["steps"][UNTIMED_STEPS:]
    rows = timed_rows(folder)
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
    for label, unit, measured in (("Time a step", "s", real.step), ("Memory", "GB", real.peak_gb)):
        expected = float(re.search(rf"^{label} +([\d.]+) {unit}", text, re.MULTILINE)[1])
        print(
            f"  ramet check expects {expected} {unit}: {expected / measured - 1:+.0%}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that the tests use")
    parser.add_argument("--trl-python", help="the Python of an environment with TRL")
    parser.add_argument("--model", default=MODEL, help="such as a folder from random_models.py")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, choices=range(1, 21), default=3, metavar="TIMED")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--llama", metavar="PROGRAM", help="llama.cpp's llama-batched-bench")
    parser.add_argument("--check", action="store_true", help="compare what `ramet check` expects")
    options = parser.parse_args()
    if options.llama and (options.precision, options.model) != ("fp32", MODEL):
        parser.error("llama.cpp is compared only in fp32, on the default model")
    data, steps, precision = options.data, UNTIMED_STEPS + options.steps, options.precision
    limits = json.loads(subprocess.check_output([sys.executable, HERE / "phases.py", precision]))
    print(f"This processor: {limits['flops'] / 1e9:.0f} GFLOP/s, {limits['bytes'] / 1e9:.1f} GB/s")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            workload, python = WORKLOADS[name], options.trl_python
            eager, compiled = Path(scratch, "eager"), Path(scratch, "compiled")
            common = [f"--model={options.model}", f"--precision={precision}"]
            flags = {
                f: [*common, f"--rollout.compile={str(f == compiled).lower()}"]
                for f in (eager, compiled)
            }
            # An empty cache, so that the time of compiling is that of a first run.
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(scratch, "kernels"))
            print(f"\n{name}, in {precision}")
            runs = {}
            for folder, extra in flags.items():
                runs[folder] = measure_ramet(data, workload, steps, folder, *extra)
                report(f"ramet, {folder.name}", runs[folder])
                report_shares(folder, limits)
            llama = options.llama and measure_llama(python, options.llama, workload, eager)
            if python:
                trl = measure_trl(python, workload, steps, eager, precision, model=options.model)
                report("TRL", trl)
                for folder, measured in runs.items():
                    print(f"ramet, {folder.name}:")
                    report_against(measured, trl)
                    if llama:
                        report_generation(folder, llama)
            if options.check:
                new = ramet_flags(data, workload, steps, Path(scratch, "new"))
                report_check([*new, *flags[eager]], runs[eager])


if __name__ == "__main__":
    main()
