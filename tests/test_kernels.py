"""The faster forms of the products and of the backward pass give what the plain ones give."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

from helpers import paged_cases
import pytest
import torch
from helpers.runs import RUN, column
from test_learner import PROMPTS, PeakBytes
from helpers.tiny import (
    CPU,
    assert_like_stock,
    assert_same_gradients,
    generate,
    make_group,
    make_learner,
    naive_advantages,
    naive_logprobs,
    run_engine,
    save_tiny,
    step_gradients,
    stock_model,
)

from ramet import UsageError, load_config
from ramet.inference import build
from ramet.inference.base import Limits
from ramet.inference.engine import Engine
from ramet.inference.model_runner import DecodeLayout
from ramet.kernels import attention, cpu, selection
from ramet.kernels.truncate import truncate
from ramet.model import device, kept
from ramet.model import policy as policy_module
from ramet.model.device import ModelSize, place
from ramet.model.files import load_policy
from ramet.model.frugal import frugal_activations
from ramet.model.tree import CppLayout, Tree, VarlenLayout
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


SMALL = ModelSize(135_000_000, 576, 49_152)
QWEN = ModelSize(1_540_000_000, 1536, 151_936)


def placed(monkeypatch, features, *arguments, compiler="g++", **settings):
    monkeypatch.setattr(cpu, "features", lambda: features)
    monkeypatch.setattr(cpu, "compiler", lambda: compiler)
    return place(load_config(None, {"device": "cpu", **settings}), SMALL, *arguments)


@onednn
def test_kernels_follow_the_processor_unless_they_are_set(monkeypatch):
    def chosen(features, **settings):
        return placed(monkeypatch, features, **{"precision": "fp32"} | settings).kernels

    assert chosen({"avx2": True}) == "cpp"
    assert chosen({"avx2": True}, compiler=None) == "blas"
    assert chosen({"avx512_bf16": True}) == "blas"
    assert chosen({"avx512_bf16": True}, precision="bf16") == "onednn"
    assert chosen({"sse4a": True}) == "onednn"
    assert chosen({"sse4a": True}, kernels="blas") == "blas"
    with pytest.raises(UsageError, match="needs a C"):
        chosen({}, kernels="cpp", compiler=None)


@onednn
@pytest.mark.parametrize(("speedup", "wanted"), [(1.2, "fp32"), (2.0, "bf16")])
def test_auto_takes_bf16_only_where_it_is_timed_faster(monkeypatch, speedup, wanted):
    assert device.bf16_speedup(32) > 0
    monkeypatch.setattr(device, "bf16_speedup", lambda width: speedup)
    assert placed(monkeypatch, {"amx_bf16": True}).precision == wanted
    assert placed(monkeypatch, {"avx2": True}).precision == "fp32"


@onednn
def test_a_resume_keeps_its_choices_on_the_same_kind_of_device(monkeypatch):
    monkeypatch.setattr(device, "bf16_speedup", lambda width: 9)
    features, tokens = {"avx2": True, "amx_bf16": True}, 10**9
    fresh = placed(monkeypatch, features, tokens).choices()
    assert fresh == {
        "device": "cpu",
        "precision": "bf16",
        "kernels": "cpp",
        "rollout.compile": True,
    }
    earlier = {"device": "cpu", "precision": "fp32", "kernels": "onednn", "rollout.compile": False}
    kept = placed(monkeypatch, features, tokens, 1, earlier).choices()
    assert kept == earlier
    moved = placed(monkeypatch, features, tokens, 1, earlier | {"device": "cuda:0"})
    assert moved.choices() == fresh


@onednn
def test_a_resume_keeps_the_kernels_that_the_run_began_with(train, monkeypatch):
    for steps, amd in [(1, True), (2, False)]:
        monkeypatch.setattr(cpu, "features", lambda amd=amd: {"sse4a": amd})
        train("--steps", steps)
        assert json.loads((RUN / "run.json").read_text())["resolved"]["kernels"] == "onednn"


@pytest.mark.parametrize(
    ("gigabytes", "rank", "pack_tokens", "rows"),
    [(85, 0, 8192, 1024), (24, 16, 2048, 512), (8, 16, 512, 128)],
)
def test_packs_and_rows_follow_the_cards_memory(monkeypatch, gigabytes, rank, pack_tokens, rows):
    card = SimpleNamespace(total_memory=gigabytes * 10**9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    found = place(load_config(None, {"lora.rank": rank}), QWEN, 10**6)
    assert (found.precision, found.compile) == ("bf16", True)
    assert (found.pack_tokens, found.max_rows) == (pack_tokens, rows)


def test_without_a_compiler_a_run_is_eager_and_says_so(train, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no C++ compiler, so the model runs eagerly" in train("--rollout.compile", "true")[1]
    resolved = json.loads((RUN / "run.json").read_text())["resolved"]
    assert resolved["rollout.compile"] is False
    assert resolved["kernels"] != "cpp"


@pytest.mark.parametrize("name", ["thin_product", "paged_attention", "tree_attention"])
def test_a_cpp_kernel_that_fails_is_given_up_with_a_warning(llama, monkeypatch, caplog, name):
    original = getattr(cpu, name)
    monkeypatch.setattr(cpu, name, lambda first, *others: original(1.1 * first, *others))
    policy = load_policy(llama, CPU, kernels="cpp")
    assert caplog.text.count("its results are wrong") == 1
    assert_like_stock(policy, llama, PROMPTS, Sampling(3, 9), pack_tokens=40, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 8, 9, 16, 17, 33, 300])
@pytest.mark.parametrize(("outputs", "inputs"), [(5, 3), (6, 1), (13, 70), (96, 64)])
def test_the_thin_product_equals_a_plain_one(rows, outputs, inputs):
    input, weight = torch.randn(inputs, rows).T, torch.randn(outputs, inputs)
    wanted = (input.double() @ weight.double().T).float()
    torch.testing.assert_close(cpu.thin_product(input, weight, False), wanted, atol=1e-4, rtol=0)


@pytest.mark.skipif(not cpu.has_thin_product(torch.bfloat16), reason="no bfloat16 instructions")
@pytest.mark.parametrize(("rows", "inputs"), [(1, 2), (17, 70), (33, 64), (8, 7)])
def test_the_thin_product_in_bfloat16_is_the_rounded_exact_one(rows, inputs):
    """Sums of small integers are exact in fp32, so only the last rounding is left."""
    input, weight = (torch.randint(-30, 30, (size, inputs)).bfloat16() for size in (rows, 13))
    wanted = (input.double() @ weight.double().T).bfloat16()
    assert torch.equal(cpu.thin_product(input, weight, False), wanted)


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "window", "parts"),
    [(6, 2, 64, None, 1), (2, 2, 10, None, 3), (4, 1, 40, 9, 2)],
)
def test_tree_attention_and_its_gradient_equal_naive_ones(
    monkeypatch, heads, key_heads, size, window, parts
):
    monkeypatch.setattr(cpu, "_tree_parts", lambda heads: parts)
    prompt, layer = (1,) * 37, attention.Layer(0.3, window)
    tree = Tree([prompt + (2,) * 50, (*prompt, 2, 2, 3), prompt + (4,) * 20, (1, 5), (6,)])
    shapes = [(len(tree.tokens), count, size) for count in (heads, key_heads, key_heads)]
    query, key, value = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    seen = {i: path[: n + 1][-(window or 99) :] for path in tree.paths for n, i in enumerate(path)}
    wanted = [paged_cases.naive(layer, query[i], key[own], value[own]) for i, own in seen.items()]
    results = CppLayout(tree).attend(layer, *inputs), torch.stack(wanted).float()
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
    command = [sys.executable, paged_cases.__file__, mode]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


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
    selection._compare_varlen(policy.attention[0], CPU, torch.float32)
    policy.kernels = replace(policy.kernels, packs="varlen")
    prompts = [[1, 2, 3, 4], [1, 2, 3], [9]]
    assert_like_stock(
        policy, path, prompts, Sampling(6, 7, 1.0, top_k=2), pack_tokens=50, atol=1e-4
    )


def test_flash_attention_is_called_as_torch_declares_it():
    query, key = (torch.empty(9, n, 64, device="meta").half().requires_grad_() for n in (4, 2))
    layout = VarlenLayout(Tree([tuple(range(6)), (0, 1, 2, 7, 8, 9)]), query.device)
    layout.attend(attention.Layer(0.1, window=4), query, key, key).sum().backward()
    assert (query.grad.shape, key.grad.shape) == (query.shape, key.shape)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi3", "gpt_oss"])
@pytest.mark.parametrize(("kept_bytes", "computed"), [(10**9, 0.7), (500_000, 0.9)])
def test_products_kept_from_decoding_give_stock_gradients(
    tmp_path, monkeypatch, kind, kept_bytes, computed
):
    """The smaller budget ends within a group."""
    path = save_tiny(tmp_path, kind)
    learner, rows = make_learner(path, {"optim.lr": 0.0}, pack_tokens=250), []
    engine = Engine(learner.policy, Limits(64, 10**9, 64, kept_bytes), None)
    completions = run_engine(engine, PROMPTS, Sampling(4, 40), ends=frozenset(range(0, 261, 64)))
    engine.sleep()
    groups = [make_group(p, own, [1, 0, 0, 1]) for p, own in zip(PROMPTS, completions, strict=True)]
    monkeypatch.setattr(
        kept, "product", lambda x, *a, **k: rows.append(len(x)) or cpu.product(x, *a, **k)
    )
    learner.score([Example(tuple(PROMPTS[0]), completions[0][0].token_ids)])
    for_gap = sum(rows)  # A step that reuses products also makes this pass.
    rows.clear()
    _, [gradients] = step_gradients(learner, groups)
    with_kept = sum(rows) - for_gap
    rows.clear()
    learner.step(2, groups)
    assert with_kept < computed * sum(rows)

    stock, advantages = stock_model(path), naive_advantages([1, 0, 0, 1]) * len(PROMPTS)
    pairs = [(p, c.token_ids) for p, own in zip(PROMPTS, completions, strict=True) for c in own]
    terms = [-a * own for a, own in zip(advantages, naive_logprobs(stock, pairs), strict=True)]
    torch.cat(terms).mean().backward()
    assert_same_gradients(gradients, stock)


def test_products_kept_by_a_bfloat16_copy_give_about_the_same_gradients(llama, monkeypatch):
    learner, rows = make_learner(llama, {"optim.lr": 0.0}, mixed=True), []
    twin = learner.policy.generating_copy(torch.bfloat16)
    engine = Engine(twin, Limits(64, 10**9, 64, 10**9), None)
    completions = run_engine(engine, PROMPTS, Sampling(4, 40), ends=frozenset())
    engine.sleep()
    groups = [make_group(p, own, [1, 0, 0, 1]) for p, own in zip(PROMPTS, completions, strict=True)]
    monkeypatch.setattr(
        kept, "product", lambda x, *a, **k: rows.append(len(x)) or cpu.product(x, *a, **k)
    )
    _, [found] = step_gradients(learner, groups)
    with_kept = sum(rows)
    _, [wanted] = step_gradients(learner, groups)
    assert with_kept < 0.5 * (sum(rows) - with_kept)
    for name, gradient in wanted.items():
        assert (found[name] - gradient).norm() < 0.1 * gradient.norm(), name


def test_nothing_is_kept_for_a_model_that_runs_its_layers_twice(llama):
    policy = load_policy(llama, CPU)
    policy.model.model.layers.extend(list(policy.model.model.layers))
    policy.model.config.num_hidden_layers *= 2
    policy.attention *= 2
    engine = Engine(policy, Limits(64, 10**9, 64, 10**9), None)
    run_engine(engine, PROMPTS, Sampling(4, 40))
    assert not policy.kept.groups


def test_kept_products_do_not_hide_a_faulty_sampler(train, monkeypatch):
    attend = DecodeLayout.attend
    monkeypatch.setattr(build, "_failure", lambda engine: None)
    monkeypatch.setattr(DecodeLayout, "attend", lambda *arguments: 2 * attend(*arguments))
    train("--rollout.max-tokens", 40, "--rollout.reuse-gb", 0.1, "--steps", 1)
    assert column("train/logprob_gap")[0] > 0.1


def test_a_resume_keeps_the_memory_for_reuse_that_the_run_began_with(train, monkeypatch):
    for steps, memory in [(1, 8e9), (2, 16e9)]:
        monkeypatch.setattr("ramet.runtime.machine.total_memory", lambda memory=memory: memory)
        train("--rollout.max-tokens", 128, "--steps", steps, "--eval.every", 0)
        assert json.loads((RUN / "run.json").read_text())["resolved"]["rollout.reuse_gb"] == 0.5


@pytest.mark.parametrize("related", ["study", "donor"])
def test_runs_that_are_compared_share_the_precision_that_a_timing_chose(
    train, monkeypatch, related
):
    first, second = Path("study/a/seed-1"), Path("study/b/seed-1")
    monkeypatch.setattr(device, "_fastest_precision", lambda *_: "bf16")
    train("--out", first, "--steps", 0, "--warmstart.steps", 1)
    monkeypatch.setattr(device, "_fastest_precision", lambda *_: "fp32")
    if related == "study":
        Path("study/study.json").write_text("{}")
    reuse = ["--warmstart.reuse", first] * (related == "donor")
    train("--out", second, "--steps", 1, "--warmstart.steps", 1, *reuse)
    assert json.loads((second / "run.json").read_text())["resolved"]["precision"] == "bf16"


def test_tree_attention_does_not_follow_torchs_default_type():
    layout, layer = CppLayout(Tree([(1,) * 70])), attention.Layer(0.3)
    query = torch.randn(70, 2, 8, requires_grad=True)

    def gradient():
        return torch.autograd.grad(layout.attend(layer, query, query, query).sum(), query)

    wanted = gradient()
    torch.set_default_dtype(torch.float64)
    try:
        found = gradient()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, wanted)


def test_kept_products_serve_only_the_first_update_and_change_no_result(train):
    flags = [
        "--rollout.max-tokens",
        40,
        "--optim.minibatches",
        3,
        "--algorithm.kl",
        0.1,
        "--steps",
        2,
    ]
    train(*flags, "--rollout.reuse-gb", 0.1)
    train(*flags, "--rollout.reuse-gb", 0, "--out", "plain")
    for name in ("train/grad_norm", "train/kl", "train/clipped"):
        assert column(name) == pytest.approx(
            column(name, RUN.with_name("plain")), rel=1e-3, abs=1e-6
        )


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
