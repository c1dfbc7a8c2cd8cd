"""The faster forms of the products and of the backward pass give what the plain ones give."""

import json
from contextlib import nullcontext

import pytest
import torch
from runs import RUN
from test_learner import PROMPTS, PeakBytes
from tiny import CPU, assert_like_stock, generate, save_tiny

from ramet import load_config
from ramet.kernels.truncate import truncate
from ramet.model import policy as policy_module
from ramet.model.device import place
from ramet.model.files import load_policy
from ramet.model.frugal import frugal_activations
from ramet.records import Example, Sampling

onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@onednn
@pytest.mark.parametrize("kind", ["llama", "phi"])  # The second has biases.
def test_onednn_gives_stock_logprobs_and_gradients(tmp_path, kind):
    path = save_tiny(tmp_path, kind)
    policy = load_policy(path, CPU, kernels="onednn")
    groups = assert_like_stock(policy, path, PROMPTS, Sampling(3, 30), pack_tokens=40, atol=1e-4)
    half = generate(policy.frozen_copy(torch.bfloat16), PROMPTS, Sampling(3, 30))
    assert half[0][0].logprobs[0] == pytest.approx(groups[0][0].logprobs[0], abs=0.1)


@onednn
def test_kernels_follow_the_processor_unless_they_are_set(monkeypatch):
    def chosen(features, **settings):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features, raising=False)
        return place(load_config(None, {"device": "cpu", **settings})).kernels

    assert chosen({"avx512_bf16": True}) == "blas"
    assert chosen({"avx512_bf16": True}, precision="bf16") == "onednn"
    assert chosen({"sse4a": True}) == "onednn"
    assert chosen({"sse4a": True}, kernels="blas") == "blas"


@onednn
def test_a_resume_keeps_the_kernels_that_the_run_began_with(train, monkeypatch):
    for steps, amd in [(1, True), (2, False)]:
        monkeypatch.setattr(
            torch.cpu, "get_capabilities", lambda a=amd: {"sse4a": a}, raising=False
        )
        train("--steps", steps)
        assert json.loads((RUN / "run.json").read_text())["resolved"]["kernels"] == "onednn"


def test_cheap_activations_are_not_kept(tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8}
    policy = load_policy(save_tiny(tmp_path, **sizes), CPU)

    def peak():
        [pack] = policy.packs([Example((1,), tuple(range(250)))], 999)
        with PeakBytes() as watch:
            policy.hidden(pack.inputs)
        return watch.peak

    frugal = peak()
    monkeypatch.setattr(policy_module, "frugal_activations", nullcontext)
    assert frugal < 0.65 * peak()


def test_a_product_that_is_changed_in_place_is_not_made_again():
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    with frugal_activations():
        changed = x * x
        changed += 1
        loss = changed.pow(2).sum()
    loss.backward()
    assert x.grad.tolist() == [2 * 5 * 4, 2 * 10 * 6]


@pytest.mark.parametrize("sharpness", [0.0, 1.0, 8.0])
def test_top_p_keeps_what_a_full_sort_keeps(sharpness):
    noise = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    probs = (noise * (sharpness + 0.01)).softmax(-1)
    top, order = probs.sort(descending=True)
    wanted = torch.zeros_like(probs).scatter(1, order, top * (top.cumsum(-1) - top < 0.9))
    assert torch.equal(truncate(probs, 0, 0.9), wanted)
