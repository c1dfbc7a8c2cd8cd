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
from ramet.kernels import attention, cpp
from ramet.models import selection
from ramet.models.attention import CppBackend, Tree, VarlenBackend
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


@pytest.mark.parametrize("name", ["thin_matmul", "paged_attention", "tree_attention"])
def test_a_cpp_kernel_that_fails_is_given_up_with_a_warning(llama, monkeypatch, caplog, name):
    original = getattr(cpp, name)
    monkeypatch.setattr(cpp, name, lambda first, *others: original(1.1 * first, *others))
    policy = load_policy(llama, CPU, kernels="cpp")
    assert caplog.text.count("its results are wrong") == 1
    assert_like_stock(policy, llama, PROMPTS, GroupSampling(3, 9), pack_tokens=40, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 8, 9, 16, 17, 33, 300])
@pytest.mark.parametrize(("outputs", "inputs"), [(5, 3), (6, 1), (13, 70), (96, 64)])
def test_the_thin_matmul_equals_a_plain_one(rows, outputs, inputs):
    input, weight = torch.randn(inputs, rows).T, torch.randn(outputs, inputs)
    wanted = (input.double() @ weight.double().T).float()
    torch.testing.assert_close(cpp.thin_matmul(input, weight, False), wanted, atol=1e-4, rtol=0)


@pytest.mark.skipif(not cpp.has_thin_matmul(torch.bfloat16), reason="no bfloat16 instructions")
@pytest.mark.parametrize(("rows", "inputs"), [(1, 2), (17, 70), (33, 64), (8, 7)])
def test_the_thin_matmul_in_bfloat16_is_the_rounded_exact_one(rows, inputs):
    """Sums of small integers are exact in fp32, so only the last rounding is left."""
    input, weight = (torch.randint(-30, 30, (size, inputs)).bfloat16() for size in (rows, 13))
    wanted = (input.double() @ weight.double().T).bfloat16()
    assert torch.equal(cpp.thin_matmul(input, weight, False), wanted)


@pytest.mark.parametrize(
    ("heads", "num_kv_heads", "size", "window", "parts"),
    [(6, 2, 64, None, 1), (2, 2, 10, None, 3), (4, 1, 40, 9, 2)],
)
def test_tree_attention_and_its_gradient_equal_naive_ones(
    monkeypatch, heads, num_kv_heads, size, window, parts
):
    monkeypatch.setattr(cpp, "_tree_parts", lambda heads: parts)
    prompt, layer = (1,) * 37, attention.Layer(0.3, window)
    tree = Tree([prompt + (2,) * 50, (*prompt, 2, 2, 3), prompt + (4,) * 20, (1, 5), (6,)])
    shapes = [(len(tree.tokens), count, size) for count in (heads, num_kv_heads, num_kv_heads)]
    query, key, value = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    seen = {i: path[: n + 1][-(window or 99) :] for path in tree.paths for n, i in enumerate(path)}
    wanted = [
        paged_cases.naive(layer, query[i], key[keys], value[keys]) for i, keys in seen.items()
    ]
    results = CppBackend(tree).attend(layer, *inputs), torch.stack(wanted).float()
    torch.testing.assert_close(*results)
    direction = torch.randn(query.shape)
    gradients = [torch.autograd.grad(result, inputs, direction) for result in results]
    torch.testing.assert_close(*gradients, atol=5e-5, rtol=0)


@pytest.mark.parametrize("case", paged_cases.CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernel", ["torch", "cpp"])
def test_paged_attention_equals_a_naive_one(kernel, dtype, case):
    paged_cases.check(kernel, case, dtype, CPU)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_the_triton_kernel_is_right_and_compiles_for_each_gpu(mode):
    """In a process of its own, since Triton reads TRITON_INTERPRET as it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(mode == "interpret"))}
    run_helper("paged_cases", mode, env=environment)


def flash_stand_in(layer, query, key, value, query_starts, key_starts, longest):
    """What FlashAttention documents: each sequence apart, its last query at its last key."""
    results = []
    for (a, b), (c, d) in zip(
        pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True
    ):
        assert 0 < b - a <= d - c <= longest
        for i in range(a, b):
            end = d - (b - 1 - i)
            seen = slice(max(c, end - (layer.window or end)), end)
            results.append(paged_cases.naive(layer, query[i], key[seen], value[seen]))
    return torch.stack(results).to(query.dtype)


def test_a_pack_as_sequences_of_variable_length_gives_stock_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "varlen_attention", flash_stand_in)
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
    backend.attend(attention.Layer(0.1, window=4), query, key, key).sum().backward()
    assert (query.grad.shape, key.grad.shape) == (query.shape, key.shape)


def test_tree_attention_does_not_follow_torchs_default_type():
    backend, layer = CppBackend(Tree([(1,) * 70])), attention.Layer(0.3)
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
