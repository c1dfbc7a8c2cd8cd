"""Long responses on an H100, without one: the real engine and scheduler around a stubbed model.

The workload is 32 prompts x 8 samples from a model of Qwen3-4B's shape with all weights trained.
The lengths are log-normal, with a median of 3,000, a sigma of 0.7 and a limit of 8,192.
"""

import argparse
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ramet
from ramet.inference.base import SamplingParams
from ramet.inference.engine import Engine
from ramet.launch.gpus import Card
from ramet.launch.memory import FP32_BYTES, OPTIMIZER_BYTES
from ramet.launch.plan import MemoryPlan
from ramet.models.loading import read_size
from ramet.models.policy import Policy
from ramet.models.selection import AttentionShape

PROMPTS, SAMPLES, PROMPT_TOKENS = 32, 8, 200
MEDIAN, SIGMA, MAX_TOKENS = 3000, 0.7, 8192
END = 0
H100 = Card("H100", 85)
"""What CUDA reports of the card that is sold as 80 GB."""
QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def chances_of_ending() -> torch.Tensor:
    """For each n, the chance that a response which has an n-th token ends with it."""
    lengths = torch.distributions.LogNormal(torch.tensor(MEDIAN).double().log(), SIGMA)
    longer = 1 - lengths.cdf(torch.arange(1, 2 * MAX_TOKENS).double())
    return torch.cat([torch.zeros(2), 1 - longer[1:] / longer[:-1]]).float()


@dataclass
class StubModel:
    """Stands in for the forward passes, and counts them.

    It ends a response as often as the lengths' distribution says, by the token's uniform number.
    So a length depends only on the request's seed, however the request is batched or continued.
    """

    rows: list[int] = field(default_factory=list)
    """How many rows each decode step had."""
    prefilled_tokens: int = 0
    device_seconds: float = 0.0
    """The time spent on what would be a CUDA graph's work."""
    ending: torch.Tensor = field(default_factory=chances_of_ending)

    def decode(self, inputs, distribution) -> torch.Tensor:
        if rows := int(inputs.seats.count_nonzero()):  # A graph is captured on padding alone.
            self.rows.append(rows)
        ends = inputs.uniforms < self.ending[inputs.tables.suffix_lengths, None]
        tokens = (1 + 1000 * inputs.uniforms).floor().masked_fill(ends, END)
        return torch.cat([tokens, torch.full_like(tokens, -1.0), torch.ones(len(tokens), 1)], 1)

    def prefill(self, prefills) -> None:
        self.prefilled_tokens += sum(len(prefill.tokens) for prefill in prefills)

    def capture(self, work):
        def replay() -> None:
            start = time.perf_counter()
            work()
            self.device_seconds += time.perf_counter() - start

        return replay


@dataclass
class StubLearner:
    """Stands in for the `Offloader`: the fp32 weights and both moments can leave the card."""

    nbytes: int
    moved: bool = False

    def movable_bytes(self) -> int:
        return 0 if self.moved else self.nbytes

    def offload(self) -> None:
        self.moved = True

    def restore(self) -> None:
        self.moved = False


def memory_plan() -> MemoryPlan:
    with TemporaryDirectory() as folder:
        AutoConfig.for_model("qwen3", **QWEN3_4B).save_pretrained(folder)
        size = read_size(folder, trusted=False)
    config = ramet.load_config(None, {"rollout.max_tokens": MAX_TOKENS})
    return MemoryPlan(config, H100, size, "bf16", 1, 0, PROMPT_TOKENS)


@contextmanager
def stubbed_engine() -> Iterator[tuple[Engine, StubModel]]:
    """An engine that sizes its cache by its own rule, from what the run leaves free on the card."""
    plan, stub = memory_plan(), StubModel()
    tiny = {"vocab_size": QWEN3_4B["vocab_size"], "hidden_size": 2, "num_hidden_layers": 0}
    config = AutoConfig.for_model("qwen3", **tiny)
    policy = Policy(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    policy.attention = [AttentionShape(32, 8, 128, 1.0, None, None, False)] * 36
    engine = Engine(policy, plan.limits, str)
    runner = engine.runner
    runner.decode, runner.prefill, runner.graphs = stub.decode, stub.prefill, lambda: stub.capture
    runner.copy_blocks = lambda copies: None
    engine.reads_late = True
    learner = StubLearner(plan.size.parameters * (FP32_BYTES + OPTIMIZER_BYTES["fp32"]))
    engine.offloader = learner

    def free_bytes(device: torch.device) -> float:
        return H100.gigabytes * 1e9 - plan.generation_bytes + learner.moved * learner.nbytes

    with (
        patch("ramet.models.device.free_bytes", free_bytes),
        patch("ramet.kernels.paged.new_cache", lambda *sizes: torch.empty(0)),
    ):
        yield engine, stub


def request(prompt: int, sample: int, seed: int = 0) -> tuple[tuple[int, ...], SamplingParams]:
    """What `add_request` takes after the id, for one sample of one prompt."""
    tokens = tuple(random.Random(prompt).choices(range(1, 1000), k=PROMPT_TOKENS))
    return tokens, SamplingParams(MAX_TOKENS, (seed, prompt, sample), stop_token_ids={END})


def count_steps(seed: int, *, offloads: bool) -> None:
    with stubbed_engine() as (engine, stub):
        if not offloads:
            engine.offloader = None
        for id in range(PROMPTS * SAMPLES):
            engine.add_request(id, *request(*divmod(id, SAMPLES), seed))
        finished = {}
        while len(finished) < PROMPTS * SAMPLES:
            finished |= engine.step()
        cache_gb = engine.scheduler.blocks.num_blocks * engine.runner.block_bytes / 1e9
    steps, again = len(stub.rows), stub.prefilled_tokens - PROMPTS * (PROMPT_TOKENS - 1)
    print(
        f"Seed {seed}: {steps:,} decode steps of {sum(stub.rows) / steps:.0f} rows, with a cache "
        f"of {cache_gb:.1f} GB. {engine.generated:,} tokens generated, {again:,} recomputed."
    )


def time_host(rows: int = 512, steps: int = 500) -> None:
    """What the host spends on a step, apart from the graph's work."""
    seconds = []
    with stubbed_engine() as (engine, stub):
        for id in range(rows):
            engine.add_request(id, *request(*divmod(id, SAMPLES)))
        for _ in range(steps):
            start = time.perf_counter() - stub.device_seconds
            engine.step()
            seconds.append(time.perf_counter() - stub.device_seconds - start)
    timed, widths = seconds[20:], stub.rows[20:]  # The first steps prefill, fork and capture.
    print(
        f"Host time of a decode step at {min(widths)} to {max(widths)} rows: "
        f"{1e3 * sum(timed) / len(timed):.2f} ms on average, {1e3 * median(timed):.2f} the median."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    time_host()
    for seed in range(options.seeds):
        count_steps(seed, offloads=True)
    print("Where main memory has no room for the learner:")
    count_steps(0, offloads=False)
