"""vLLM beside the native engine, on SmolLM2-135M-Instruct and prompts from GSM8K.

It gives how far each engine's log-probabilities are from the learner's, before and after a large
update, and how fast each generates. Run it with the Python of `make test-vllm`.
"""

import argparse
import json
import time
from itertools import product
from pathlib import Path

import torch

from ramet.inference.base import Distribution, ExternalModel, Generator, Limits, SamplingParams
from ramet.inference.build import build_engine
from ramet.inference.vllm import ColocatedVllmEngine
from ramet.launch.device import DTYPES
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.loading import load_policy, read_model_info
from ramet.types import Example

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE = 0.7
NOISE = 0.05
"""The update adds noise of this share of each weight matrix's standard deviation."""


def generate(engine: Generator, prompts: list[tuple], samples: int, tokens: int, seed: int) -> list:
    """Every response has the full length, so that the engines do the same work."""
    requests = [prompt for prompt, _ in product(prompts, range(samples))]
    for i, prompt in enumerate(requests):
        engine.add_request(i, prompt, SamplingParams(tokens, (seed, i), Distribution(TEMPERATURE)))
    pairs = []
    while len(pairs) < len(requests):
        pairs += [(requests[i], completion) for i, completion in engine.step().items()]
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_args()
    tokenizer, dtype = read_model_info(MODEL).tokenizer, DTYPES[options.precision]
    lines = (options.data / "gsm8k" / "train.jsonl").read_text().splitlines()[:4]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompts, cpu, limits = [*map(tuple, ids)], torch.device("cpu"), Limits(256, 2 * 10**9, 768)
    policy = load_policy(MODEL, cpu, kernels="onednn", dtype=dtype)
    model = ExternalModel(MODEL, trusted=False, device=cpu, dtype=dtype, compiles=False)
    engines = [
        build_engine(policy.frozen_copy(dtype), limits, tokenizer.decode),
        ColocatedVllmEngine(policy, model, limits, tokenizer.decode),
    ]

    def gap(pairs: list) -> float:
        examples = [Example(prompt, completion.token_ids) for prompt, completion in pairs]
        wanted = MicroBatchRunner(768, dtype).logprobs(policy, examples, TEMPERATURE)
        return float((torch.tensor([reply.logprobs for _, reply in pairs]) - wanted).abs().mean())

    before = {}
    for engine in engines:
        engine.update_weights(policy.weights().items())
        before[engine] = generate(engine, prompts, 2, 32, 0)
        print(f"{engine.name:7} gap at the start: {gap(before[engine]):.2g}", flush=True)
    for (count, tokens), engine in product([(4, 64), (2, 256)], engines):
        seconds = []
        for seed in (1, 2):
            engine.update_weights(policy.weights().items())  # This empties the prefix cache.
            start = time.perf_counter()
            generate(engine, prompts[:count], 8, tokens, seed)
            seconds.append(time.perf_counter() - start)
        rate = count * 8 * tokens / min(seconds)
        print(f"{engine.name:7} {count} x 8 x {tokens}: {rate:.0f} tokens a second", flush=True)
    torch.manual_seed(0)
    for weight in policy.weights().values():
        weight.add_(NOISE * weight.std() * torch.randn_like(weight))
    for engine in engines:
        engine.update_weights(policy.weights().items())
        fresh, stale = gap(generate(engine, prompts, 2, 32, 0)), gap(before[engine])
        print(f"{engine.name:7} gap after the update: {fresh:.2g}, and without it {stale:.2g}")


if __name__ == "__main__":
    main()
