"""Runs any model over examples, pack by pack: to score them, or for one update."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ramet.learner.batch import put
from ramet.learner.optimizer import Optimizer
from ramet.model.head import Asked
from ramet.model.packing import Pack
from ramet.model.policy import Policy
from ramet.model.value import ValueModel
from ramet.records import Example

Model = Policy | ValueModel


@dataclass(frozen=True, slots=True)
class Descent:
    """What one update did."""

    losses: Mapping[str, float]
    grad_norm: float


@dataclass(slots=True)
class Passes:
    pack_tokens: int
    mixed_precision: bool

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
        found: Tensor | None = None
        for pack in model.packs(examples, self.pack_tokens):
            values = pack.padded(of_pack(pack))
            if found is None:
                found = values.new_zeros(len(examples), longest, *values.shape[2:])
            put(found, pack.members, values)
        assert found is not None
        return found

    def descend(
        self,
        model: Model,
        optimizer: Optimizer,
        lr: float,
        examples: Sequence[Example],
        losses: Callable[[Pack], Mapping[str, Tensor]],
    ) -> Descent:
        """One update on the sum of all packs' named losses, however the examples fall into them."""
        totals: Counter[str] = Counter()
        for pack in model.packs(examples, self.pack_tokens):
            named = losses(pack)
            torch.autograd.backward(torch.stack(list(named.values())).sum())
            totals.update({name: loss.item() for name, loss in named.items()})
        return Descent(totals, optimizer.step(lr))
