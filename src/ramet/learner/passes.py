"""Runs any model over examples, pack by pack: to score them, or for one update."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ramet.learner.batch import put
from ramet.learner.optimizer import Optimizer
from ramet.model.device import is_out_of_memory
from ramet.model.head import Asked
from ramet.model.packing import Pack
from ramet.model.policy import Policy
from ramet.model.value import ValueModel
from ramet.records import Example

log = logging.getLogger(__name__)

T = TypeVar("T")
Model = Policy | ValueModel


@dataclass(frozen=True, slots=True)
class Descent:
    """What one update did."""

    losses: Mapping[str, float]
    grad_norm: float


class Passes:
    def __init__(self, pack_tokens: int, mixed_precision: bool) -> None:
        self.pack_tokens, self.mixed_precision = pack_tokens, mixed_precision
        self.before_change: Callable[[], None] = lambda: None
        """Called before any weight is changed."""
        self._configured = pack_tokens

    def forward(self, model: Model, pack: Pack, *arguments: Any) -> Any:
        with torch.autocast(model.device.type, torch.bfloat16, self.mixed_precision):
            return model(pack, *arguments)

    def logprobs(self, policy: Policy, examples: Sequence[Example], temperature: float) -> Tensor:
        """Of the completions' tokens: [examples, longest], on the CPU."""
        asked = Asked(temperature)
        return self.score(
            policy, examples, lambda pack: self.forward(policy, pack, asked).logprobs[:, 0]
        ).cpu()

    @torch.no_grad()
    def score(
        self, model: Model, examples: Sequence[Example], of_pack: Callable[[Pack], Tensor]
    ) -> Tensor:
        """`of_pack` gives [targets, ...]. The result is [examples, longest, ...], padded with 0."""
        longest = max(len(example.completion) for example in examples)

        def attempt() -> Tensor:
            found: Tensor | None = None
            for pack in model.packs(examples, self.pack_tokens):
                values = pack.padded(of_pack(pack))
                if found is None:
                    found = values.new_zeros(len(examples), longest, *values.shape[2:])
                put(found, pack.members, values)
            assert found is not None
            return found

        return self._within_memory(attempt, examples)

    def descend(
        self,
        model: Model,
        optimizer: Optimizer,
        lr: float,
        examples: Sequence[Example],
        losses: Callable[[Pack], Mapping[str, Tensor]],
    ) -> Descent:
        """One update on the sum of all packs' named losses, however the examples fall into them."""

        def attempt() -> Counter[str]:
            optimizer.discard_gradient()
            totals: Counter[str] = Counter()
            for pack in model.packs(examples, self.pack_tokens):
                named = losses(pack)
                torch.autograd.backward(torch.stack(list(named.values())).sum())
                totals.update({name: loss.item() for name, loss in named.items()})
            return totals

        totals = self._within_memory(attempt, examples)
        self.before_change()
        return Descent(totals, optimizer.step(lr))

    def state_dict(self) -> dict[str, int]:
        return {"configured": self._configured, "pack_tokens": self.pack_tokens}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Packs that had to shrink stay so, unless the user has since chosen another size."""
        if state.get("configured") == self._configured:
            self.pack_tokens = state["pack_tokens"]

    def _within_memory(self, attempt: Callable[[], T], examples: Sequence[Example]) -> T:
        """Tries again with packs of half the size, until each is a single example."""
        sizes = [len(example.prompt) + len(example.completion) for example in examples]
        while True:
            try:
                return attempt()
            except Exception as error:
                if not is_out_of_memory(error) or self.pack_tokens < min(sizes):
                    raise
            # Outside the handler, whose traceback keeps the failed pass's tensors alive.
            gc.collect()
            self.pack_tokens = min(self.pack_tokens, sum(sizes)) // 2
            log.warning(
                "Out of memory in a pass. Going on with packs of %d tokens.", self.pack_tokens
            )
