"""Mixtures of experts: how they are read, what they compute in, and their adapters."""

import re
from dataclasses import replace

import peft
import pytest
import torch
from helpers.experts import MIXTURES, save_mixture
from helpers.quantized import rewrite
from helpers.tiny import (
    CPU,
    PROMPTS,
    add_requests,
    assert_like_stock,
    assert_same_gradients,
    make_engine,
    naive_logprobs,
    shaken,
    stock_model,
)
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from ramet import UsageError
from ramet.config.run import LoraConfig
from ramet.inference.base import Distribution, Limits
from ramet.inference.build import build_engine
from ramet.inference.model_runner import ModelRunner
from ramet.models import loading
from ramet.models.device import autocast
from ramet.models.experts import expert_modules
from ramet.models.grouped import grouped_matmul
from ramet.models.loading import build_policy, checkpoint_weights, load_policy, read_size
from ramet.models.selection import require_close
from ramet.models.verify import enable_compiling
from ramet.models.weights import FileTensor
from ramet.types import Example, GroupSampling

PAIRS = [((1, 2, 3), (4, 5, 6, 7, 8)), ((1, 2, 3), (9, 10))]


def logprobs(policy, dtype=torch.float32):
    [pack] = policy.packs([Example(*pair) for pair in PAIRS], 64)
    assert pack.members == [0, 1]
    with autocast(CPU, dtype):
        return policy(pack).logprobs[:, 0]


def stock_logprobs(model):
    model.set_experts_implementation("eager")
    return torch.cat(naive_logprobs(model, PAIRS))


def gradients(policy):
    return {name: p.grad for name, p in policy.model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("kind", MIXTURES)
def test_it_is_read_in_parts_and_has_the_stock_logprobs_and_gradients(tmp_path, monkeypatch, kind):
    path = save_mixture(tmp_path, kind)
    monkeypatch.setattr(loading.Architecture, "load", pytest.fail)
    policy, stock = load_policy(path, CPU), stock_model(path)
    assert policy.model.config._experts_implementation == "ramet"
    torch.testing.assert_close(policy.model.state_dict(), stock.state_dict(), atol=0, rtol=0)
    actual, wanted = logprobs(policy), stock_logprobs(stock)
    torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=0)
    (actual.sum() + wanted.sum()).backward()
    assert_same_gradients(gradients(policy), stock)
    sent = dict(checkpoint_weights(policy, torch.float32))
    torch.testing.assert_close(sent, load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)


def test_it_generates_as_the_stock_model(tmp_path):
    path = save_mixture(tmp_path)
    policy = load_policy(path, CPU)
    assert_like_stock(policy, path, PROMPTS, GroupSampling(2, 6), pack_tokens=64, atol=1e-4)


def test_a_rank_reads_only_its_own_experts(tmp_path, monkeypatch):
    """With 12 experts, the order of their names is not that of their numbers."""
    path, name = save_mixture(tmp_path, num_experts=12), "model.layers.1.mlp.experts.gate_up_proj"
    base, read, getitem = build_policy(path, CPU).base, [], FileTensor.__getitem__
    monkeypatch.setattr(
        FileTensor, "__getitem__", lambda self, index: read.append(self.key) or getitem(self, index)
    )
    wanted = stock_model(path).get_parameter(name)
    assert torch.equal(base.read(name, torch.float32, slice(9, 12)), wanted[9:])
    assert {key.split(".")[5] for key in read} == {"9", "10", "11"}
    assert base.read(name, torch.float32, slice(12, 12)).shape == wanted[12:].shape


@pytest.mark.parametrize("lost", ["3.up_proj", "3.down_proj"])
def test_files_that_lack_an_expert_are_refused(tmp_path, lost):
    key = f"model.layers.0.mlp.experts.{lost}.weight"
    path = rewrite(save_mixture(tmp_path / "whole"), tmp_path / "m", lambda t: t.pop(key))
    with pytest.raises(UsageError):
        load_policy(path, CPU)


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if re.match("_grouped_mm|multiply_groups", function.__name__):
            self.dtypes.add(args[0].dtype)
        return function(*args, **kwargs or {})


def test_fp32_experts_compute_in_bf16(tmp_path):
    """Every token goes to every expert, so that rounding changes no choice."""
    policy = load_policy(save_mixture(tmp_path, num_experts_per_tok=4), CPU, dtype=torch.bfloat16)
    logprobs(policy).sum().backward()
    wanted = gradients(policy)
    policy.zero_grad()
    with GroupedProducts() as products:
        logprobs(policy, torch.bfloat16).sum().backward()
    assert products.dtypes == {torch.bfloat16}
    for name, gradient in gradients(policy).items():
        assert gradient.dtype == torch.float32
        assert (gradient - wanted[name]).norm() < 0.1 * wanted[name].norm(), name


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_gpus_product_is_each_rows_own_and_keeps_no_rounded_copy(monkeypatch, is_transposed):
    """torch's kernel also runs on a CPU. The second expert has no row."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    rows, weight = torch.randn(7, 16).bfloat16(), torch.randn(3, 16, 16, requires_grad=True)
    ends, saved = torch.tensor([3, 3, 7], dtype=torch.int32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        actual = grouped_matmul(rows, weight, ends, is_transposed=is_transposed)
    matrices = (weight if is_transposed else weight.mT)[[0, 0, 0, 2, 2, 2, 2]]
    wanted = torch.einsum("ri,rio->ro", rows.float(), matrices)
    assert actual.dtype == torch.bfloat16
    assert all(tensor.ndim < 3 for tensor in saved)
    results = [
        (x.float(), *torch.autograd.grad(x.square().sum(), weight)) for x in (actual, wanted)
    ]
    require_close(*results, 0.02)


def test_experts_whose_own_code_computes_something_else_keep_it(tmp_path, caplog, monkeypatch):
    path = save_mixture(tmp_path)
    monkeypatch.setattr(Qwen3MoeExperts, "_apply_gate", lambda self, rows: rows[:, :16])
    actual = logprobs(load_policy(path, CPU))
    torch.testing.assert_close(actual, stock_logprobs(stock_model(path)), atol=1e-4, rtol=0)
    assert "experts run on transformers' slower code" in caplog.text


@pytest.mark.parametrize("targets", [[], ["q_proj", "gate_proj", "up_proj", "down_proj"]])
def test_an_adapter_on_experts_is_pefts_and_is_counted_and_sent_merged(tmp_path, targets):
    path = save_mixture(tmp_path / "m")
    policy = load_policy(path, CPU, LoraConfig(rank=3, targets=targets))
    trained = shaken(policy)
    assert any(".experts." in name for name in trained)
    per_rank = read_size(path, trusted=False, targets=targets).adapter_parameters_per_rank
    assert 3 * per_rank == sum(weight.numel() for weight in trained.values())
    policy.model.save_pretrained(tmp_path / "adapter")
    saved = read_size(str(tmp_path / "adapter"), trusted=False)
    assert (saved.adapter_rank, saved.adapter_parameters_per_rank) == (3, per_rank)
    theirs = peft.PeftModel.from_pretrained(
        stock_model(path), tmp_path / "adapter", is_trainable=True
    )
    actual, wanted = logprobs(policy), stock_logprobs(theirs)
    torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=0)
    (actual.sum() + wanted.sum()).backward()
    assert_same_gradients(gradients(policy), theirs.get_base_model())
    theirs.merge_and_unload().save_pretrained(tmp_path / "merged")
    sent = dict(checkpoint_weights(policy, torch.float32))
    torch.testing.assert_close(sent, load_file(tmp_path / "merged" / "model.safetensors"))


def test_nf4_holds_the_experts_in_4_bits_and_no_expanded_copy_for_the_backward_pass(tmp_path):
    path = save_mixture(tmp_path / "m")
    policy = load_policy(path, CPU, LoraConfig(rank=2, quantize="nf4"))
    assert not [weight for weight in policy.parameters() if weight.ndim == 3]
    shaken(policy)
    sent, key = dict(checkpoint_weights(policy, torch.float32)), "model.layers.0.mlp.experts.1."
    stored = load_file(tmp_path / "m" / "model.safetensors")[f"{key}up_proj.weight"]
    assert 0.02 < (sent[f"{key}up_proj.weight"] - stored).norm() / stored.norm() < 0.2
    rounded = stock_model(rewrite(path, tmp_path / "rounded", lambda tensors: tensors.update(sent)))
    actual = logprobs(policy)
    torch.testing.assert_close(actual, stock_logprobs(rounded), atol=1e-4, rtol=0)
    saved, experts = [], policy.model.model.layers[0].mlp.experts
    hidden, choices = torch.randn(5, 32, requires_grad=True), torch.tensor([[0, 2]] * 5)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        experts(hidden, choices, torch.ones(5, 2)).sum().backward()
    assert hidden.grad.any()
    assert max(tensor.numel() for tensor in saved) < 4 * 16 * 32


@pytest.mark.parametrize(
    ("lora", "dtype"),
    [
        (LoraConfig(), torch.bfloat16),
        pytest.param(LoraConfig(rank=2), torch.bfloat16, marks=pytest.mark.thorough),
        pytest.param(LoraConfig(rank=2, quantize="nf4"), torch.float32, marks=pytest.mark.thorough),
    ],
)
def test_both_passes_are_compiled(tmp_path, compilations, caplog, lora, dtype):
    policy = load_policy(save_mixture(tmp_path, num_experts_per_tok=4), CPU, lora, dtype=dtype)
    shaken(policy)
    engine = build_engine(policy.frozen_copy(dtype), Limits(8, 10**8, 64), None, compiles=True)
    assert engine.runner.model.compiled, caplog.text
    assert enable_compiling(policy, dtype) is None


@pytest.mark.parametrize("rank", [0, 2])
def test_the_decode_step_reads_no_value_as_a_cuda_graph_needs(tmp_path, rank):
    """A meta tensor has no values, so asking for one raises."""
    policy = load_policy(save_mixture(tmp_path), CPU, LoraConfig(rank=rank))
    engine = make_engine(policy)
    add_requests(engine, PROMPTS, GroupSampling(2, 9))
    engine.step()
    message = next(iter(engine.runner._buckets.values())).message.to("meta")
    runner = ModelRunner(policy.frozen_copy(torch.bfloat16).to("meta"), Limits(9, 0, 64))
    runner.allocate(9, 9)
    with torch.no_grad(), GroupedProducts() as products:
        runner.decode(runner.tables.decode_inputs(message), Distribution())
    assert products.dtypes == {torch.bfloat16}


@pytest.mark.thorough
def test_a_gpus_update_is_compiled_once(tmp_path, compilations):
    """On meta tensors, with fp32 experts under an adapter that compute in bf16."""
    policy = load_policy(save_mixture(tmp_path), CPU, LoraConfig(rank=2)).to("meta", torch.bfloat16)
    for experts in expert_modules(policy).values():
        experts.float()
    policy.kernels = replace(policy.kernels, packs="varlen")
    policy.set_compiled(True)
    for samples, length in [(3, 20), (5, 77)]:
        examples = [Example((1, 2, 3), (i, *range(length))) for i in range(samples)]
        [pack] = policy.packs(examples, 999)
        policy.hidden(pack.inputs).sum().backward()
    assert compilations.frame_count <= 2  # The first layer's input has no gradient.
    assert gradients(policy).keys() == policy.weights().keys()
