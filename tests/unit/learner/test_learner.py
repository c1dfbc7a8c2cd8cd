import math
import random
from dataclasses import replace

import pytest
import torch
from helpers.tiny import (
    CPU,
    EOS,
    PROMPTS,
    PeakBytes,
    assert_same_gradients,
    generate,
    make_group,
    make_learner,
    naive_advantages,
    naive_logprobs,
    save_tiny,
    step_gradients,
    stock_model,
    thorough,
)

from ramet import load_config
from ramet.kernels.tiles import plan_tiles
from ramet.learner.build import build_learner
from ramet.learner.microbatch import MicroBatchRunner
from ramet.learner.optimizer import LRSchedule
from ramet.models.attention import TiledBackend, Tree
from ramet.models.lm_head import LogprobOptions
from ramet.models.loading import load_policy
from ramet.types import Example, GroupSampling

REWARDS = [0, 1, 0.2, 0]


def sampled_groups(policy):
    generated = generate(policy, PROMPTS, GroupSampling(4, 10))
    return [make_group(p, c, REWARDS) for p, c in zip(PROMPTS, generated, strict=True)]


def pairs_of(groups):
    return [(g.prompt.token_ids, r.completion.token_ids) for g in groups for r in g.rollouts]


def snapshot(learner):
    return torch.cat([weight.flatten().clone() for weight in learner.weights().values()])


def test_with_pad_as_eos_the_end_token_is_trained_and_one_in_the_prompt_is_attended(llama):
    prompt, completions = [1, 5, EOS, 6], [[7, 8, EOS], [EOS]]
    _, [gradients] = step_gradients(make_learner(llama), [make_group(prompt, completions, [1, 0])])
    stock = stock_model(llama)
    good, bad = naive_logprobs(stock, [(prompt, completion) for completion in completions])
    (naive_advantages([1, 0])[0] * (bad.sum() - good.sum()) / 4).backward()
    assert_same_gradients(gradients, stock)


@pytest.mark.parametrize("mixed", [False, True])
def test_minibatches_equal_a_naive_clipped_loop(llama, mixed):
    settings = {"optim.minibatches": 2, "optim.lr": 3e-3, "algorithm.clip_high": 0.1}
    learner = make_learner(llama, settings, pack_tokens=12, mixed=mixed)
    groups = sampled_groups(learner.policy)
    start = snapshot(learner)
    _, seen = step_gradients(learner, groups)

    stock = stock_model(llama)
    adamw = torch.optim.AdamW(stock.parameters(), 3e-3, weight_decay=0)
    old = [lp.detach() for lp in naive_logprobs(stock, pairs_of(groups))]
    for half in (0, 1):
        logprobs = naive_logprobs(stock, pairs_of(groups)[8 * half : 8 * half + 8])
        ratio = (torch.cat(logprobs) - torch.cat(old[8 * half : 8 * half + 8])).exp()
        per_rollout = zip(logprobs, naive_advantages(REWARDS) * 2, strict=True)
        advantage = torch.cat([torch.full_like(lp, a) for lp, a in per_rollout])
        adamw.zero_grad()
        (-torch.min(ratio * advantage, ratio.clamp(0.8, 1.1) * advantage)).mean().backward()
        if not mixed:
            assert_same_gradients(seen[half], stock)
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        adamw.step()
    assert ((ratio < 0.8) | (ratio > 1.1)).any()
    wanted = torch.cat([p.detach().flatten() for p in stock.parameters()]) - start
    similarity = torch.cosine_similarity(snapshot(learner) - start, wanted, dim=0)
    assert similarity > (0.9 if mixed else 0.9999)


def test_dead_groups_count_in_the_denominator_and_masked_rollouts_do_not(llama):
    live = make_group([1, 2], [[3, 4], [5], [6, 7, 8, 9]], [1, 0, 50], masked={2})
    dead = make_group([1, 9], [[3, 4, 5], [6]], [0.35, 0.35])
    update, [gradients] = step_gradients(make_learner(llama), [live])
    assert update.advantages == [pytest.approx([*naive_advantages([1, 0]), 0])]
    stock = stock_model(llama)
    good, bad = naive_logprobs(stock, [([1, 2], [3, 4]), ([1, 2], [5])])
    (naive_advantages([1, 0])[0] * (bad.sum() - good.sum()) / 3).backward()
    assert_same_gradients(gradients, stock)

    twice = make_group([1, 9], [[3, 4, 5], [6], [7, 7]], [0.35, 0.35, 0.35])
    update, [gradients] = step_gradients(make_learner(llama), [live, twice])
    assert update.metrics["train/dead_groups"] == 0.5
    assert_same_gradients({name: g * 9 / 3 for name, g in gradients.items()}, stock)
    assert make_learner(llama).step(1, [dead]).advantages == [[0, 0]]


@pytest.mark.parametrize("masked", [(), {0, 1}])
def test_a_step_with_nothing_to_teach_changes_nothing(llama, masked):
    learner = make_learner(llama, {"optim.lr": 0.1, "optim.weight_decay": 0.1})
    learner.step(1, sampled_groups(learner.policy))  # Momentum could move the weights from here.
    before = snapshot(learner)
    group = make_group([1, 2], [[3], [4, 5]], [1, 0] if masked else [1, 1], masked)
    metrics = learner.step(2, [group]).metrics
    assert torch.equal(snapshot(learner), before)
    assert all(map(math.isfinite, metrics.values()))


@pytest.mark.parametrize(
    ("kind", "dropout"),
    [("llama", {"attention_dropout": 0.5}), ("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5})],
)
def test_dropout_in_the_config_leaves_the_first_ratio_at_one(tmp_path, kind, dropout):
    learner = make_learner(save_tiny(tmp_path, kind, **dropout))
    assert learner.step(1, sampled_groups(learner.policy)).metrics["train/logprob_gap"] < 1e-5


def test_under_dropout_the_gap_is_not_taken_from_an_episode_without_tokens(llama):
    learner = make_learner(llama, {"lora.rank": 2, "lora.dropout": 0.5})
    [completions] = generate(learner.policy, PROMPTS[:1], GroupSampling(3, 10))
    group = make_group(PROMPTS[0], [[], *completions], REWARDS, masked=[0])
    assert learner.step(1, [group]).metrics["train/logprob_gap"] < 1e-5


@pytest.mark.parametrize("mixed", [thorough(False), True])
def test_small_steps_move_a_model_stored_in_bf16_as_they_move_fp32(tmp_path, mixed):
    half = save_tiny(tmp_path / "half", dtype=torch.bfloat16)
    stock_model(half).save_pretrained(tmp_path / "full")
    moves = []
    for path, precision in [(half, mixed), (str(tmp_path / "full"), False)]:
        learner = make_learner(path, {"optim.lr": 1e-6}, mixed=precision)
        groups, start = sampled_groups(learner.policy)[:1], snapshot(learner)
        for step in range(1, 101):
            learner.step(step, groups)
        moves.append(snapshot(learner) - start)
    assert moves[1].abs().median() > 20e-6  # Each Adam step moves a weight by about 1e-6.
    assert (moves[0] - moves[1]).norm() <= (0.25 if mixed else 0) * moves[1].norm()


def test_the_bf16_rollout_copy_follows_the_learner_in_place(llama):
    learner = make_learner(llama, {"optim.lr": 1e-2}, mixed=True)
    copy = learner.policy.frozen_copy(torch.bfloat16)
    assert 0 < learner.step(1, sampled_groups(copy)).metrics["train/logprob_gap"] < 0.1
    addresses = [weight.data_ptr() for weight in copy.weights().values()]
    copy.load(learner.weights())
    assert addresses == [weight.data_ptr() for weight in copy.weights().values()]
    for name, weight in learner.weights().items():
        assert weight.dtype == torch.float32
        assert torch.equal(copy.weights()[name], weight.bfloat16())
    assert {buffer.dtype for buffer in copy.buffers()} == {torch.float32}


def test_a_gradient_that_is_not_finite_is_not_applied(llama):
    learner = make_learner(llama, {"optim.lr": 1e-2})
    before = snapshot(learner)
    next(learner.policy.parameters()).register_hook(lambda gradient: gradient * math.nan)
    metrics = learner.step(1, sampled_groups(learner.policy)).metrics
    assert metrics["train/skipped_updates"] == 1
    assert torch.equal(snapshot(learner), before)


def test_nan_in_the_padding_tokens_embedding_reaches_nothing(llama):
    learner = make_learner(llama)
    with torch.no_grad():
        learner.policy.model.get_input_embeddings().weight[EOS] = math.nan
    metrics = learner.step(1, sampled_groups(learner.policy)).metrics
    assert metrics["train/skipped_updates"] == 0
    assert metrics["train/grad_norm"] > 0


def test_the_warm_start_is_cross_entropy_on_the_completions(llama):
    pairs = [((1, 2, 3), (4, 5, EOS)), ((1, 2, 9, 9), (6, EOS))]
    learner = make_learner(llama, {"warmstart.steps": 1, "rollout.temperature": 0.5})
    loss = learner.sft_step(1, [make_group(prompt, [reply], [None]) for prompt, reply in pairs])
    assert loss == pytest.approx(
        -torch.cat(naive_logprobs(stock_model(llama), pairs)).mean().item()
    )
    assert learner.optimizer.state_dict() == {}


def test_the_schedule():
    rates = [LRSchedule(1.0, steps=6, warmup=2, shape="linear")(step) for step in range(1, 7)]
    assert rates == [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]
    assert LRSchedule(1.0, steps=6, warmup=0, shape="constant")(6) == 1.0
    cosine = [LRSchedule(2.0, steps=5, warmup=1, shape="cosine")(step) for step in range(1, 6)]
    assert cosine == pytest.approx([2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5])


def test_memory_does_not_grow_with_tokens_times_vocabulary(tmp_path):
    policy, rng = load_policy(save_tiny(tmp_path, vocab_size=150_000), CPU), random.Random(0)

    def peak(rollouts):
        examples = [Example((1,), tuple(rng.sample(range(150_000), 100))) for _ in range(rollouts)]
        [pack] = policy.packs(examples, 10**6)
        with PeakBytes() as watch:
            scores = policy(pack, LogprobOptions(0.7, entropy=True, top_k=20))
            (scores.logprobs.sum() + scores.entropy.sum()).backward()
        return watch.peak

    logits_of_1000_tokens = 1000 * 150_000 * 4
    assert peak(14) - peak(4) < 0.1 * logits_of_1000_tokens


def test_attention_grows_in_proportion_to_the_group():
    def scores(samples):
        tree = Tree([(*range(200), 1000 + i, *range(100)) for i in range(samples)])
        plan = plan_tiles(TiledBackend(tree, CPU)._layout, None, torch.empty(1, 1))
        return sum(b.query_lines.numel() * b.key_lines.shape[2] for b in plan.batches)

    assert scores(64) < 4.2 * scores(16)


def test_fp16_scales_the_loss_and_repeats_an_update_that_overflows(llama):
    config = load_config(None, {"optim.lr": 1e-3})
    learners = [
        build_learner(config, load_policy(llama, CPU), MicroBatchRunner(64, dtype), 9)
        for dtype in (torch.float32, torch.float16)
    ]
    groups, start = sampled_groups(learners[0].policy), snapshot(learners[0])
    learners[1].optimizer.loss_scale = 2.0**30
    full, half = (learner.step(1, groups).metrics for learner in learners)
    assert 1 < learners[1].optimizer.loss_scale < 2**30
    assert half["train/skipped_updates"] == 0
    assert half["train/grad_norm"] == pytest.approx(full["train/grad_norm"], rel=0.01)
    moves = [snapshot(learner) - start for learner in learners]
    assert torch.cosine_similarity(*moves, dim=0) > 0.99
    optimizer = learners[1].optimizer
    optimizer.loss_scale = 512.0
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.loss_scale == 512


@pytest.mark.parametrize(
    ("settings", "cap", "first_shift"),
    [({}, 2, -1.5), ({"algorithm.name": "dppo", "algorithm.clip_low": 1}, 20, -3.5)],
)
def test_stale_samples_are_weighted_by_a_capped_importance_ratio(llama, settings, cap, first_shift):
    learner, rewards = make_learner(llama, settings), [0, 1, 0.3]
    [fresh] = generate(learner.policy, [[1, 5]], GroupSampling(3, 8))
    shifts = [first_shift, 0.4, -0.2]  # The first ratio is above the cap.
    stale = [
        replace(c, logprobs=tuple(p + s for p in c.logprobs))
        for c, s in zip(fresh, shifts, strict=True)
    ]
    _, [gradients] = step_gradients(
        learner, [replace(make_group([1, 5], stale, rewards), staleness=1)]
    )
    stock = stock_model(llama)
    logprobs = naive_logprobs(stock, [([1, 5], c.token_ids) for c in fresh])
    weights = [
        a * min(cap, torch.e**-s) for a, s in zip(naive_advantages(rewards), shifts, strict=True)
    ]
    torch.cat([-w * lp for w, lp in zip(weights, logprobs, strict=True)]).mean().backward()
    assert_same_gradients(gradients, stock)
