"""SDPO's teacher, which scores the student's own tokens after a prompt with a hint."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ramet.algorithms.losses import top_k_divergence
from ramet.config.algorithm import SELF_TEACHERS, TeacherConfig
from ramet.config.presets import max_dissent, teacher_temperature
from ramet.config.run import VisionConfig
from ramet.distributed.fsdp import to_local
from ramet.learner.batch import Batch, indices, put
from ramet.learner.components import Component, ForwardOutput, Loss, LossTerm, Saved
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.attention import common_prefix
from ramet.models.device import upload
from ramet.models.lm_head import LogprobOptions
from ramet.models.loading import build_policy, read_model_info
from ramet.models.packing import Pack
from ramet.models.policy import Policy
from ramet.models.vision import Vision
from ramet.types import Example, Span, Tokens

log = logging.getLogger(__name__)


def load_teacher(
    policy: Policy, runner: MicroBatchRunner, name: str, trusted: bool, vision: VisionConfig
) -> Policy:
    """The model that teacher.model names: the policy, a copy to average, or another model."""
    if name == "live":
        return policy
    if name == "ema":
        return runner.sharded(policy.frozen_copy())
    own = None
    if policy.vision:
        frozen = vision.model_copy(update={"tower": "frozen"})
        own = Vision.of(read_model_info(name, trusted=trusted, vision=frozen).processor, frozen)
    other = build_policy(name, policy.device, trusted=trusted, dtype=runner.dtype, vision=own)
    return runner.sharded(other.frozen_copy(runner.dtype))


def with_prompt(example: Example, prompt: Tokens) -> Example:
    """The same turns after another prompt, which ends as the example's own does.

    A sequence that does not start with the question, as after an agent's summary, stays as it is.
    """
    spans = []
    for span in example.spans:
        # A template that strips thinking also rewrites the end of the prompt in later turns.
        kept = common_prefix(example.prompt, span.tokens)
        tail, shift = example.prompt[kept:], len(prompt) - len(example.prompt)
        if prompt[kept + shift :] != tail:
            spans.append(span)
            continue
        sources = [place + shift for place in span.sources]
        spans.append(Span(prompt[: kept + shift] + span.tokens[kept:], tuple(sources)))
    return Example(prompt, example.completion, tuple(spans))


class Teacher(Component):
    """The distillation loss. `temperature` is the student's."""

    def __init__(
        self,
        model: Policy,
        policy: Policy,
        runner: MicroBatchRunner,
        config: TeacherConfig,
        temperature: float,
        loss: Loss,
        weight: float,
    ) -> None:
        self.model, self._policy, self._runner, self._config = model, policy, runner, config
        self._loss, self._weight = loss, weight
        self._averaged, self._is_self = config.model == "ema", config.model in SELF_TEACHERS
        self._temperature = teacher_temperature(config, temperature)
        self._same_temperature = self._temperature == temperature
        self._max_dissent = max_dissent(config)
        self._examples: dict[int, Example] = {}
        self._logprobs = self._hinted = self._counted = self._live = torch.empty(0)

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        examples = {
            row: with_prompt(batch.examples[row], rollout.teacher_prompt.token_ids)
            for row, rollout in enumerate(batch.rollouts)
            if rollout.teacher_prompt is not None and not rollout.masked
        }
        self._counted = torch.tensor([row in examples for row in range(len(batch.examples))])
        self._hinted = torch.tensor([examples.get(i, e) != e for i, e in enumerate(batch.examples)])
        # Without a hint the student would be its own teacher. All that could then come of it is a
        # rounding error, which Adam would scale up to a full step.
        self._live = self._hinted if self._is_student() else self._counted
        self._examples = {row: examples[row] for row in indices(self._live)}
        self._logprobs = torch.zeros_like(batch.old_logprobs)
        if self._examples and (self._config.loss == "sampled" or self._max_dissent < 1):
            scored = [*self._examples.values()]
            logprobs = self._runner.logprobs(self.model, scored, self._temperature)
            put(self._logprobs, list(self._examples), logprobs)
        heeded = self._heeded(batch)
        batch.informative |= (self._hinted if self._is_self else self._counted) & heeded
        term = partial(
            LossTerm, "distill", self._weight, counted=self._counted, live=self._live & heeded
        )
        if self._config.loss == "top_k":
            return [
                term(losses=self._divergences, top_k=self._config.top_k, fills=[self._logprobs])
            ]
        return [term(losses=self._sampled_losses, entropy=self._loss.needs_entropy)]

    def finish(self, batch: Batch, updates: Sequence[Tensor]) -> None:
        gaps = ((batch.old_logprobs - self._logprobs) * batch.mask).sum(1) * self._live
        batch.teacher_gaps = batch.by_group(gaps).tolist()
        kinds = {
            "": self._counted,
            "/hinted": self._hinted,
            "/unhinted": self._counted ^ self._hinted,
        }
        for kind, rows in kinds.items():
            if rows.any():
                batch.metrics[f"teacher_gap{kind}"] = float(gaps[rows].mean())
        batch.metrics["hinted"] = float(self._hinted.sum() / batch.counted.sum().clamp(min=1))
        if self._averaged:
            student = self._policy.weights()
            for name, weight in self.model.weights().items():
                weight.lerp_(student[name], self._config.rate)

    def restart(self) -> None:
        if self._averaged:
            self.model.load(self._policy.weights())

    def saved(self) -> dict[str, Saved]:
        return {"teacher": Saved(self.model.weights, self.model.load)} if self._averaged else {}

    def _heeded(self, batch: Batch) -> Tensor:
        """The rows to learn from. A hint that informs changes a few of a response's tokens, and
        one that confuses changes most. If it does so in the step as a whole, no row is trusted."""
        if self._max_dissent == 1 or not self._examples:
            return self._counted
        halved = (batch.sampler_logprobs - self._logprobs >= math.log(2)) & batch.mask
        dissent = float(halved[self._live].sum() / batch.lengths[self._live].sum())
        batch.metrics["teacher_dissent"] = dissent
        if dissent > self._max_dissent:
            log.warning(
                f"The teacher contradicts {dissent:.0%} of the sampled tokens, so its hint seems "
                "to confuse it, and such steps leave it out. Word the templates in [teacher] as "
                "this model understands them, or raise teacher.max_dissent.",
                extra={"once": "dissent"},
            )
        return batch.token_mean(halved).clamp(min=dissent) <= self._max_dissent

    def _is_student(self) -> bool:
        """The live teacher always is, and the average one until the policy first moves."""
        pairs = zip(self.model.weights().values(), self._policy.weights().values(), strict=False)
        equal = (torch.equal(to_local(ours), to_local(theirs)) for ours, theirs in pairs)
        same = self.model is self._policy or (self._averaged and all(equal))
        return all(self._runner.workers.all_gather(same)) and self._same_temperature

    def _sampled_losses(self, scored: ForwardOutput) -> Tensor:
        advantages = scored.micro.take(self._logprobs) - scored.old_logprobs
        return self._loss(scored, advantages)

    def _divergences(self, scored: ForwardOutput) -> Tensor:
        """The student's pass chooses the tokens, so the teacher's follows it, pack by pack."""
        micro, options = scored.micro, LogprobOptions(self._temperature)
        places = [i for i, row in enumerate(micro.rows) if row in self._examples]
        teacher = torch.zeros_like(scored.top_logprobs)

        def score(pack: Pack) -> None:
            members = [places[i] for i in pack.members]
            on_device = upload(torch.tensor(members), teacher.device)
            tokens = pack.unpadded(scored.tokens[on_device])
            logprobs = pack.padded(self._runner.forward(self.model, pack, options, tokens).logprobs)
            self._runner.fill(self._logprobs, [micro.rows[i] for i in members], logprobs[..., 0])
            teacher[on_device, : logprobs.shape[1]] = logprobs[..., 1:]

        self._runner.visit(self.model, [self._examples[micro.rows[i]] for i in places], score)
        mask = micro.mask & micro.take(self._live)
        return top_k_divergence(scored.top_logprobs, teacher, mask, alpha=self._config.alpha)
