"""Hybrids in packs against stock transformers, and what the probe makes of a mixer that leaks."""

import random
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from helpers.mixers import at, naive_convolution, naive_scan
from helpers.runs import RUN, column, contents
from helpers.tiny import (
    CPU,
    HYBRID,
    OVERLAPPING_PROMPTS,
    assert_like_stock,
    assert_same_gradients,
    make_engine,
    naive_logprobs,
    run_engine,
    save_tiny,
    shaken,
    stock_model,
    thorough,
    token_ids,
)
from torch.fx.experimental.proxy_tensor import make_fx

from ramet.config.run import LoraConfig
from ramet.inference.base import Limits
from ramet.inference.build import build_engine
from ramet.inference.states import RecurrentStates
from ramet.kernels.recurrent import ScanInputs
from ramet.models import mixers, verify
from ramet.models.device import autocast
from ramet.models.layers import enable_full_checkpointing
from ramet.models.loading import load_policy
from ramet.models.mixer_selection import select_mixer_kernels
from ramet.models.packing import Inputs
from ramet.models.recurrent import ConvShape, Mixers, ScanShape
from ramet.types import Example, GroupSampling

FAMILIES = ["lfm2", "qwen3_5_text", "nemotron_h"]


def random_pairs(count):
    """Each continues some of an earlier one, so there are forks at any depth, near and far."""
    rng, sequences = random.Random(0), [()]
    for _ in range(count):
        earlier = rng.choice(sequences)
        shared = earlier[: rng.choice([0, 1, 2, 17, 18, 64, 70, len(earlier)])]
        sequences.append(shared + tuple(rng.choices(range(261), k=rng.choice([2, 3, 20, 70]))))
    return [(sequence[:1], sequence[1:]) for sequence in sequences[1:]]


def gradients(policy, pairs, pack_tokens, dtype=torch.float32):
    """The packs' log-probabilities, in the order of `pairs`, and the gradients of their sum."""
    rows = {}
    for pack in policy.packs([Example(*pair) for pair in pairs], pack_tokens):
        with autocast(CPU, dtype):
            logprobs = policy(pack).logprobs[:, 0]
        logprobs.sum().backward()
        lengths = pack.mask.sum(1).tolist()
        rows |= dict(zip(pack.members, logprobs.detach().split(lengths), strict=True))
    named = policy.model.named_parameters()
    found = {name: weight.grad for name, weight in named if weight.grad is not None}
    policy.zero_grad()
    return torch.cat([rows[i] for i in range(len(pairs))]), found


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.mark.parametrize("pack_tokens", [thorough(200), 4096])
@pytest.mark.parametrize("kind", HYBRID)
def test_random_trees_give_the_logprobs_and_gradients_of_separate_rows(tmp_path, kind, pack_tokens):
    path, pairs = save_tiny(tmp_path, kind), random_pairs(24)
    policy, stock = load_policy(path, CPU), stock_model(path)
    assert policy.mixers is not None
    actual, found = gradients(policy, pairs, pack_tokens)
    wanted = torch.cat(naive_logprobs(stock, pairs))
    wanted.sum().backward()
    torch.testing.assert_close(actual, wanted.detach(), atol=2e-4, rtol=0)
    assert_same_gradients(found, stock)


def test_a_recurrence_reads_a_prompt_once_for_all_its_responses(tmp_path):
    policy = load_policy(save_tiny(tmp_path, "qwen3_5_text"), CPU)
    examples = [Example(tuple(range(100)), (i,) * 30) for i in range(8)]
    [pack] = policy.packs(examples, 999)
    assert pack.inputs.mixer.segments.lengths.sum() == pack.inputs.token_ids.numel() < 100 + 8 * 31


@pytest.mark.parametrize("kind", FAMILIES)
def test_bf16_with_checkpointing_follows_fp32(tmp_path, kind):
    policy, pairs = load_policy(save_tiny(tmp_path, kind), CPU), random_pairs(8)
    wanted, exact = gradients(policy, pairs, 4096)
    enable_full_checkpointing(policy.model)
    actual, rounded = gradients(policy, pairs, 4096, torch.bfloat16)
    assert 0 < (actual - wanted).abs().mean() < 0.05
    exact, rounded = flat(exact.values()), flat(rounded.values())
    assert (rounded - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize(
    ("kind", "rank"),
    [("qwen3_5_text", 0), *(pytest.param(k, 2, marks=pytest.mark.thorough) for k in FAMILIES)],
)
def test_compiled_layers_serve_every_tree_and_bucket(tmp_path, compilations, caplog, kind, rank):
    types = HYBRID[kind].get("layer_types")
    path = save_tiny(
        tmp_path, kind, **({"layer_types": 2 * types, "num_hidden_layers": 4} if types else {})
    )
    policy = load_policy(path, CPU, LoraConfig(rank=rank))
    shaken(policy)
    eager = make_engine(policy.frozen_copy())
    engine = build_engine(policy.frozen_copy(), Limits(64, 10**8, 64), None, compiles=True)
    assert engine.runner.model.compiled, caplog.text
    trees = [random_pairs(8), random_pairs(15)]
    wanted = [gradients(policy, pairs, 4096) for pairs in trees]
    assert verify.enable_compiling(policy, torch.float32) is None
    frames = compilations.frame_count
    for pairs, (logprobs, found) in zip(trees, wanted, strict=True):
        actual, compiled = gradients(policy, pairs, 4096)
        torch.testing.assert_close(actual, logprobs, atol=1e-4, rtol=0)
        torch.testing.assert_close(compiled, found, atol=1e-2, rtol=1e-3)
    sampling = GroupSampling(5, 9)
    tokens = [token_ids(run_engine(e, OVERLAPPING_PROMPTS, sampling)) for e in (engine, eager)]
    assert tokens[0] == tokens[1]
    assert compilations.frame_count == frames


def test_replayed_traces_move_each_state_once_a_step(tmp_path):
    """Like a CUDA graph, a trace holds its buffers and runs none of our Python."""
    path, sampling = save_tiny(tmp_path, "qwen3_5_text"), GroupSampling(2, 12)
    graphed, eager = (make_engine(load_policy(path, CPU), rows=4) for _ in range(2))
    graphed.runner.graphs = lambda: lambda work: make_fx(lambda: work())()
    graphed.reads_late = True
    actual, wanted = (run_engine(e, OVERLAPPING_PROMPTS, sampling) for e in (graphed, eager))
    assert token_ids(actual) == token_ids(wanted)
    assert all(bucket.replay for bucket in graphed.runner._buckets.values())


@pytest.mark.parametrize("kind", FAMILIES)
def test_decoding_reads_no_value_on_the_host(tmp_path, kind):
    """A meta tensor has no values, so asking for one raises."""
    policy = load_policy(save_tiny(tmp_path, kind), CPU).frozen_copy(torch.bfloat16).to("meta")
    states = RecurrentStates(policy.mixers, torch.device("meta"))
    states.allocate(3)
    rows = torch.zeros(1, 4, dtype=torch.long, device="meta")
    backend = SimpleNamespace(attend=lambda layer, query, key, value: query)
    mixer = states.for_decode(rows[0])
    assert len(policy.hidden(Inputs(rows, rows, backend, mixer))) == 4
    assert not mixer.tensors


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("qwen3_5_text", "torch_chunk_gated_delta_rule"),
        ("qwen3_5_text", "causal_conv1d_fn"),
        ("nemotron_h", "mamba2_chunk_scan"),
        ("nemotron_h", "causal_conv1d_fn"),
        ("lfm2", "causal_conv1d_fn"),
    ],
)
def test_a_mixer_that_no_hook_reaches_falls_back(tmp_path, monkeypatch, caplog, kind, function):
    """At this width the stand-in weights are nearly as small as a real model's."""
    path = save_tiny(tmp_path, kind, hidden_size=1024, initializer_range=0.02)
    file = sys.modules[type(stock_model(path)).__module__]
    hook = getattr(file, function)
    monkeypatch.setattr(file, function, getattr(hook, "stock", hook))
    monkeypatch.delitem(mixers.SERVED, function)
    policy = load_policy(path, CPU)
    assert not policy.fast
    reason = (
        "upgrading transformers" if kind == "lfm2" else "does not give the stock model's logits"
    )
    assert reason in caplog.text
    assert_like_stock(policy, path, [[1, 2, 3], [4]], GroupSampling(2, 3), pack_tokens=9, atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
def test_a_compiled_run_takes_eagers_steps_and_resumes_exactly(train, kind):
    """With the real compiler, which decides the order in which a state is read and written."""
    flags = ["--model", save_tiny("hybrid", kind), "--rollout.max-tokens", 40, "--eval.every", 0]
    _, err = train(*flags, "--rollout.compile", "true", "--steps", 2, "--out", "whole")
    assert "cannot be" not in err
    for steps in (1, 2):
        train(*flags, "--rollout.compile", "true", "--steps", steps)
    assert contents(RUN) == contents(RUN.with_name("whole"))
    assert max(column("train/logprob_gap")) < 1e-5
    train(*flags, "--steps", 1, "--out", "eager")
    for name in ("train/reward", "train/grad_norm"):
        assert column(name)[0] == pytest.approx(column(name, RUN.with_name("eager"))[0], rel=1e-4)


def test_a_flat_row_is_refused_without_a_mixer(tmp_path):
    policy = load_policy(save_tiny(tmp_path, "lfm2"), CPU)
    [pack] = policy.packs([Example((1, 2), (3, 4))], 99)
    with pytest.raises(ValueError, match="run into one another"):
        policy.hidden(replace(pack.inputs, mixer=None))


@pytest.fixture
def libraries(monkeypatch):
    """Stand-ins for flash-linear-attention and causal-conv1d, which take their arguments."""
    found = SimpleNamespace(calls=set(), error=1.0)

    def chunk(q, k, v, g, *, scale, initial_state, output_final_state, cu_seqlens, beta=None, **_):
        found.calls.add("fla")
        assert q.dtype == k.dtype == v.dtype
        inputs = ScanInputs(scale * q[0], k[0], v[0], g[0], None if beta is None else beta[0])
        results = [
            naive_scan(
                at(inputs, slice(*ends)), None if initial_state is None else initial_state[i]
            )
            for i, ends in enumerate(pairwise(cu_seqlens.tolist()))
        ]
        outputs, states = zip(*results, strict=True)
        last = torch.stack(states) if output_final_state else None
        return found.error * torch.cat(outputs)[None], last

    def convolve(x, weight, bias):
        found.calls.add("causal_conv1d")
        return found.error * naive_convolution(x[0].T, weight, bias).T[None]

    modules = {
        "fla": {},
        "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": chunk},
        "fla.ops.simple_gla": {"chunk_simple_gla": chunk},
        "causal_conv1d": {"causal_conv1d_fn": convolve},
    }

    def install():
        for name, functions in modules.items():
            monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=name, **functions))
        monkeypatch.setattr("ramet.models.mixer_selection.LIBRARY_DEVICE", "cpu")
        return found

    return install


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
def test_the_libraries_kernels_are_used_where_they_are_installed(tmp_path, libraries, kind):
    path = save_tiny(tmp_path, kind)
    policy, found = load_policy(path, CPU), libraries()
    policy.mixers = select_mixer_kernels(policy.mixers, CPU, torch.float32)
    found.calls.clear()
    sampling = GroupSampling(3, 6)
    assert_like_stock(policy, path, OVERLAPPING_PROMPTS, sampling, pack_tokens=200, atol=1e-4)
    assert found.calls == {"fla", "causal_conv1d"}


def test_a_librarys_kernel_that_is_wrong_is_given_up_with_a_warning(libraries, caplog):
    libraries().error = 1.1
    plain = Mixers((ConvShape(8, 4), ScanShape(2, 1, 8, 8, True)))
    assert select_mixer_kernels(plain, CPU, torch.float32) == plain
    assert "flash-linear-attention cannot be used" in caplog.text
    assert "causal-conv1d cannot be used" in caplog.text
