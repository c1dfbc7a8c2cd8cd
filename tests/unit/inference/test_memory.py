"""How the engine shares a GPU with the learner and keeps it busy, rehearsed on the CPU."""

import pytest
import torch
from helpers import paged_cases
from helpers.runs import RUN, column, contents
from helpers.tiny import (
    CPU,
    NEVER,
    add_requests,
    drain,
    generate,
    make_engine,
    naive_logprobs,
    run_engine,
    save_tiny,
    stock_model,
    token_ids,
)

from ramet.inference.base import Limits
from ramet.inference.engine import Engine
from ramet.inference.offload import Offloader
from ramet.kernels import paged
from ramet.launch.plan import MemoryPlan
from ramet.models import device
from ramet.models.device import GIGABYTE, Download
from ramet.models.loading import load_policy
from ramet.types import GroupSampling

PROMPTS = [(1, i, *range(30)) for i in range(5)]


@pytest.mark.parametrize("blocks", [9, 999])
def test_reading_late_changes_no_token_and_counts_none_twice(llama, blocks):
    """Rows stop, reach their limit and, in the small cache, are preempted with a token unread."""
    policy, sampling, ends = load_policy(llama, CPU), GroupSampling(4, 48), frozenset(range(6))
    wanted = token_ids(generate(policy, PROMPTS, sampling, ends=ends))
    engine = make_engine(policy, cache_bytes=blocks * make_engine(policy).runner.block_bytes)
    engine.reads_late = True
    assert token_ids(run_engine(engine, PROMPTS, sampling, ends=ends)) == wanted
    lengths = [len(tokens) for group in wanted for tokens in group]
    assert min(lengths) < max(lengths) == 48
    assert engine.generated == sum(lengths)


def test_a_step_starts_before_the_last_is_waited_for(llama, monkeypatch):
    engine, events = make_engine(load_policy(llama, CPU)), []
    engine.reads_late, step, wait = True, engine.runner.step, Download.wait
    engine.runner.step = lambda rows: events.append("step") or step(rows)
    monkeypatch.setattr(Download, "wait", lambda self: events.append("wait") or wait(self))
    run_engine(engine, PROMPTS, GroupSampling(1, 3), ends=NEVER)
    assert events == ["step", "step", "wait", "step", "wait", "wait"]


def test_a_token_that_is_unread_when_requests_are_aborted_is_dropped(llama):
    engine, sampling = make_engine(load_policy(llama, CPU)), GroupSampling(1, 9)
    engine.reads_late = True
    wanted = run_engine(engine, PROMPTS, sampling, ends=NEVER)
    add_requests(engine, PROMPTS, sampling, ends=NEVER, seed=2)
    assert not any(engine.step() for _ in range(4))
    assert {len(written.token_ids) for written in engine.abort_requests().values()} == {3}
    assert run_engine(engine, PROMPTS, sampling, ends=NEVER) == wanted


@pytest.mark.parametrize(("free", "budget"), [(70, 63), (10, 8), (3, 2)])
def test_the_cache_leaves_room_to_work_in(monkeypatch, free, budget):
    monkeypatch.setattr(device, "free_bytes", lambda _: free * GIGABYTE + 12345)
    assert device.free_cache_bytes(CPU) == budget * GIGABYTE


def test_a_cache_that_cannot_be_allocated_is_tried_smaller(llama, monkeypatch, caplog):
    policy, sampling, new_cache = load_policy(llama, CPU), GroupSampling(4, 20), paged.new_cache
    wanted, most_blocks = token_ids(generate(policy, PROMPTS, sampling)), 30

    def limited(num_blocks, *others):
        if num_blocks > most_blocks:
            raise torch.OutOfMemoryError
        return new_cache(num_blocks, *others)

    monkeypatch.setattr(paged, "new_cache", limited)
    engine = make_engine(policy)
    assert token_ids(run_engine(engine, PROMPTS, sampling)) == wanted
    assert 20 < engine.scheduler.blocks.num_blocks < 30
    assert "The cache is now at most" in caplog.text
    most_blocks = 2
    engine.sleep()
    with pytest.raises(torch.OutOfMemoryError):
        run_engine(engine, PROMPTS, sampling)


def test_a_step_that_runs_out_of_memory_is_taken_again_beside_a_smaller_cache(llama):
    policy, sampling = load_policy(llama, CPU), GroupSampling(4, 20)
    wanted, engine = token_ids(generate(policy, PROMPTS, sampling, ends=NEVER)), make_engine(policy)
    engine.reads_late, decode = True, engine.runner.decode
    add_requests(engine, PROMPTS, sampling, ends=NEVER)
    assert not any(engine.step() for _ in range(9))
    full = engine.scheduler.blocks.num_blocks

    def limited(*arguments):
        if engine.scheduler.blocks.num_blocks == full:
            raise torch.OutOfMemoryError
        return decode(*arguments)

    engine.runner.decode = limited
    assert token_ids(drain(engine, 5, 4)) == wanted


def test_offloading_empties_each_storage_once_as_far_as_there_is_room(llama):
    policy = load_policy(llama, CPU)
    small, large, wanted = torch.arange(100.0), torch.ones(9999), torch.arange(100.0)
    tensors = [large, small[50:], small.detach(), *policy.weights().values()]
    offloader = Offloader(lambda: tensors, policy, lambda: 20_000)
    assert offloader.movable_bytes() == 400
    offloader.offload()
    assert [t for t in tensors if not t.untyped_storage().nbytes()] == tensors[1:3]
    offloader.restore()
    assert torch.equal(small, wanted)


@pytest.mark.parametrize(("kind", "window"), [("gpt_oss", 5), ("mistral", 17), ("gemma2", 18)])
def test_sliding_layers_keep_only_their_window(tmp_path, kind, window):
    """Through forks, a late read and preemption, and with prompts above and below the window."""
    path = save_tiny(tmp_path, kind, sliding_window=window)
    policy, prompts = load_policy(path, CPU), [(7,), (1, 2, 3), PROMPTS[0]]
    engine = make_engine(policy)
    engine.reads_late = True
    add_requests(engine, prompts, GroupSampling(3, 100, top_k=2), ends=NEVER)
    for _ in range(2):
        assert not any(engine.step() for _ in range(40))
        engine.scheduler.preempt_all()
    groups = drain(engine, 3, 3)
    assert len(engine.runner.caches[0]) <= 11 * 3 < engine.scheduler.blocks.num_blocks
    for prompt, group in zip(prompts, groups, strict=True):
        wanted = naive_logprobs(stock_model(path), [(prompt, c.token_ids) for c in group])
        for completion, row in zip(group, wanted, strict=True):
            assert completion.logprobs == pytest.approx(row.tolist(), abs=1e-4)


def test_an_fp8_cache_holds_rounded_keys_and_no_nan():
    cache, slots = paged.new_cache(2, 1, 3, paged.FP8, CPU), torch.tensor([17])
    key = torch.tensor([[[1.07, -1e4, 500]]])
    paged.store(cache, slots, key, -key)
    assert cache[1, :, 0, 1].float().tolist() == [[1.125, -448, 448], [-1.125, 448, -448]]
    paged_cases.check("torch", "all", torch.bfloat16, CPU, fp8=True)


def test_a_run_with_an_fp8_cache_stays_near_the_learner(train):
    flags = ["--precision", "bf16", "--steps", 1, "--rollout.max-tokens", 40, "--eval.every", 0]
    train(*flags, "--out", "exact")
    train(*flags, "--rollout.kv-cache-dtype", "fp8")
    [exact], [gap] = (column("train/logprob_gap", run) for run in (RUN.with_name("exact"), RUN))
    assert exact < gap < 0.2
    refused = ["--rollout.kv-cache-dtype", "fp8", "--precision", "fp32", "--out", "refused"]
    assert "needs a precision of bf16 or fp16" in train(*refused, expect=2)[1]


@pytest.fixture
def offloads(monkeypatch):
    """A device whose cache is short until the learner leaves. Lists how many bytes left."""
    moved, offload = [], Offloader.offload

    def counted(offloader):
        moved.append(offloader.movable_bytes())
        offload(offloader)

    monkeypatch.setattr(Offloader, "offload", counted)
    monkeypatch.setattr(MemoryPlan, "limits", property(lambda _: Limits(256, None, 768)))
    monkeypatch.setattr(Limits, "cache_bytes_on", lambda *_: 10**9)
    return moved


def test_a_run_is_the_same_whether_or_not_the_learner_leaves(train, offloads, monkeypatch):
    flags = ["--precision", "bf16", "--algorithm.name", "ppo", "--algorithm.kl", 0.1, "--steps", 2]
    train(*flags, "--out", "stays")
    assert not offloads
    monkeypatch.setattr("ramet.inference.engine.USUAL_SHARE", 1e9)
    monkeypatch.setattr("ramet.inference.engine.WORTH_OFFLOADING", 0)
    train(*flags)
    assert contents(RUN) == contents(RUN.with_name("stays"))
    # The policy, the critic and the reference, and then two moments of the first two.
    assert offloads[-1] / offloads[0] == pytest.approx(7 / 3, rel=0.1)


@pytest.mark.parametrize(("owner", "method"), [(Engine, "step"), (Offloader, "restore")])
def test_the_learner_is_back_before_an_interrupted_run_is_saved(
    train, offloads, monkeypatch, owner, method
):
    flags, original = ["--precision", "bf16", "--steps", 2, "--eval.every", 0], vars(owner)[method]
    train(*flags, "--out", "whole")
    monkeypatch.setattr("ramet.inference.engine.USUAL_SHARE", 1e9)
    monkeypatch.setattr("ramet.inference.engine.WORTH_OFFLOADING", 0)

    def interrupted(self):
        if len(offloads) == 2:
            offloads.append(0)
            raise KeyboardInterrupt
        return original(self)

    monkeypatch.setattr(owner, method, interrupted)
    assert "saved as it was after step 1" in train(*flags, expect=130)[1]
    train(*flags)
    assert contents(RUN) == contents(RUN.with_name("whole"))
