"""Selective activation checkpointing."""

from contextlib import nullcontext

import torch
from helpers.tiny import (
    CPU,
    PeakBytes,
    save_tiny,
)

from ramet.models import policy as policy_module
from ramet.models.layers import selective_checkpointing
from ramet.models.loading import load_policy
from ramet.types import Example


def test_cheap_activations_are_not_kept(tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8}
    policy = load_policy(save_tiny(tmp_path, **sizes), CPU)

    def peak():
        [pack] = policy.packs([Example((1,), tuple(range(250)))], 999)
        with PeakBytes() as watch:
            policy.hidden(pack.inputs)
        return watch.peak

    frugal = peak()
    monkeypatch.setattr(policy_module, "selective_checkpointing", nullcontext)
    assert frugal < 0.65 * peak()


def test_a_product_that_is_changed_in_place_is_not_made_again():
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    with selective_checkpointing():
        changed = x * x
        changed += 1
        loss = changed.pow(2).sum()
    loss.backward()
    assert x.grad.tolist() == [2 * 5 * 4, 2 * 10 * 6]
