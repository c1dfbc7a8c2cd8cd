"""Times a step of GRPO, SDPO and PPO on the `short` workload, and every method's advantages.

`adaptive` is GRPO with the prompt bandit and the curriculum.
docs/benchmarks.md gives the method.
"""

import argparse
import tempfile
import timeit
from functools import partial
from pathlib import Path

import torch
from step_speed import UNTIMED_STEPS, WORKLOADS, measure_ramet

import ramet

SHORT = WORKLOADS["short"]
VARIANTS = {
    "grpo": [],
    "sdpo": ["--algorithm.name=sdpo", "--algorithm.policy-weight=0", "--teacher.max-dissent=1"],
    "ppo": ["--algorithm.name=ppo"],
    "adaptive": ["--prompting.mode=adaptive", "--curriculum.objective=advantage"],
}


def advantage_seconds() -> dict[str, float]:
    named = torch.rand(SHORT.prompts, SHORT.samples, 3, dtype=torch.float64)
    rewards, values = torch.rand(2, SHORT.prompts * SHORT.samples, SHORT.max_tokens)
    mask = torch.ones_like(values)
    methods = {
        "grpo": partial(ramet.grpo_advantages, named[..., 0]),
        "dr_grpo": partial(ramet.dr_grpo_advantages, named[..., 0]),
        "rloo": partial(ramet.rloo_advantages, named[..., 0]),
        "gdpo": lambda: ramet.gdpo_advantages(ramet.gate_rewards(named, "percentile")),
        "gae": lambda: ramet.whiten(ramet.gae_advantages(rewards, values, mask)[0], mask),
    }
    return {name: timeit.timeit(method, number=100) / 100 for name, method in methods.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that the tests use")
    parser.add_argument("--steps", type=int, choices=range(1, 21), default=3, metavar="TIMED")
    parser.add_argument("--beside-grpo", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    steps, seconds = UNTIMED_STEPS + options.steps, {}
    print("algorithm  s a step  times GRPO's  peak GB  each step, s (the first is not counted)")
    for name in dict.fromkeys(["grpo", *options.beside_grpo]):
        with tempfile.TemporaryDirectory() as folder:
            timing = measure_ramet(options.data, SHORT, steps, Path(folder), *VARIANTS[name])
        seconds[name], each = timing.step, " ".join(f"{s:.1f}" for s in timing.seconds)
        ratio = timing.step / seconds["grpo"]
        print(
            f"{name:<9} {timing.step:9.1f} {ratio:13.2f} {timing.peak_gb:8.2f}  {each}", flush=True
        )
    for name, taken in advantage_seconds().items():
        print(
            f"{name} advantages: {taken * 1e3:.2f} ms, {taken / seconds['grpo']:.4%} of a GRPO step"
        )


if __name__ == "__main__":
    main()
