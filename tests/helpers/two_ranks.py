"""Two real ranks against one, on many algorithms in one pair of processes, for test_ranks.py."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import peft  # noqa: F401 (imported once, before the fork)
import torch
import torch.distributed.fsdp
from helpers.experts import save_mixture
from helpers.tiny import CPU, generate, make_group, save_tiny
from torch import distributed

from ramet import load_config
from ramet.distributed.fsdp import full_tensor, to_local
from ramet.distributed.group import WorkerGroup
from ramet.inference.offload import Offloader
from ramet.learner.build import build_learner
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.loading import build_policy, load_policy
from ramet.types import GroupSampling, Prompt

PROMPTS = [[1, 5, 6, 7], [1, *range(40, 70)], [9, 9]]
LIVE, DEAD = [0, 1, 0.2, 0], [1, 1, 1, 1]
SDPO = {"algorithm.name": "sdpo", "teacher.top_k": 5}
CASES = {
    "grpo": ({}, [LIVE] * 3),
    "one live group": ({}, [DEAD, LIVE, DEAD]),
    "no live group": ({}, [DEAD] * 3),
    "ppo": ({"algorithm.name": "ppo", "algorithm.kl": 0.1, "optim.minibatches": 2}, [LIVE] * 3),
    "sdpo": (SDPO | {"algorithm.policy_weight": 0.5}, [LIVE, DEAD, LIVE]),
    "live teacher": (SDPO | {"teacher.model": "live"}, [LIVE] * 3),
    "hybrid": ({"algorithm.name": "ppo", "optim.activation_checkpointing": True}, [LIVE] * 3),
    "lora": (
        {"lora.rank": 2, "algorithm.kl": 0.1, "optim.activation_checkpointing": True},
        [LIVE] * 3,
    ),
    "experts": ({"algorithm.router_loss": 1.0}, [LIVE, DEAD, LIVE]),
}


def groups_of(path, rewards):
    """Only the first group has hints, so one rank has nothing for the teacher."""
    completions = generate(load_policy(path, CPU), PROMPTS, GroupSampling(4, 10))
    first, *others = map(make_group, PROMPTS, completions, rewards)
    hinted = [
        replace(r, teacher_prompt=Prompt("", (3, i, 4))) for i, r in enumerate(first.rollouts)
    ]
    return [replace(first, rollouts=tuple(hinted)), *others]


def two_steps(path, settings, groups, workers):
    """Every gradient that an optimiser was given, the metrics, and this rank's optimiser state."""
    config = load_config(None, {"optim.lr": 1e-4, **settings})
    policy = build_policy(path, CPU, config.lora)
    if workers.size == 1:
        policy.materialize()
    learner = build_learner(config, policy, MicroBatchRunner(24, torch.float32, workers), 2)
    optimizers = [
        owner.optimizer for owner in (learner, *learner.components) if hasattr(owner, "optimizer")
    ]
    gradients = []
    for optimizer in optimizers:

        def watch(lr, optimizer=optimizer, step=optimizer.step):
            found = [p.grad for p in optimizer._parameters.values() if p.grad is not None]
            gradients.append(torch.cat([full_tensor(gradient).flatten() for gradient in found]))
            return step(lr)

        optimizer.step = watch
    metrics = [learner.step(1, groups).metrics]
    if workers.size > 1:  # Its shards leave and come back, as they do for a large cache.
        tensors = [tensor for part in learner.state_dict().values() for tensor in part.values()]
        offloader = Offloader(lambda: tensors, load_policy(path, CPU), lambda: 10**9)
        offloader.offload()
        assert not any(to_local(tensor).untyped_storage().nbytes() for tensor in tensors)
        offloader.restore()
    metrics.append(learner.step(2, groups).metrics)
    held = sum(to_local(t).numel() for o in optimizers for t in o.state_dict().values())
    return gradients, metrics, held


def main(folder):
    torch.set_num_threads(1)
    path = save_tiny(folder / "model", tie_word_embeddings=True)
    paths = dict.fromkeys(CASES, path) | {
        "experts": save_mixture(folder / "experts", num_experts=6)
    }
    paths["hybrid"] = save_tiny(folder / "hybrid", "qwen3_5_text")
    groups = {name: groups_of(paths[name], rewards) for name, (_, rewards) in CASES.items()}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    rank = int(os.fork() == 0)
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, world_size=2, rank=rank)
    found = {}
    for name, (settings, _) in CASES.items():
        path = paths[name]
        split, metrics, held = two_steps(path, settings, groups[name], WorkerGroup(rank, 2))
        alone, wanted, all_held = two_steps(path, settings, groups[name], WorkerGroup())
        errors = [float((a - b).norm() / b.norm()) for a, b in zip(split, alone, strict=True)]
        found[name] = {"errors": errors, "metrics": [metrics, wanted], "held": [held, all_held]}
    (folder / f"rank-{rank}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()
    if not rank:
        os.wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
