"""Times each way to train on the `short` workload, and then `eval` and `chat`.

Each is beside TRL or `generate`, where that has the same. docs/benchmarks.md gives the method.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from step_speed import (
    MODEL,
    UNTIMED_STEPS,
    WORKLOADS,
    Measurement,
    measure_ramet,
    measure_trl,
    read_lines,
)

SHORT = WORKLOADS["short"]
SOLUTIONS = 16
FLAGS = {
    "grpo": [],
    "lora": ["--lora.rank=16"],
    "nf4": ["--lora.rank=16", "--lora.quantize=nf4"],
    "sdpo": ["--algorithm.name=sdpo", "--algorithm.policy-weight=0", "--teacher.max-dissent=1"],
    "sft": ["--algorithm.name=sft", f"--rollout.prompts={SOLUTIONS}", "--rollout.max-tokens=512"],
    "ppo": ["--algorithm.name=ppo"],
    "adaptive": ["--prompting.mode=adaptive", "--curriculum.objective=advantage"],
}
IN_TRL = ("grpo", "lora", "nf4", "sdpo", "sft")
COMMANDS = ("eval", "chat")


def describe(measured: Measurement) -> str:
    return (
        f"{measured.step:.1f} s and {measured.generated:.0f} tokens a step, "
        f"{measured.peak_gb:.2f} GB, {measured.start_seconds:.1f} s to the first step"
    )


def time_training(name: str, options: argparse.Namespace, folder: Path) -> None:
    steps, flags = UNTIMED_STEPS + options.steps, [f"--precision={options.precision}", *FLAGS[name]]
    pairs = []
    if name == "sft":  # Every step of either trainer is on the same solutions.
        rows = read_lines(options.data / SHORT.file)[:SOLUTIONS]
        pairs = [{"prompt": row["question"], "completion": row["answer"]} for row in rows]
        (folder / "pairs.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs))
        flags += [f"--task.train={folder / 'pairs.jsonl'}", "--task.name=auto", "--task.reward=[]"]
    ramet = measure_ramet(options.data, SHORT, steps, folder, *flags)
    print(f"{name}: {describe(ramet)}", flush=True)
    if options.trl_python and name in IN_TRL:
        job = {"variant": name, "pairs": pairs}
        trl = measure_trl(options.trl_python, SHORT, steps, folder, options.precision, **job)
        print(f"  TRL: {describe(trl)}. ramet is {trl.step / ramet.step:.1f} times as fast")


def time_command(name: str, options: argparse.Namespace) -> None:
    """`eval` is 16 problems of 8 samples, and `chat` is four replies, one after the other."""
    flags = [f"--model={MODEL}", "--device=cpu", f"--precision={options.precision}"]
    flags += [f"--task.name={SHORT.task}", f"--task.train={options.data / SHORT.file}"]
    flags += ["--eval.problems=16", "--eval.samples=8", "--eval.max-tokens=128"]
    for engine in ("native", "transformers"):
        start = time.perf_counter()
        command = [sys.executable, "-m", "ramet", name, *flags, f"--rollout.engine={engine}"]
        subprocess.run(command, input=b"\n" * 4, capture_output=True, check=True)
        print(f"{name}, with the {engine} engine: {time.perf_counter() - start:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that the tests use")
    parser.add_argument("--trl-python", help="the Python of an environment with TRL")
    parser.add_argument("--steps", type=int, choices=range(1, 21), default=1, metavar="TIMED")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    features = [*FLAGS, *COMMANDS]
    parser.add_argument("--features", nargs="+", choices=features, default=features)
    options = parser.parse_args()
    for name in options.features:
        if name in COMMANDS:
            time_command(name, options)
        else:
            with tempfile.TemporaryDirectory() as folder:
                time_training(name, options, Path(folder))


if __name__ == "__main__":
    main()
