"""The native engine: a scheduler and a model runner, one token a row in each step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ramet.inference.base import Detokenize, Limits, Sample, SamplingParams, StopTexts
from ramet.inference.block_manager import BlockManager
from ramet.inference.model_runner import ModelRunner
from ramet.inference.scheduler import Scheduler, max_blocks, max_suffix_tokens
from ramet.models.policy import Policy
from ramet.types import Completion, Tokens

WORTH_PACKING = 24
"""Decode steps after which the time to pack the weights for oneDNN has been won back."""
KEPT_SHARE = 0.15
"""The share of a GPU that the engine keeps while it sleeps, to spare capturing its graphs again."""


class Engine:
    """A `Generator` for a policy on the fast path. It generates with the policy's own weights."""

    name = "native"

    def __init__(self, policy: Policy, limits: Limits, detokenize: Detokenize) -> None:
        self.policy, self._limits = policy, limits
        self.scheduler = Scheduler(limits.max_rows)
        self.runner = ModelRunner(policy, limits.pack_tokens)
        self.generated = 0
        self._stops = StopTexts(detokenize)
        self._refreshed = False
        self._num_requests = self._max_request_blocks = 0
        self._at_budget = False

    def add_request(self, id: int, prompt: Tokens, params: SamplingParams) -> None:
        sample = Sample(id, prompt, params)
        self.scheduler.add(sample)
        others = self._max_request_blocks if self._num_requests else 0
        self._max_request_blocks = max(others, max_blocks(sample))
        self._num_requests += 1
        self.runner.fit_tables(len(prompt), max_suffix_tokens(params))

    def step(self) -> dict[int, Completion]:
        scheduler, runner = self.scheduler, self.runner
        if not self._num_requests:
            return {}
        if not self._refreshed:
            self._refresh()
        self._fit_cache()
        schedule = scheduler.schedule()
        with torch.inference_mode():
            if schedule.copies:
                runner.copy_blocks(schedule.copies)
            if schedule.prefills:
                runner.prefill(schedule.prefills)
            if schedule.extensions:
                runner.extend(schedule.extensions)
            choices = runner.step(schedule.groups)
        for row, tokens, logprobs, entropy in zip(scheduler.rows(), *choices, strict=True):
            for i, sample in enumerate(row.samples):
                sample.append(tokens[i], logprobs[i], entropy, self._stops)
            self.generated += len(row.samples)
        finished = scheduler.advance()
        self._num_requests -= len(finished)
        return {sample.id: sample.completion() for sample in finished}

    def abort_requests(self) -> dict[int, Completion]:
        self.scheduler.preempt_all()
        unfinished = {sample.id: sample.completion() for sample in self.scheduler.waiting}
        self.scheduler.waiting.clear()
        self._num_requests = 0
        return unfinished

    def update_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Requests that are running are recomputed, so no key of the old weights is used."""
        self.scheduler.preempt_all()
        self.policy.update(weights)
        self._refreshed = False

    def sleep(self) -> None:
        self.scheduler.preempt_all()
        if not self._is_worth_keeping():
            self.free()

    def free(self) -> None:
        self.scheduler.preempt_all()
        self.runner.free()
        for projection in self.runner.projections:
            projection.packed = None
        self.scheduler.blocks = BlockManager(0)
        self._at_budget = self._refreshed = False

    def abort(self) -> None:
        """Forgets all requests."""
        self.abort_requests()
        self.free()

    @torch.no_grad()
    def _refresh(self) -> None:
        decode_steps = max(sample.params.max_tokens for sample in self.scheduler.waiting)
        # Compiled code is for packed weights or for plain ones, so it always has the former.
        pack = self.runner.model.compiled or decode_steps >= WORTH_PACKING
        for projection in self.runner.projections:
            projection.refresh(pack=pack)
        self._refreshed = True

    def _fit_cache(self) -> None:
        """Allocates the cache for all the requests at their longest, as far as the budget allows.

        Requests that come later can outgrow it. It then at least doubles, and is filled again.
        """
        num_blocks, longest = self.scheduler.blocks.num_blocks, self._max_request_blocks
        wanted = min(self._limits.max_rows, self._num_requests) * longest
        if num_blocks >= (longest if self._at_budget else wanted):
            return
        self.scheduler.preempt_all()
        self.runner.free()
        budget_bytes = self._limits.cache_bytes_on(self.runner.device)
        affordable = budget_bytes // self.runner.block_bytes - 1  # One block is the padding's.
        # A single request runs even if it is over the budget.
        num_blocks = max(longest, min(max(wanted, 2 * num_blocks), affordable))
        self.runner.allocate(num_blocks)
        self.scheduler.blocks = BlockManager(num_blocks)
        self._at_budget = num_blocks >= affordable

    def _is_worth_keeping(self) -> bool:
        runner = self.runner
        if runner.graphs is None or runner.device.type != "cuda":
            return False
        card_bytes: int = torch.cuda.get_device_properties(runner.device).total_memory
        return sum(cache.nbytes for cache in runner.caches) <= KEPT_SHARE * card_bytes
