"""What an algorithm is made of, as the learner sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ramet.learner.batch import Batch, Window

State = dict[str, dict[str, Tensor]]
"""Tensors by name, for each file of a checkpoint."""


@dataclass(frozen=True, slots=True)
class Scored:
    """One pack under the live weights. Tensors are [rows, tokens], and 0 in the padding."""

    window: Window
    logprobs: Tensor
    old_logprobs: Tensor
    correction: Tensor | float
    """The importance weight for a sampler that is not the learner."""
    entropy: Tensor
    tokens: Tensor
    """[rows, tokens, 1 + k]: the sampled token, then the k likeliest."""
    top_logprobs: Tensor
    """[rows, tokens, k]."""


@dataclass(frozen=True, slots=True)
class Term:
    """One term of a step's loss: `weight` times the mean of `losses` over the counted rows."""

    name: str
    weight: float
    losses: Callable[[Scored], Tensor]
    counted: Tensor
    live: Tensor
    """The counted rows that have a gradient. The others need not be computed."""
    entropy: bool = False
    top_k: int = 0
    fills: Sequence[Tensor] = ()
    """Tensors of the batch's rows that `losses` writes into, for each rank its own rows."""


class Part:
    """The learner calls each of these on all its parts, in their order. By default none acts."""

    def prepare(self, batch: Batch) -> Sequence[Term]:
        """Before the weights move: adds to the batch, and returns its terms of the loss."""
        return []

    def finish(self, batch: Batch, updates: Sequence[Tensor]) -> None:
        """After the policy's updates, each of which is given as the rows of its mini-batch."""

    def restart(self) -> None:
        """The policy as it is now, after a warm start, is that of step 0."""

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass
