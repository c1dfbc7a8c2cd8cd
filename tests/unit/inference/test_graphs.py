"""What a GPU needs of the decode step and of the update, checked without one."""

import json
from dataclasses import replace

import pytest
import torch
from helpers.runs import RUN, column, contents
from helpers.tiny import CPU, FAST, add_requests, make_engine, run_engine, save_tiny, token_ids
from torch.fx.experimental.proxy_tensor import make_fx

from ramet.config.run import LoraConfig
from ramet.inference import build
from ramet.inference.base import Distribution, Limits
from ramet.inference.model_runner import ModelRunner
from ramet.kernels import cpu
from ramet.models import verify as probe
from ramet.models.loading import load_policy
from ramet.types import Example, GroupSampling

PROMPTS = [[1, 5, 6, 7], [1, *range(50, 80)], [9]]


def scaled(engine, factor):
    return [(name, weight * factor) for name, weight in engine.policy.weights().items()]


def first_message(engine):
    add_requests(engine, PROMPTS, GroupSampling(2, 9))
    engine.step()
    return next(iter(engine.runner._buckets.values())).message.clone()


@pytest.mark.parametrize("kind", FAST)
def test_the_decode_step_is_one_graph_and_reads_no_value(tmp_path, kind):
    policy = load_policy(save_tiny(tmp_path, kind), CPU)
    engine, distribution = make_engine(policy), Distribution(0.7, top_p=0.9)
    message = first_message(engine)
    inputs = engine.runner.tables.decode_inputs(message)
    torch.compiler.reset()
    whole = torch.compile(engine.runner.decode, fullgraph=True, backend="eager")
    with torch.no_grad():
        wanted = engine.runner.decode(inputs, distribution)
        torch.testing.assert_close(whole(inputs, distribution), wanted)

        # A meta tensor has no values, so asking for one raises.
        runner = ModelRunner(policy.frozen_copy(torch.bfloat16).to("meta"), Limits(9, 0, 64))
        runner.allocate(9, 9)
        on_meta = runner.tables.decode_inputs(message.to("meta"))
        assert runner.decode(on_meta, distribution).shape == wanted.shape


def test_a_layer_is_compiled_once_for_all_layers_buckets_and_weights(tmp_path, compilations):
    path = save_tiny(tmp_path, num_hidden_layers=5)
    engine, eager = (make_engine(load_policy(path, CPU)) for _ in range(2))
    engine.runner.model.set_compiled(True)
    for sampling in [GroupSampling(8, 20), GroupSampling(3, 70), GroupSampling(1, 3)]:
        actual, wanted = (run_engine(either, PROMPTS, sampling) for either in (engine, eager))
        assert token_ids(actual) == token_ids(wanted)
        assert compilations.frame_count == 1
        for either in (engine, eager):
            either.sleep()
            either.update_weights(scaled(either, 1.1))


def test_replayed_traces_give_eagers_tokens(tmp_path, monkeypatch):
    """Like a CUDA graph, a trace holds its buffers and weights, and runs none of our Python."""
    path, captures, replays = save_tiny(tmp_path, "gemma2"), [], []
    graphed, eager = (make_engine(load_policy(path, CPU), rows=20) for _ in range(2))

    def capture(work):
        trace = make_fx(lambda: work())()  # make_fx takes no partial.
        captures.append(trace)
        return lambda: replays.append(trace) or trace()

    graphed.runner.graphs, graphed.reads_late = lambda: capture, True
    sampling, ends = GroupSampling(8, 40, 0.5), frozenset(range(0, 261, 16))
    before = run_engine(graphed, PROMPTS, sampling, ends=ends)
    assert token_ids(before) == token_ids(run_engine(eager, PROMPTS, sampling, ends=ends))
    assert len({len(c.token_ids) for group in before for c in group}) > 5
    assert len(replays) > 5 * len(captures) > 15

    captured = list(captures)
    for engine in (graphed, eager):
        engine.update_weights(scaled(engine, 1.2))
    replays.clear()
    after = run_engine(graphed, PROMPTS, sampling, ends=ends)
    wanted = token_ids(run_engine(eager, PROMPTS, sampling, ends=ends))
    assert token_ids(after) == wanted != token_ids(before)
    assert sum(trace in captured for trace in replays) > len(replays) / 2

    graphed.sleep()  # The traces hold the old cache, so the next one is elsewhere.
    captured, replays[:] = list(captures), []
    assert run_engine(graphed, PROMPTS, sampling, ends=ends) == after
    assert replays
    assert not any(trace in captured for trace in replays)

    caches, captured = graphed.runner.caches, len(captures)
    graphed.sleep()
    monkeypatch.setattr("ramet.kernels.paged.new_cache", lambda *_: caches.pop(0).zero_())
    assert run_engine(graphed, PROMPTS, sampling, ends=ends) == after
    assert (caches, len(captures)) == ([], captured)  # It is where it was, so the traces serve.


def test_the_update_in_bf16_with_flash_attention_is_compiled_once(tmp_path, compilations):
    """On meta tensors, which FlashAttention's declaration serves."""
    policy = load_policy(save_tiny(tmp_path, "qwen3", num_hidden_layers=3), CPU)
    policy = policy.to("meta", torch.bfloat16)
    policy.model.get_input_embeddings().sparse = False  # As on a GPU.
    policy.kernels = replace(policy.kernels, packs="varlen")
    policy.set_compiled(True)
    for samples, length in [(3, 20), (5, 77), (1, 9)]:
        examples = [Example((1, 2, 3), (i, *range(length))) for i in range(samples)]
        [pack] = policy.packs(examples, 999)
        policy.hidden(pack.inputs).sum().backward()
    assert compilations.frame_count == 1
    assert policy.model.model.layers[0].self_attn.k_proj.weight.grad is not None


@pytest.mark.parametrize(
    ("kind", "lora", "dtype"),
    [
        pytest.param("gpt_oss", 0, torch.float32, marks=pytest.mark.thorough),
        ("qwen2", 4, torch.bfloat16),
        ("gpt2", 0, torch.float32),
    ],
)
def test_other_models_compile_for_both_passes(tmp_path, compilations, caplog, kind, lora, dtype):
    policy = load_policy(save_tiny(tmp_path, kind), CPU, LoraConfig(rank=lora), dtype=dtype)
    engine = build.build_engine(
        policy.frozen_copy(dtype), Limits(8, 10**8, 64), None, compiles=True
    )
    assert engine.runner.model.compiled, caplog.text
    assert probe.enable_compiling(policy, dtype) is None


@pytest.mark.skipif(not cpu.has_onednn(), reason="torch has no oneDNN")
def test_a_compiled_step_uses_weights_that_are_packed_for_onednn(llama, compilations):
    policy, sampling = load_policy(llama, CPU, kernels="onednn"), GroupSampling(3, 30)
    eager = build.build_engine(policy.frozen_copy(), Limits(8, 10**8, 64), None)
    wanted = token_ids(run_engine(eager, [[1, 2, 3]], sampling))
    engine = build.build_engine(policy, Limits(8, 10**8, 64), None, compiles=True)
    frames = compilations.frame_count
    assert token_ids(run_engine(engine, [[1, 2, 3]], sampling)) == wanted
    assert all(projection.packed is not None for projection in engine.runner.projections)
    assert compilations.frame_count == frames > 0


def test_what_cannot_be_compiled_runs_eagerly_with_a_warning(train, monkeypatch):
    def broken(function):
        raise RuntimeError("no compiling today")

    monkeypatch.setattr("ramet.models.layers.compiled", broken)
    _, err = train("--rollout.compile", "true")
    assert "Decoding cannot be compiled (RuntimeError: no compiling today)" in err
    assert "The update cannot be compiled" in err
    train("--out", "eager")
    assert contents(RUN) == contents(RUN.with_name("eager"))


def test_a_compiled_run_takes_eagers_steps_and_resumes_exactly(train):
    """With the real compiler and the entropy."""
    flags = ["--rollout.max-tokens", 40, "--eval.every", 0, "--algorithm.entropy", 0.01]
    _, err = train(*flags, "--rollout.compile", "true", "--steps", 3, "--out", "whole")
    assert "cannot be compiled" not in err
    train(*flags, "--rollout.compile", "true", "--steps", 1)
    train(*flags, "--steps", 3)
    assert json.loads((RUN / "run.json").read_text())["resolved"]["rollout.compile"] is True
    assert contents(RUN) == contents(RUN.with_name("whole"))
    train(*flags, "--steps", 1, "--out", "eager")
    for name in ("train/reward", "train/grad_norm", "train/loss"):
        assert column(name)[0] == pytest.approx(column(name, RUN.with_name("eager"))[0], rel=1e-4)
