"""The faster forms of the matmuls and of the backward pass give what the plain ones give."""

import os
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise

import pytest
import torch
from helpers import paged_cases
from helpers.runs import run_helper
from helpers.tiny import (
    CPU,
    PROMPTS,
    assert_like_stock,
    generate,
    save_tiny,
)

from ramet.inference.sampler import truncate
from ramet.kernels import attention, cpu, paged_cpu, tiles
from ramet.models import selection
from ramet.models.attention import TiledBackend, Tree, VarlenBackend
from ramet.models.loading import load_policy
from ramet.types import GroupSampling

onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@onednn
@pytest.mark.parametrize("kind", ["llama", "phi"])  # The second has biases.
def test_onednn_gives_stock_logprobs_and_gradients(tmp_path, kind):
    path = save_tiny(tmp_path, kind)
    policy = load_policy(path, CPU, kernels="onednn")
    groups = assert_like_stock(
        policy, path, PROMPTS, GroupSampling(3, 30), pack_tokens=40, atol=1e-4
    )
    half = generate(policy.frozen_copy(torch.bfloat16), PROMPTS, GroupSampling(3, 30))
    assert half[0][0].logprobs[0] == pytest.approx(groups[0][0].logprobs[0], abs=0.1)


def test_a_kernel_that_fails_is_given_up_with_a_warning(llama, monkeypatch, caplog):
    original = paged_cpu.paged_attention
    monkeypatch.setattr(paged_cpu, "paged_attention", lambda *given: 1.1 * original(*given))
    policy = load_policy(llama, CPU)
    assert caplog.text.count("its results are wrong") == 1
    assert_like_stock(policy, llama, PROMPTS, GroupSampling(3, 9), pack_tokens=40, atol=1e-4)


def test_the_fastest_fp32_matmuls_round_nothing_and_leave_torchs_setting():
    left, right = torch.randn(4, 90, 64), torch.randn(4, 64, 70)
    before = torch.backends.mkldnn.matmul.fp32_precision
    with cpu.fastest_fp32():
        product = left @ right
    torch.testing.assert_close(product.double(), left.double() @ right.double(), atol=1e-4, rtol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def assert_like_naive(backend, heads, num_kv_heads, size, window=None, softcap=None, sinks=False):
    """Attention within a tree, and its gradients."""
    torch.manual_seed(0)
    prompt = (1,) * 37
    branches = [(2,) * 150, (2, 2, 3), (4,) * 20, *((token,) * 5 for token in range(5, 20))]
    tree = Tree([*(prompt + branch for branch in branches), (1, 5), (6,)])
    shapes = [(len(tree.tokens), count, size) for count in (heads, num_kv_heads, num_kv_heads)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes + [(heads,)] * sinks]
    (query, key, value), layer = inputs[:3], attention.Layer(0.3, window, softcap, *inputs[3:])
    seen = {i: path[: n + 1][-(window or 999) :] for path in tree.paths for n, i in enumerate(path)}
    wanted = [
        paged_cases.naive(layer, query[i], key[keys], value[keys]) for i, keys in seen.items()
    ]
    results = backend(tree, CPU).attend(layer, query, key, value), torch.stack(wanted).float()
    torch.testing.assert_close(*results)
    direction = torch.randn(query.shape)
    gradients = [torch.autograd.grad(result, inputs, direction) for result in results]
    torch.testing.assert_close(*gradients, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("shape", "batch_pairs"),
    [
        ((6, 2, 64), 2**17),
        ((2, 2, 10), 1),
        ((4, 1, 40, 9), 2**13),
        ((4, 2, 8, 70, 1.5, True), 2**17),
    ],
)
def test_tree_attention_and_its_gradient_equal_naive_ones(monkeypatch, shape, batch_pairs):
    monkeypatch.setattr(tiles, "CPU_BATCH_PAIRS", batch_pairs)
    tiles._plan.cache_clear()
    assert_like_naive(TiledBackend, *shape)


def test_sinks_and_a_soft_cap_keep_no_scores_for_the_backward_pass():
    query = torch.randn(1500, 2, 8, requires_grad=True)
    layer, saved = attention.Layer(0.3, None, 30.0, torch.zeros(2, requires_grad=True)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        TiledBackend(Tree([tuple(range(1500))]), CPU).attend(layer, query, query, query)
    assert max(tensor.numel() for tensor in saved) == query.numel()


@pytest.mark.parametrize("case", paged_cases.CASES)
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("torch", torch.float32), ("torch", torch.bfloat16), ("sparse", torch.float32)],
)
def test_paged_attention_equals_a_naive_one(kernel, dtype, case):
    paged_cases.check(kernel, case, dtype, CPU)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_the_triton_kernel_is_right_and_compiles_for_each_gpu(mode):
    """In a process of its own, since Triton reads TRITON_INTERPRET as it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(mode == "interpret"))}
    run_helper("paged_cases", mode, env=environment)


@pytest.fixture
def flash_on_cpu():
    """FlashAttention's two operations as its paper and its manual give them."""

    def logits_of(query, key, query_starts, key_starts, longest, scale, window_size_left=None, **_):
        seen = torch.zeros(len(query), len(key), dtype=torch.bool)
        spans = pairwise(query_starts.tolist()), pairwise(key_starts.tolist())
        for (a, b), (c, d) in zip(*spans, strict=True):
            assert 0 < b - a <= d - c <= longest
            for i in range(a, b):  # A sequence's last query is at its last key.
                end = d - (b - 1 - i)
                first = c if window_size_left is None else max(c, end - 1 - window_size_left)
                seen[i, first:end] = True
        return (scale * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(~seen, -torch.inf)

    def repeated(query, *states):
        return (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in states)

    def forward(query, key, value, query_starts, key_starts, longest, *_, **options):
        key, value = repeated(query, key, value)
        logits = logits_of(query, key, query_starts, key_starts, longest, **options)
        result = torch.einsum("hqk,khd->qhd", logits.softmax(-1), value).contiguous()
        return result, logits.logsumexp(-1), *(torch.zeros(2) for _ in range(3))

    def backward(d_result, query, key, value, result, logsumexp, *sequences, **options):
        keys, values = repeated(query, key, value)
        weights = (logits_of(query, keys, *sequences[:3], **options) - logsumexp[..., None]).exp()
        d_weights = torch.einsum("qhd,khd->hqk", d_result, values)
        d_logits = weights * (d_weights - (d_result * result).sum(-1).T[..., None])
        d_keys = torch.einsum("hqk,qhd->khd", d_logits, query) * options["scale"]
        d_values = torch.einsum("hqk,qhd->khd", weights, d_result)
        d_query = torch.einsum("hqk,khd->qhd", d_logits, keys) * options["scale"]
        return d_query, *(d.unflatten(1, (key.shape[1], -1)).sum(2) for d in (d_keys, d_values))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@pytest.mark.parametrize("shape", [(4, 2, 8, 20, None, True), (2, 1, 8, None, 1.5)])
def test_flash_attention_takes_sinks_and_leaves_a_soft_cap_to_the_tiles(flash_on_cpu, shape):
    assert_like_naive(VarlenBackend, *shape)


def test_a_pack_as_sequences_of_variable_length_gives_stock_gradients(tmp_path, flash_on_cpu):
    path = save_tiny(tmp_path, "qwen2")
    policy = load_policy(path, CPU)
    selection._compare_packs("varlen", policy.attention[0], CPU, torch.float32)
    policy.kernels = replace(policy.kernels, packs="varlen")
    prompts = [[1, 2, 3, 4], [1, 2, 3], [9]]
    assert_like_stock(
        policy, path, prompts, GroupSampling(6, 7, 1.0, top_k=2), pack_tokens=50, atol=1e-4
    )


def test_flash_attention_is_called_as_torch_declares_it():
    query, key = (torch.empty(9, n, 64, device="meta").half().requires_grad_() for n in (4, 2))
    backend = VarlenBackend(Tree([tuple(range(6)), (0, 1, 2, 7, 8, 9)]), query.device)
    sinks = torch.empty(4, device="meta", requires_grad=True)
    backend.attend(attention.Layer(0.1, 4, None, sinks), query, key, key).sum().backward()
    assert all(x.grad.shape == x.shape for x in (query, key, sinks))


def test_tree_attention_does_not_follow_torchs_default_type():
    backend, layer = TiledBackend(Tree([(1,) * 70]), CPU), attention.Layer(0.3)
    query = torch.randn(70, 2, 8, requires_grad=True)

    def gradient():
        return torch.autograd.grad(backend.attend(layer, query, query, query).sum(), query)

    wanted = gradient()
    torch.set_default_dtype(torch.float64)
    try:
        actual = gradient()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, wanted)


@pytest.mark.parametrize("sharpness", [0.0, 1.0, 8.0])
def test_top_p_keeps_what_a_full_sort_keeps(sharpness):
    noise = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    probs = (noise * (sharpness + 0.01)).softmax(-1)
    top, order = probs.sort(descending=True)
    wanted = torch.zeros_like(probs).scatter(1, order, top * (top.cumsum(-1) - top < 0.9))
    assert torch.equal(truncate(probs, 0, 0.9), wanted)
