"""The one update step. What it computes is decided by its parts."""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from ramet.algorithms.losses import importance_weights
from ramet.config.algorithm import Average
from ramet.config.engines import ENGINES
from ramet.config.run import OptimConfig, RolloutConfig
from ramet.distributed.checkpoint import load_tensors, save_shards, save_whole
from ramet.distributed.fsdp import full_tensor, is_sharded
from ramet.learner.batch import Batch, MicroBatch, indices, put
from ramet.learner.components import Component, ForwardOutput, LossTerm, Saved
from ramet.learner.microbatch import MicroBatchRunner, UpdateStats
from ramet.learner.optimizer import LRSchedule, Optimizer
from ramet.models.lm_head import LogprobOptions, TokenScores
from ramet.models.lora import adapter_dropout, dropout_layers
from ramet.models.packing import Pack
from ramet.models.policy import Policy
from ramet.models.router import balance_losses, router_logits
from ramet.types import Example, Group, Metrics, Update


@dataclass(frozen=True, slots=True)
class Objective:
    """What the warm start, or the steps after it, train for."""

    components: Sequence[Component]
    schedule: LRSchedule
    average: Average = "tokens"
    temperature: float = 1.0

    def prepare(self, batch: Batch) -> list[LossTerm]:
        return [term for component in self.components for term in component.prepare(batch)]


class Learner:
    """Updates the policy from graded groups. Its components decide what the loss is."""

    def __init__(
        self,
        policy: Policy,
        runner: MicroBatchRunner,
        objective: Objective,
        warm_objective: Objective,
        optim: OptimConfig,
        rollout: RolloutConfig,
    ) -> None:
        self.policy, self.runner = runner.sharded(policy), runner
        self.components = objective.components
        self.optimizer = Optimizer(policy.model, optim, runner.dtype)
        self._objective, self._warm_objective = objective, warm_objective
        self._optim, self._rollout = optim, rollout

    def weights(self) -> dict[str, Tensor]:
        return self.policy.weights()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Tensors by name, for each file of a checkpoint."""
        return {name: part.tensors() for name, part in self._saved().items()}

    def full_weights(self) -> dict[str, Tensor]:
        return self._gather(self.weights())

    def save(self, folder: Path) -> None:
        """Writes each part of `state_dict`. If all see the folder, each rank writes its shards."""
        workers = self.runner.workers
        shared = all(workers.all_gather(folder.exists()))
        for name, tensors in self.state_dict().items():
            if shared and any(map(is_sharded, tensors.values())):
                save_shards(tensors, folder / name)
                continue
            whole = self._gather(tensors)
            if workers.rank == 0:
                save_whole(whole, folder / name)

    def restore(self, folder: Path, missing: Collection[str] = ()) -> None:
        """From what `save` wrote, on any number of ranks. The `missing` parts start afresh."""
        for name, part in self._saved().items():
            if name not in missing:
                part.load(self._read(folder / name))
        for component in self.components:
            if component.saved().keys() & missing:
                component.restart()

    def start_from(self, folder: Path) -> None:
        """Takes a checkpoint's weights as those of step 0, as if a warm start had just ended."""
        self.policy.load(self._read(folder / "model"))
        self._restart()

    def sft_step(self, step: int, demonstrations: Sequence[Group]) -> float | None:
        """One update of the warm start. Returns its loss, unless it was skipped."""
        objective, batch = self._warm_objective, Batch(step, demonstrations, None)
        stats = self._update(objective, batch, objective.prepare(batch), batch.counted, 0)
        if step == objective.schedule.steps:
            self._restart()
        return math.fsum(stats.losses.values()) if math.isfinite(stats.grad_norm) else None

    def step(self, step: int, groups: Sequence[Group]) -> Update:
        """One RL step: an update for each mini-batch that has something to teach, in each epoch."""
        staleness = max(group.staleness for group in groups)
        off_policy = (
            self.runner.dtype != torch.float32
            or staleness
            or ENGINES[self._rollout.engine].is_external
        )
        batch = Batch(step, groups, self.score if off_policy else None)
        terms = self._objective.prepare(batch)
        live = torch.stack([term.live for term in terms]).any(0)
        updates = batch.minibatches(self._optim.minibatches) * self._optim.epochs
        work = [(i, rows) for i, rows in enumerate(updates) if (rows & live).any()]
        # The first update finds its own old log-probabilities. With none, one row shows the gap.
        row = next((i for i, r in enumerate(batch.rollouts) if r.completion.token_ids), 0)
        first = work[0][1] & live if work else torch.arange(len(live)) == row
        batch.fix_old_logprobs(live & ~first)
        checked = None
        if not work:
            put(batch.old_logprobs, [row], self.score(batch.chosen([row])))
        elif dropout_layers(self.policy):  # The update's pass then agrees with no sampler.
            checked = self.score(batch.chosen([row]))
        all_stats = [self._update(self._objective, batch, terms, rows, i) for i, rows in work]
        if checked is None:
            gaps = (batch.old_logprobs - batch.sampler_logprobs)[batch.mask & first[:, None]]
        else:
            gaps = checked[0] - batch.sampler_logprobs[row, : checked.shape[1]]
        batch.metrics |= _update_metrics(all_stats) | {
            "lr": self._objective.schedule(step),
            "staleness": staleness,
            **({"logprob_gap": float(gaps.abs().mean())} if batch.sampled else {}),
            **batch.dead_groups(),
        }
        self.runner.before_change()
        for component in self.components:
            component.finish(batch, updates)
        means = (batch.token_mean(values) for values in (batch.advantages, batch.advantages.abs()))
        signed, absolute = (batch.by_group(mean).tolist() for mean in means)
        metrics = {f"train/{name}": value for name, value in batch.metrics.items()}
        by_turn = batch.turn_means(batch.advantages)
        return Update(signed, absolute, metrics, batch.teacher_gaps, by_turn)

    def score(self, examples: Sequence[Example]) -> Tensor:
        """The completions' log-probabilities under the live weights, as padded rows."""
        return self.runner.logprobs(self.policy, examples, self._objective.temperature)

    def _saved(self) -> dict[str, Saved]:
        parts = {
            "model": Saved(self.policy.weights, self.policy.load),
            "optimizer": Saved(self.optimizer.state_dict, self.optimizer.load_state_dict),
        }
        for component in self.components:
            parts |= component.saved()
        return parts

    def _restart(self) -> None:
        self.optimizer.reset()  # RL's gradients are of another scale than a warm start's moments.
        for component in self.components:
            component.restart()

    def _read(self, path: Path) -> dict[str, Tensor]:
        return load_tensors(path, like=next(iter(self.weights().values())))

    def _gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Shards are gathered one tensor at a time, into rank 0's main memory."""
        workers = self.runner.workers
        if workers.size == 1:
            return tensors
        gathered = ((name, full_tensor(tensor)) for name, tensor in tensors.items())
        return {name: tensor.cpu() for name, tensor in gathered if workers.rank == 0}

    def _update(
        self,
        objective: Objective,
        batch: Batch,
        terms: Sequence[LossTerm],
        minibatch: Tensor,
        number: int,
    ) -> UpdateStats:
        terms = [term for term in terms if (term.live & minibatch).any()]
        average = objective.average
        factors = [(term, self._factors(batch, term, minibatch, average)) for term in terms]
        rows = indices(torch.stack([term.live for term in terms]).any(0) & minibatch)
        entropy, top_k = any(term.entropy for term in terms), max(term.top_k for term in terms)
        options = LogprobOptions(objective.temperature, entropy, top_k)
        routing = any(term.routing for term in terms)
        forward = partial(self.runner.forward, self.policy)

        def losses(pack: Pack) -> dict[str, Tensor]:
            micro = MicroBatch([rows[i] for i in pack.members], pack.mask)
            with router_logits(self.policy) if routing else nullcontext() as routed:
                scored = self._scored(batch, micro, pack, forward(pack, options))
            if routed:
                balance = balance_losses(self.policy.model, routed, pack)
                scored = replace(scored, balance_losses=balance)
            return {
                term.name: pack.unpadded(term.losses(scored) * micro.take(factor)).sum()
                for term, factor in factors
            }

        examples = batch.chosen(rows)
        lr = objective.schedule(batch.step, number)
        with adapter_dropout(self.policy, hash((batch.step, number, *examples[0].completion))):
            stats = self.runner.update(self.policy, self.optimizer, lr, examples, losses)
        for filled in (batch.old_logprobs, *(tensor for term in terms for tensor in term.fills)):
            self.runner.merge(filled, [rows[i] for i in stats.computed])
        batch.is_updated = True
        return stats

    def _factors(self, batch: Batch, term: LossTerm, minibatch: Tensor, average: Average) -> Tensor:
        """What each row's tokens weigh. A row that is not computed still counts in the mean."""
        counted, lengths = term.counted & minibatch, batch.lengths
        denominators = {
            "tokens": lengths[counted].sum(),
            "sequences": counted.sum() * lengths,
            "constant": counted.sum() * self._rollout.max_tokens,
        }
        return term.weight * term.live / denominators[average].clamp(min=1)

    def _scored(
        self, batch: Batch, micro: MicroBatch, pack: Pack, scores: TokenScores
    ) -> ForwardOutput:
        every = pack.padded(scores.logprobs)
        logprobs = every[..., 0]
        if not batch.is_updated:
            self.runner.fill(batch.old_logprobs, micro.rows, logprobs)
        old = micro.take(batch.old_logprobs) if batch.is_updated else logprobs.detach().clone()
        sampled = micro.take(batch.sampler_logprobs)
        correction: Tensor | float = 1.0
        if batch.off_policy:
            rollout = self._rollout
            correction = importance_weights(
                old, sampled, rollout.importance, *rollout.importance_bounds
            )
        entropy, tokens = pack.padded(scores.entropy), pack.padded(scores.tokens)
        top = every[..., 1:]
        return ForwardOutput(micro, logprobs, old, sampled, correction, entropy, tokens, top)


def _update_metrics(all_stats: Sequence[UpdateStats]) -> Metrics:
    applied = [stats for stats in all_stats if math.isfinite(stats.grad_norm)]
    names = dict.fromkeys(name for stats in applied for name in stats.losses)
    terms = {f"loss/{name}": fmean(d.losses.get(name, 0.0) for d in applied) for name in names}
    return terms | {
        "loss": math.fsum(terms.values()),
        "grad_norm": fmean([stats.grad_norm for stats in applied] or [0.0]),
        "skipped_updates": len(all_stats) - len(applied),
    }
