"""Products that decoding keeps for the update."""

import pytest
import torch
from helpers.runs import RUN, column
from helpers.tiny import (
    CPU,
    PROMPTS,
    assert_same_gradients,
    make_group,
    make_learner,
    naive_advantages,
    naive_logprobs,
    run_engine,
    save_tiny,
    step_gradients,
    stock_model,
)

from ramet.inference import build
from ramet.inference.base import Limits
from ramet.inference.engine import Engine
from ramet.inference.model_runner import DecodeBackend
from ramet.kernels import cpu
from ramet.models import linear
from ramet.models.loading import load_policy
from ramet.types import Example, GroupSampling


def count_forward_rows(monkeypatch, rows):
    def product(input, weight, *others, **options):
        if weight.is_contiguous():  # The backward pass has it transposed.
            rows.append(len(input))
        return cpu.product(input, weight, *others, **options)

    monkeypatch.setattr(linear, "product", product)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi3", "gpt_oss"])
@pytest.mark.parametrize(("kept_bytes", "computed"), [(10**9, 0.7), (500_000, 0.9)])
def test_products_kept_from_decoding_give_stock_gradients(
    tmp_path, monkeypatch, kind, kept_bytes, computed
):
    """The smaller budget ends within a group."""
    path = save_tiny(tmp_path, kind)
    learner, rows = make_learner(path, {"optim.lr": 0.0}, pack_tokens=250), []
    engine = Engine(learner.policy, Limits(64, 10**9, 64, kept_bytes), None)
    completions = run_engine(
        engine, PROMPTS, GroupSampling(4, 40), ends=frozenset(range(0, 261, 64))
    )
    engine.sleep()
    groups = [make_group(p, own, [1, 0, 0, 1]) for p, own in zip(PROMPTS, completions, strict=True)]
    count_forward_rows(monkeypatch, rows)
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
    completions = run_engine(engine, PROMPTS, GroupSampling(4, 40), ends=frozenset())
    engine.sleep()
    groups = [make_group(p, own, [1, 0, 0, 1]) for p, own in zip(PROMPTS, completions, strict=True)]
    count_forward_rows(monkeypatch, rows)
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
    run_engine(engine, PROMPTS, GroupSampling(4, 40))
    assert not policy.kept.groups


def test_kept_products_do_not_hide_a_faulty_sampler(train, monkeypatch):
    attend = DecodeBackend.attend
    monkeypatch.setattr(build, "_failure", lambda engine: None)
    monkeypatch.setattr(DecodeBackend, "attend", lambda *arguments: 2 * attend(*arguments))
    train("--rollout.max-tokens", 40, "--rollout.reuse-gb", 0.1, "--steps", 1)
    assert column("train/logprob_gap")[0] > 0.1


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
