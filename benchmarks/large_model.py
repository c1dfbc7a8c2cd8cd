"""The memory of SmolLM2-1.7B-Instruct with LoRA, on a CPU under Linux.

`ranks` trains a step on one learner rank and on two, and gives each rank's peak, from loading to
the last save. A Ray worker generates, so no rank holds that copy. The checkpoint of the two ranks
is then resumed on one and on three. `base` gives the bytes that a frozen parameter takes while the
learner's policy and the engine's copy are both loaded, and the engine is generating.
"""

import argparse
import ctypes
import gc
import re
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def status(pid: int, field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(match[1]) if match else 0


def train(out: Path, ranks: int, steps: int, precision: str) -> list[float]:
    """Each rank's largest resident set, in GB."""
    settings = {
        "model": MODEL,
        "out": out,
        "steps": steps,
        "precision": precision,
        "lora.rank": 16,
        "task.name": "countdown",
        "task.puzzles.count": 50,
        "task.style": "direct",
        "task.frame": "raw",
        "task.reward": f"{HERE / 'coin.py'}:flip",
        "task.workers": 0,
        "rollout.prompts": 3,
        "rollout.samples": 2,
        "rollout.max_tokens": 8,
        "optim.activation_checkpointing": "true",
        "eval.every": 0,
        "cluster.mode": "async",
        "cluster.workers": ranks,
    }
    command = [sys.executable, "-m", "ramet", "train", *(f"--{k}={v}" for k, v in settings.items())]
    peaks = {}
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stdout=log, stderr=log) as run:
        while run.poll() is None:
            with suppress(psutil.Error, OSError):
                others = [
                    child for child in run.children() if "ramet.launch.ranks" in child.cmdline()
                ]
                for rank in (run, *others):
                    peaks[rank.pid] = max(peaks.get(rank.pid, 0), status(rank.pid, "VmHWM"))
            time.sleep(0.1)
        log.seek(0)
        text = log.read()
    if run.returncode or ("Resuming after step 1" in text) != (steps == 2):
        sys.exit(text[-3000:])
    return [round(peak / 1e9, 2) for peak in peaks.values()]


def compare_ranks(precision: str, resumes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        [one] = train(Path(scratch, "one"), 1, 1, precision)
        print(f"One rank: {one} GB", flush=True)
        two = train(Path(scratch, "two"), 2, 1, precision)
        print(f"Two ranks: {two} GB, at most {max(two) / one:.2f} of one", flush=True)
        for ranks in resumes:
            copy = shutil.copytree(Path(scratch, "two"), Path(scratch, f"resumed-{ranks}"))
            print(f"Resumed on {ranks}: {train(copy, ranks, 2, precision)} GB", flush=True)


def measure_base(quantize: str) -> None:
    import peft  # noqa: F401 (its code is not counted)
    import torch

    from ramet.config.run import LoraConfig
    from ramet.inference.base import Limits, SamplingParams
    from ramet.inference.build import build_engine
    from ramet.models.loading import load_policy, read_size

    def resident() -> int:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return status(psutil.Process().pid, "VmRSS")

    size, lora = read_size(MODEL, trusted=False), LoraConfig(rank=16, quantize=quantize)
    before = resident()
    policy = load_policy(MODEL, torch.device("cpu"), lora, kernels="onednn", dtype=torch.bfloat16)
    engine = build_engine(policy.frozen_copy(torch.bfloat16), Limits(8, 10**7, 64), str)
    engine.add_request(0, (1, 2, 3), SamplingParams(8, (0,)))
    for _ in range(4):
        engine.step()
    embeddings = 2 * (size.parameters - size.linear_parameters)
    each = (resident() - before - embeddings) / size.linear_parameters
    print(f"{each:.2f} bytes a parameter, with both copies of the adapter. Fast: {policy.fast}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["ranks", "base"])
    parser.add_argument("--precision", default="bf16", help="for ranks")
    parser.add_argument("--resume", type=int, nargs="*", default=[1, 3], help="for ranks")
    parser.add_argument("--quantize", default="off", help="for base")
    options = parser.parse_args()
    if options.what == "ranks":
        compare_ranks(options.precision, options.resume)
    else:
        measure_base(options.quantize)
