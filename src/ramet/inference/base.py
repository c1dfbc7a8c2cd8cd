"""What every generation engine offers, and the state of one request."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ramet.models.device import free_cache_bytes
from ramet.models.processor import Processor
from ramet.types import Completion, Tokens

Detokenize = Callable[[Sequence[int]], str]
NOTHING_WRITTEN = Completion((), (), 0.0, truncated=True)


@dataclass(frozen=True, slots=True)
class Distribution:
    """What is done to the logits. Only requests with the same one run together."""

    temperature: float = 1.0
    """0 is greedy decoding."""
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How one completion is drawn. It is data only, so it can leave the process."""

    max_tokens: int
    seed: tuple[int, ...]
    """With a token's position, this fixes the uniform number that picks the token."""
    distribution: Distribution = Distribution()
    stop_token_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    """Texts that end the completion, with the token that completes them."""
    written: Completion = NOTHING_WRITTEN
    """A completion to continue. It counts toward `max_tokens`, and is part of the result."""
    history: Tokens = ()
    """An episode's earlier turns. They follow the prompt, and count toward no limit."""
    later_tokens: int = 0
    """If above 0, a request with the same id will probably follow, with about so many more tokens
    in all. The engine may then keep this one's keys for it."""


@dataclass(frozen=True, slots=True)
class Limits:
    """The budgets of an engine."""

    max_rows: int
    """The most requests that run at a time."""
    cache_bytes: int | None
    """None takes most of a GPU's free memory."""
    pack_tokens: int
    fp8_cache: bool = False
    """Whether keys and values are stored in 8 bits."""

    def cache_bytes_on(self, device: torch.device) -> int:
        return free_cache_bytes(device) if self.cache_bytes is None else self.cache_bytes


@dataclass(frozen=True, slots=True)
class ExternalModel:
    """What an external engine is to run, and where."""

    name: str
    trusted: bool
    device: torch.device
    dtype: torch.dtype
    compiles: bool
    tensor_parallel: int = 1
    processor: Processor | None = None


class Generator(Protocol):
    """A generation engine. A request is one completion, and can be added while others run.

    Its log-probabilities are after the temperature, and before top-p and top-k. `Sample` does the
    bookkeeping of a request, and tests/helpers/contract.py has the tests that every engine passes.
    """

    name: str
    """What the setting rollout.engine calls it."""
    generated: int
    """How many tokens it has sampled in all."""

    def add_request(self, id: int, prompt: Tokens, params: SamplingParams) -> None: ...

    def step(self) -> dict[int, Completion]:
        """Does some of the work, and returns the completions that it has finished, by their ids."""
        ...

    def abort_requests(self) -> dict[int, Completion]:
        """Takes out all unfinished requests, and returns what each has written, as truncated.

        A request that is added again with that as its `written` goes on as if it had not stopped.
        """
        ...

    def update_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Takes the trained weights, one tensor at a time. With LoRA, that is the adapter.

        Unfinished requests go on, and read nothing that the old weights computed.
        """

    def sleep(self) -> None:
        """Gives back the memory that only generation needs. The next `step` takes it again."""


class StopTexts:
    """Finds a stop text at the end of a completion. Few tokens have to be decoded to tell."""

    def __init__(self, detokenize: Detokenize) -> None:
        self._detokenize = detokenize
        self._piece = lru_cache(maxsize=None)(lambda token: detokenize([token]))

    def ends_with(self, tokens: Sequence[int], text: str) -> bool:
        # By itself a token can lose a leading space, or be only a part of a character.
        piece = self._piece(tokens[-1])
        if text[-1] not in f" {piece}" and "\N{REPLACEMENT CHARACTER}" not in piece:
            return False
        return text in self._detokenize(tokens[-len(text.encode()) - 1 :])


class Sample:
    """A request that has not finished: one completion in the making."""

    def __init__(self, id: int, prompt: Tokens, params: SamplingParams) -> None:
        written = params.written
        if not prompt or len(written.token_ids) >= params.max_tokens:
            raise ValueError("a request needs a prompt, and room for a token")
        self.id, self.prompt, self.params = id, prompt, params
        self.tokens, self._logprobs = list(written.token_ids), list(written.logprobs)
        self._entropy = written.entropy
        self._uniforms = np.random.default_rng(params.seed).random(params.max_tokens, np.float32)
        self.max_suffix_length = len(params.history) + params.max_tokens
        """The length of the suffix from which its last possible token is sampled."""
        self.finished = self._stopped = False

    @property
    def last_token(self) -> int:
        return (self.tokens or self.params.history or self.prompt)[-1]

    def suffix(self) -> Tokens:
        """The prompt's last token and all that follows. Samples share only what comes before."""
        return (self.prompt[-1], *self.params.history, *self.tokens)

    def next_uniform(self) -> float:
        return self._uniforms.item(len(self.tokens))

    def uniform_after(self, suffix_length: int) -> float:
        """For the token after a suffix of that length, whose last token may not be known yet."""
        return self._uniforms.item(suffix_length - 1 - self.max_suffix_length)

    def append(self, token: int, logprob: float, entropy: float, stops: StopTexts) -> None:
        params = self.params
        self.tokens.append(token)
        self._logprobs.append(logprob)
        self._entropy += entropy
        if token in params.stop_token_ids or (
            params.stop and any(stops.ends_with(self.tokens, text) for text in params.stop)
        ):
            self.finished = self._stopped = True
        elif len(self.tokens) == params.max_tokens:
            self.finished = True

    def completion(self) -> Completion:
        tokens, logprobs = tuple(self.tokens), tuple(self._logprobs)
        return Completion(tokens, logprobs, self._entropy, truncated=not self._stopped)
