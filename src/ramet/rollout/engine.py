"""The generation engine: admit waiting prompts, decode one token a row, retire what has ended."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ramet.model.cache import whole_blocks
from ramet.model.decoder import Decoder
from ramet.model.device import free_cache_bytes
from ramet.model.linear import packed_weights
from ramet.model.policy import Policy
from ramet.model.stock import generate_stock
from ramet.records import Completion, Sampling, Tokens
from ramet.rollout.choice import Choice, choose


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Tokens
    seed: tuple[int, ...]
    """With a sample's index and a token's position, this fixes the token's random draw."""
    ends: Callable[[Sequence[int]], bool]
    """Whether a completion ends with its newest token."""
    deliver: Callable[[int, Completion], None] = lambda index, completion: None
    """Given each sample's completion as soon as it is finished, while others go on."""


@dataclass(frozen=True, slots=True)
class Limits:
    rows: int
    cache_bytes: int | None
    pack_tokens: int


class Sample:
    """One completion in the making."""

    def __init__(self, request: Request, index: int, max_tokens: int) -> None:
        self._request, self._index = request, index
        self._draws = np.random.default_rng((*request.seed, index)).random(
            max_tokens, dtype=np.float32
        )
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        self._entropy = 0.0
        self._ended = False

    @property
    def finished(self) -> bool:
        return self._ended or len(self.tokens) == len(self._draws)

    def next_draw(self) -> float:
        return float(self._draws[len(self.tokens)])

    def append(self, choice: Choice) -> None:
        self.tokens.append(choice.token)
        self._logprobs.append(choice.logprob)
        self._entropy += choice.entropy
        self._ended = self._request.ends(self.tokens)
        if self.finished:
            self._request.deliver(self._index, self.completion())

    def completion(self) -> Completion:
        return Completion(tuple(self.tokens), tuple(self._logprobs), self._entropy, not self._ended)


Row = list[Sample]
"""Samples of one prompt that have chosen the same tokens so far, and so are computed as one."""


@dataclass(frozen=True, slots=True)
class Engine:
    policy: Policy
    limits: Limits
    on_tokens: Callable[[int], None] = lambda count: None
    """Told how many tokens were just generated."""

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """`sampling.samples` completions for each request."""
        groups = [
            [Sample(request, i, sampling.max_tokens) for i in range(sampling.samples)]
            for request in requests
        ]
        capacity = self._capacity(requests, sampling)
        waiting = deque(
            (request.prompt, samples[start : start + capacity])
            for request, samples in zip(requests, groups, strict=True)
            for start in range(0, len(samples), capacity)
        )
        with packed_weights(self.policy, sampling.max_tokens):
            if self.policy.fast:
                self._decode(waiting, capacity, sampling)
            else:
                for prompt, samples in waiting:
                    self._decode_stock(prompt, samples, sampling)
        return [[sample.completion() for sample in samples] for samples in groups]

    def _capacity(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """How many samples can run at once, and stay within the cache even if none ends early."""
        if not self.policy.fast:
            return self.limits.rows
        # When one sample of each group is left, every row has a prompt to itself.
        longest = max((len(request.prompt) for request in requests), default=0)
        tokens = whole_blocks(longest) + whole_blocks(sampling.max_tokens)
        row_bytes = tokens * self.policy.cached_per_token * self.policy.dtype.itemsize
        budget = self.limits.cache_bytes
        budget = free_cache_bytes(self.policy.device) if budget is None else budget
        return max(1, min(self.limits.rows, budget // row_bytes))

    def _decode(
        self, waiting: deque[tuple[Tokens, Row]], capacity: int, sampling: Sampling
    ) -> None:
        decoder = Decoder(self.policy, capacity, self.limits.pack_tokens)
        rows: list[Row] = []
        while rows or waiting:
            hidden = [decoder.step([row[0].tokens[-1] for row in rows])] if rows else []
            if admitted := _admit(waiting, capacity - sum(map(len, rows)), capacity):
                hidden.append(decoder.admit([prompt for prompt, _ in admitted]))
                rows += [row for _, row in admitted]
            self._extend(rows, self.policy.logits(torch.cat(hidden)), sampling)
            branches = [(i, fork) for i, row in enumerate(rows) for fork in _forks(row)]
            order = decoder.branch([parent for parent, _ in branches])
            rows = [branches[i][1] for i in order]

    def _decode_stock(self, prompt: Tokens, samples: list[Sample], sampling: Sampling) -> None:
        def next_tokens(logits: Tensor) -> list[int]:
            live = [i for i, sample in enumerate(samples) if not sample.finished]
            if live:  # `generate` may run a step past the one on which it was told to stop.
                self._extend([[samples[i]] for i in live], logits[live], sampling)
            return [sample.tokens[-1] for sample in samples]

        run = partial(generate_stock, self.policy, prompt, len(samples), sampling.max_tokens)
        run(next_tokens, lambda: all(sample.finished for sample in samples))

    def _extend(self, rows: list[Row], logits: Tensor, sampling: Sampling) -> None:
        draws = [[sample.next_draw() for sample in row] for row in rows]
        for row, choices in zip(rows, choose(logits, draws, sampling), strict=True):
            for sample, choice in zip(row, choices, strict=True):
                sample.append(choice)
        self.on_tokens(sum(map(len, rows)))


def _admit(
    waiting: deque[tuple[Tokens, Row]], free: int, capacity: int
) -> list[tuple[Tokens, Row]]:
    """Takes the groups that fit, once there is room enough to be worth a prefill pass."""
    admitted = []
    if 4 * free >= capacity:
        while waiting and len(waiting[0][1]) <= free:
            free -= len(waiting[0][1])
            admitted.append(waiting.popleft())
    return admitted


def _forks(row: Row) -> list[Row]:
    """The row's unfinished samples, by the token that each has just chosen."""
    by_token: dict[int, Row] = {}
    for sample in row:
        if not sample.finished:
            by_token.setdefault(sample.tokens[-1], []).append(sample)
    return list(by_token.values())
