"""Runs any model over examples, pack by pack: to score them, or for one update."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from ramet.distributed.fsdp import shard
from ramet.distributed.group import WorkerGroup
from ramet.learner.batch import put
from ramet.learner.optimizer import Optimizer
from ramet.models.device import Download, autocast, is_out_of_memory
from ramet.models.layers import decoder_layers
from ramet.models.lm_head import LogprobOptions
from ramet.models.packing import Pack
from ramet.models.policy import Policy, ValueModel
from ramet.models.router import forget_routing
from ramet.types import Example, Tokens

log = logging.getLogger(__name__)

T = TypeVar("T")
Model = Policy | ValueModel
M = TypeVar("M", Policy, ValueModel)
DUMMY_BATCH = Example((0,), (0,))


@dataclass(frozen=True, slots=True)
class UpdateStats:
    """What one update did."""

    losses: Mapping[str, float]
    grad_norm: float
    """It is not finite if the update was skipped."""
    computed: list[int]
    """Which of the examples this rank computed."""


class MicroBatchRunner:
    """Runs a model over examples one pack at a time, each rank on its own share of them.

    A sharded model runs on all the ranks at once, so those with fewer packs run dummy batches.
    Nothing is read from the device until the last pack is under way, so that the host builds the
    next pack while a GPU works.
    """

    def __init__(
        self, pack_tokens: int, dtype: torch.dtype, workers: WorkerGroup | None = None
    ) -> None:
        """`dtype` is what the matmuls are computed in."""
        self.pack_tokens, self.dtype = pack_tokens, dtype
        self.workers = workers or WorkerGroup()
        self.before_change: Callable[[], None] = lambda: None
        """Called before any weight is changed."""
        self._configured = pack_tokens
        self._fills: list[tuple[Tensor, list[int], Download]] = []

    def sharded(self, model: M) -> M:
        """Splits a model among the ranks, and reads this rank's share if it has no weights yet.

        With several ranks it can no longer be copied after that.
        """
        if self.workers.size > 1:
            shard(model, decoder_layers(model), self.workers.size, model.device, self.dtype)
        return model.materialize()

    def forward(self, model: Model, pack: Pack, *arguments: Any) -> Any:
        with autocast(model.device, self.dtype):
            return model(pack, *arguments)

    def logprobs(self, policy: Policy, examples: Sequence[Example], temperature: float) -> Tensor:
        """Of the completions' tokens: [examples, longest], on the CPU."""
        options = LogprobOptions(temperature)
        return self.score(
            policy, examples, lambda pack: self.forward(policy, pack, options).logprobs[:, 0]
        )

    def score(
        self, model: Model, examples: Sequence[Example], of_pack: Callable[[Pack], Tensor]
    ) -> Tensor:
        """`of_pack` gives [targets]. The result is [examples, longest], padded with 0."""
        scores = torch.zeros(len(examples), max(len(example.completion) for example in examples))
        share = self._share(examples)

        def keep(pack: Pack) -> None:
            self.fill(scores, [share[i] for i in pack.members], pack.padded(of_pack(pack)))

        self.visit(model, [examples[i] for i in share], keep)
        self.merge(scores, share)
        return scores

    @torch.no_grad()
    def visit(self, model: Model, share: Sequence[Example], work: Callable[[Pack], None]) -> None:
        """For examples that are this rank's alone. `work` runs the model once on each pack."""

        def attempt() -> None:
            packs, dummies = self._packs(model, share)
            for pack in packs:
                work(pack)
            for _ in range(dummies):
                self.forward(model, next(model.packs([DUMMY_BATCH], 1)))

        self._within_memory(attempt, share)

    def fill(self, whole: Tensor, rows: list[int], values: Tensor) -> None:
        """Sends a pack's padded rows to a tensor on the host. They are there after `merge`."""
        self._fills.append((whole, rows, Download(values.detach())))

    def merge(self, whole: Tensor, local_rows: list[int]) -> None:
        """Gives every rank the rows that each has filled in."""
        for filled, rows, download in self._fills:
            put(filled, rows, download.wait())
        self._fills.clear()
        for rows, values in self.workers.all_gather((local_rows, whole[local_rows])):
            whole[rows] = values

    def update(
        self,
        model: Model,
        optimizer: Optimizer,
        lr: float,
        examples: Sequence[Example],
        losses: Callable[[Pack], Mapping[str, Tensor]],
    ) -> UpdateStats:
        """One step of the optimiser on the named losses, summed over all packs and ranks."""
        share = self._share(examples)
        # `losses` may run another sharded model, so a dummy batch has to go through it too.
        shortest = min(range(len(examples)), key=lambda i: examples[i].size())

        def add(pack: Pack, among: list[int], weight: int) -> dict[str, Tensor]:
            named = losses(replace(pack, members=[among[i] for i in pack.members]))
            total = torch.stack(list(named.values())).sum()
            torch.autograd.backward(weight * optimizer.loss_scale * total)
            forget_routing()
            return {name: loss.detach() for name, loss in named.items()}

        def attempt() -> list[dict[str, float]]:
            optimizer.discard_gradient()
            packs, dummies = self._packs(model, [examples[i] for i in share])
            # FSDP averages over the ranks.
            parts = [add(pack, share, self.workers.size) for pack in packs]
            for _ in range(dummies):
                add(next(model.packs([examples[shortest]], 1)), [shortest], 0)
            return [{name: loss.item() for name, loss in part.items()} for part in parts]

        pack_losses = self._within_memory(attempt, examples)
        while optimizer.lower_scale_on_overflow():
            pack_losses = self._within_memory(attempt, examples)
        totals: Counter[str] = Counter()
        for part in chain(*self.workers.all_gather(pack_losses)):
            totals.update(part)
        self.before_change()
        return UpdateStats(totals, optimizer.step(lr), share)

    def state_dict(self) -> dict[str, int]:
        return {"configured": self._configured, "pack_tokens": self.pack_tokens}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Packs that had to shrink stay so, unless the user has since chosen another size."""
        if state.get("configured") == self._configured:
            self.pack_tokens = state["pack_tokens"]

    def _share(self, examples: Sequence[Example]) -> list[int]:
        return balance_ranks(examples, self.workers.size)[self.workers.rank]

    def _packs(self, model: Model, share: Sequence[Example]) -> tuple[Iterable[Pack], int]:
        """With the number of dummy batches that must follow them."""
        if self.workers.size == 1:
            return model.packs(share, self.pack_tokens), 0
        packs = list(model.packs(share, self.pack_tokens))
        return packs, max(self.workers.all_gather(len(packs))) - len(packs)

    def _within_memory(self, attempt: Callable[[], T], examples: Sequence[Example]) -> T:
        """Tries again with packs of half the size, until each is a single example."""
        sizes = [example.size() for example in examples]
        while True:
            try:
                return attempt()
            except Exception as error:
                # The other ranks are halfway through a pass, and cannot start again.
                alone = self.workers.size == 1
                if not (alone and is_out_of_memory(error)) or self.pack_tokens < min(sizes):
                    raise
            # Outside the handler, whose traceback keeps the failed pass's tensors alive.
            gc.collect()
            self.pack_tokens = min(self.pack_tokens, sum(sizes)) // 2
            log.warning(
                "Out of memory in a pass. Continuing with packs of %d tokens.", self.pack_tokens
            )


def balance_ranks(examples: Sequence[Example], ranks: int) -> list[list[int]]:
    """Indices for each rank. Those of one prompt stay together, and the largest are dealt first."""
    groups: dict[Tokens, list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(example.prompt, []).append(index)
    sizes = {p: len(p) + sum(examples[i].size() - len(p) for i in ids) for p, ids in groups.items()}
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for prompt in sorted(groups, key=sizes.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest] += groups[prompt]
        loads[lightest] += sizes[prompt]
    return [sorted(share) for share in shares]
