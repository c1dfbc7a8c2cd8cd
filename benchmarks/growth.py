"""How a step's time and memory grow with the samples a prompt, and with their length.

One prompt of 100 tokens, and no response ends early. Each size has a process of its own, in which
a tiny step first makes the optimiser's moments.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from step_speed import MODEL

from ramet.learner.build import build_learner

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from helpers.tiny import NEVER, make_engine, make_group, run_engine

from ramet import load_config
from ramet.launch.allocator import keep_freed_memory
from ramet.launch.device import resolve_device_config
from ramet.launch.memory import peak_memory
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.device import GIGABYTE
from ramet.models.loading import load_policy, read_size
from ramet.types import GroupSampling

SIZES = [(4, 64), (16, 64), (64, 64), (4, 256), (4, 1024)]


def measure(samples: int, tokens: int) -> None:
    config = load_config(None, {"device": "cpu", "precision": "fp32", "rollout.max_tokens": tokens})
    placed = resolve_device_config(config, read_size(MODEL, trusted=False))
    policy = load_policy(MODEL, placed.device, kernels=placed.kernels)
    limits = placed.memory.limits
    engine = make_engine(policy, rows=limits.max_rows, pack_tokens=limits.pack_tokens)
    learner = build_learner(config, policy, MicroBatchRunner(limits.pack_tokens, placed.dtype), 2)
    learner.step(1, [make_group([1, 2], [[3], [4]], [0, 1])])
    prompt, start = range(1000, 1100), time.perf_counter()
    [completions] = run_engine(engine, [prompt], GroupSampling(samples, tokens), ends=NEVER)
    engine.sleep()
    middle = time.perf_counter()
    learner.step(2, [make_group(prompt, completions, [i % 2 for i in range(samples)])])
    print(
        f"{samples:2} x {tokens:4} tokens: {middle - start:5.1f} s generating, "
        f"{time.perf_counter() - middle:5.1f} s updating, "
        f"{peak_memory(placed.device) / GIGABYTE:.2f} GB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, type=int, metavar=("SAMPLES", "TOKENS"))
    if size := parser.parse_args().only:
        keep_freed_memory()
        measure(*size)
    else:
        for size in SIZES:
            subprocess.run([sys.executable, __file__, "--only", *map(str, size)], check=True)
