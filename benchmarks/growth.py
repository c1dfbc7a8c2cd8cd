"""How a step's time and memory grow with the samples a prompt, and with their length.

One prompt of 100 tokens, and no response ends early. Each size has a process of its own, in which
a tiny step first makes the optimiser's moments. docs/performance.md gives the figures.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch
from step_speed import MODEL

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from ramet.rollout.engine import Engine, Limits, Request
from tiny import make_group

from ramet import load_config
from ramet.learner.assembly import Assembly
from ramet.learner.passes import Passes
from ramet.model.device import GIGABYTE, place
from ramet.model.files import load_policy
from ramet.records import Sampling
from ramet.runtime.allocator import keep_freed_memory, restart_tuned
from ramet.runtime.resources import peak_memory

SIZES = [(4, 64), (16, 64), (64, 64), (4, 256), (4, 1024)]


def measure(model: str, samples: int, tokens: int, prompts: int = 1, device: str = "cpu") -> None:
    config = load_config(None, {"device": device, "rollout.max_tokens": tokens})
    placed = place(config)
    policy = load_policy(model, placed.device, kernels=placed.kernels)
    mixed = placed.precision == "bf16"
    learner = Assembly(config).learner(policy, Passes(placed.pack_tokens, mixed), 2)
    learner.step(1, [make_group([1, 2], [[3], [4]], [0, 1])])
    limits = Limits(config.rollout.max_rows, placed.cache_bytes, placed.pack_tokens)
    engine = Engine(policy.frozen_copy(torch.bfloat16) if mixed else policy, limits)
    texts = [tuple(range(1000 + i, 1100 + i)) for i in range(prompts)]
    start = time.perf_counter()
    found = engine.generate(
        [Request(t, t, lambda _: False) for t in texts], Sampling(samples, tokens)
    )
    middle, rewards = time.perf_counter(), [i % 2 for i in range(samples)]
    learner.step(2, [make_group(t, own, rewards) for t, own in zip(texts, found, strict=True)])
    print(
        f"{prompts} x {samples:2} x {tokens:4} tokens: {middle - start:5.1f} s generating, "
        f"{time.perf_counter() - middle:5.1f} s updating, "
        f"{peak_memory(placed.device) / GIGABYTE:.2f} GB on {placed.name}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, type=int, metavar=("SAMPLES", "TOKENS"))
    if size := parser.parse_args().only:
        restart_tuned()
        keep_freed_memory()
        measure(MODEL, *size)
    else:
        for size in SIZES:
            subprocess.run([sys.executable, __file__, "--only", *map(str, size)], check=True)
