"""The native engine: a scheduler and a model runner, one token a row in each step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ramet.inference.base import Detokenize, Finished, Limits, Sample, SamplingParams, StopTexts
from ramet.inference.block_manager import BlockManager
from ramet.inference.model_runner import ModelRunner
from ramet.inference.projections import layer_projections
from ramet.inference.recorder import Recorder
from ramet.inference.scheduler import Scheduler, most_blocks
from ramet.model.device import free_cache_bytes
from ramet.model.policy import Policy
from ramet.records import Tokens

KEPT_SHARE = 1 / 8
"""The share of a GPU that the engine keeps while it sleeps, to spare capturing its graphs again."""


class Engine:
    """A `Generator` for a policy on the fast path. It generates with the policy's own weights."""

    name = "native"

    def __init__(self, policy: Policy, limits: Limits, detokenize: Detokenize) -> None:
        self.policy, self._limits = policy, limits
        self.scheduler = Scheduler(limits.rows)
        self.runner = ModelRunner(policy, limits.pack_tokens)
        self.generated = 0
        recorded = layer_projections(self.runner.model) if limits.kept_tokens else []
        self._recorder = Recorder(policy.kept, recorded, limits.kept_tokens if recorded else 0)
        self._stops = StopTexts(detokenize)
        self._version = 0
        self._refreshed = False
        self._wanted_blocks = 0
        """What the cache was allocated for. Its budget may have given it fewer."""

    def add_request(self, id: int, prompt: Tokens, params: SamplingParams) -> None:
        self.scheduler.waiting.append(Sample(id, prompt, params, self._version))
        self.runner.fit_tables(len(prompt), params.max_tokens)

    def step(self) -> list[Finished]:
        scheduler, runner = self.scheduler, self.runner
        if not scheduler.running:
            if not scheduler.waiting:
                return []
            self._wake()
        schedule = scheduler.schedule()
        with torch.inference_mode():
            if schedule.prefills:
                runner.prefill(schedule.prefills)
            if schedule.copies:
                runner.copy_blocks(schedule.copies)
            choices = runner.step(schedule.groups)
            self._recorder.record(schedule.groups)
        for row, tokens, logprobs, entropy in zip(scheduler.rows(), *choices, strict=True):
            for place, sample in enumerate(row.samples):
                sample.append(tokens[place], logprobs[place], entropy, self._stops)
            self.generated += len(row.samples)
        finished = scheduler.advance()
        for sample in finished:
            self._recorder.finish(sample)
        return [sample.result() for sample in finished]

    def update_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Requests that are running are recomputed, so no key of the old weights is used."""
        self.scheduler.preempt_all()
        self._recorder.let_go()
        self.policy.update(weights)
        self._version, self._refreshed = version, False

    def sleep(self) -> None:
        self.scheduler.preempt_all()
        self._recorder.let_go()
        if not self._is_worth_keeping():
            self.free()

    def free(self) -> None:
        self.scheduler.preempt_all()
        self.runner.free()
        for projection in self.runner.projections:
            projection.release()
        self._wanted_blocks, self._refreshed = 0, False

    @torch.no_grad()
    def _wake(self) -> None:
        """Readies the weights and the cache for the waiting requests, while none is running."""
        waiting, runner = self.scheduler.waiting, self.runner
        if not self._refreshed:
            decode_steps = max(sample.params.max_tokens for sample in waiting)
            for projection in runner.projections:
                projection.refresh(decode_steps)
            self._refreshed = True
        longest = max(map(most_blocks, waiting))
        wanted = self._limits.rows * longest
        if wanted > self._wanted_blocks:
            runner.free()
            budget = self._limits.cache_bytes
            budget = free_cache_bytes(runner.device) if budget is None else budget
            # One block is the padding's. A single request runs even if it is over the budget.
            blocks = max(longest, min(wanted, budget // runner.block_bytes - 1))
            runner.allocate(blocks)
            self.scheduler.blocks, self._wanted_blocks = BlockManager(blocks), wanted

    def _is_worth_keeping(self) -> bool:
        runner = self.runner
        if runner.graphs is None or runner.device.type != "cuda":
            return False
        held = sum(cache.nbytes for cache in runner.caches)
        held += sum(p.weight.nbytes for p in runner.projections if p.merged)
        return bool(
            held <= KEPT_SHARE * torch.cuda.get_device_properties(runner.device).total_memory
        )
