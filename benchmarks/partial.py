"""Decode steps with rollout.partial and without, on the workload of reasoning.py.

The real buffer, worker, engine and scheduler run around its stubbed model, with an H100's memory.
Every arm trains on the same responses, since a length depends only on the request's seed.
"""

import argparse
import random
from dataclasses import dataclass, replace
from statistics import fmean
from string import ascii_lowercase

import torch
from reasoning import END, MAX_TOKENS, PROMPT_TOKENS, PROMPTS, SAMPLES, stubbed_engine

from ramet.curriculum.problem_sampler import ProblemSampler
from ramet.launch.local import ModelSetup
from ramet.rollout.buffer import RolloutBuffer
from ramet.rollout.mix import open_mix
from ramet.rollout.quota import Lookahead
from ramet.trainer.objects import using_objects
from ramet.types import Problem, Stream

SETTINGS = {
    "model": "scratch:1x32",  # Only its tokenizer is used, which has a token for each byte.
    "device": "cpu",
    "task.frame": "raw",
    "task.prompt": "{question}",
    "task.reward": lambda response, problem: 0.0,
    "rollout.samples": SAMPLES,
    "rollout.max_tokens": MAX_TOKENS,
}


@dataclass(frozen=True)
class Counts:
    decode_steps: int
    trained_tokens: int
    recomputed_tokens: int
    mean_staleness: float


def problem(number: int) -> Problem:
    question = "".join(random.Random(number).choices(ascii_lowercase, k=PROMPT_TOKENS))
    return Problem(str(number), {"question": question}, kind="custom")


def count(steps: int, staleness: int) -> Counts:
    """Of a run with rollout.partial and this cluster.staleness. With 0, every step waits."""
    problems = [problem(number) for number in range(steps * PROMPTS)]
    with (
        using_objects(SETTINGS, {}) as config,
        open_mix(config) as mix,
        stubbed_engine() as (engine, stub),
    ):
        worker = ModelSetup(config, mix).build_rollouts(engine)[Stream.TRAIN]
        usual = worker.sampling_params
        worker.sampling_params = lambda *sample: replace(usual(*sample), stop_token_ids={END})
        sampler = ProblemSampler(problems, ["default"], config.curriculum, config.prompting, 1)
        lookahead = Lookahead.of(PROMPTS, staleness, is_async=False, is_partial=staleness > 0)
        buffer = RolloutBuffer(sampler, worker, PROMPTS, 0, steps, lookahead)
        trained_tokens, prompt_tokens, stalenesses = 0, 0, []
        for step in range(1, steps + 1):
            worker.update_weights({})
            for group in buffer.next_batch(step):
                trained_tokens += sum(len(r.completion.token_ids) for r in group.rollouts)
                prompt_tokens += len(group.prompt.token_ids) - 1
                stalenesses.append(group.staleness)
    recomputed_tokens = stub.prefilled_tokens - prompt_tokens
    return Counts(len(stub.rows), trained_tokens, recomputed_tokens, fmean(stalenesses))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--staleness", type=int, nargs="+", default=[1])
    options = parser.parse_args()
    torch.set_num_threads(1)
    waiting = count(options.steps, 0)
    for staleness in [0, *options.staleness]:
        counts = count(options.steps, staleness) if staleness else waiting
        print(
            f"{f'partial, staleness {staleness}' if staleness else 'waiting'}: "
            f"{counts.decode_steps / options.steps:,.0f} decode steps a step "
            f"({counts.decode_steps / waiting.decode_steps:.2f}), "
            f"{counts.trained_tokens:,} tokens trained on, {counts.recomputed_tokens:,} "
            f"recomputed, mean staleness {counts.mean_staleness:.2f}",
            flush=True,
        )
