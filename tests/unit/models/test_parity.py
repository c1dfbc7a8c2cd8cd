"""The engine and the learner against stock transformers on padded rows."""

import random

import pytest
import torch
from helpers.tiny import (
    CPU,
    FAST,
    HYBRID,
    OVERLAPPING_PROMPTS,
    STOCK,
    VOCABULARY,
    assert_same_gradients,
    generate,
    make_group,
    make_learner,
    make_tokenizer,
    naive_advantages,
    naive_logprobs,
    save_tiny,
    step_gradients,
    stock_model,
    thorough,
)
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForImageTextToText

from ramet.models import lm_head as head
from ramet.models.lm_head import LogitTransform
from ramet.models.loading import load_policy
from ramet.models.packing import split_trees
from ramet.types import Example, GroupSampling

REWARDS = [[1, 0, 0, 0.1], [0.3, 1, 0, 0], [0, 0, 0, 0], [1, 1, 0, 0.5]]
TEMPERATURE = 0.6


@pytest.fixture(scope="module", params=[*FAST, *HYBRID, *STOCK])
def model(request, tmp_path_factory):
    return request.param, save_tiny(tmp_path_factory.mktemp(request.param), request.param)


def test_the_fast_path_is_taken_only_where_it_is_right(model, caplog):
    kind, path = model
    assert load_policy(path, CPU).fast == (kind not in STOCK)
    assert ("Falling back to stock generation" in caplog.text) == (kind in STOCK)


@pytest.mark.parametrize("kernels", ["blas", "onednn"])
def test_sampled_logprobs_equal_stock(model, kernels):
    _, path = model
    # Six rows make the engine retire, admit and move rows; 40 tokens outgrow a block of the cache.
    sampling = GroupSampling(4, 40, TEMPERATURE)
    groups = generate(
        load_policy(path, CPU, kernels=kernels),
        OVERLAPPING_PROMPTS,
        sampling,
        rows=6,
        ends=frozenset(range(0, 261, 32)),
    )
    pairs = [(p, c) for p, group in zip(OVERLAPPING_PROMPTS, groups, strict=True) for c in group]
    assert len({len(c.token_ids) for _, c in pairs}) > 2
    with torch.no_grad():
        wanted = naive_logprobs(
            stock_model(path), [(p, c.token_ids) for p, c in pairs], TEMPERATURE
        )
    actual = torch.tensor([logprob for _, c in pairs for logprob in c.logprobs])
    torch.testing.assert_close(actual, torch.cat(wanted), atol=1e-4, rtol=0)


@pytest.mark.parametrize("pack_tokens", [thorough(1), 100, thorough(4096)])
def test_loss_and_gradients_equal_stock(model, pack_tokens):
    _, path = model
    settings = {"rollout.temperature": TEMPERATURE, "algorithm.router_loss": 0}
    learner = make_learner(path, settings, pack_tokens=pack_tokens)
    completions = generate(learner.policy, OVERLAPPING_PROMPTS, GroupSampling(4, 20, TEMPERATURE))
    completions[0][1] = completions[0][0]  # equal completions with different rewards
    groups = [
        make_group(*parts) for parts in zip(OVERLAPPING_PROMPTS, completions, REWARDS, strict=True)
    ]
    update, [gradients] = step_gradients(learner, groups)

    stock = stock_model(path)
    pairs = [
        (p, c.token_ids)
        for p, group in zip(OVERLAPPING_PROMPTS, completions, strict=True)
        for c in group
    ]
    advantages = [a for rewards in REWARDS for a in naive_advantages(rewards)]
    logprobs = naive_logprobs(stock, pairs, TEMPERATURE)
    terms = [-a * (lp - lp.detach()).exp() for a, lp in zip(advantages, logprobs, strict=True)]
    loss = torch.cat(terms).mean()
    loss.backward()

    assert update.metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert update.metrics["train/logprob_gap"] < 1e-4
    assert_same_gradients(gradients, stock)


@pytest.mark.parametrize("kind", ["gemma2", "phi"])  # a soft cap, and a bias
def test_the_head_gives_the_same_gradients_in_many_slices(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(head, "CPU_SLICE", 1)
    monkeypatch.setattr(head, "KEPT_LOGITS", 700)
    path = save_tiny(tmp_path, kind)
    pairs = [((1, 2), (260, 63, 64)), ((1, 2), (0, 128, 5))]
    learner = make_learner(path, {"rollout.temperature": TEMPERATURE})
    _, [gradients] = step_gradients(learner, [make_group((1, 2), [c for _, c in pairs], [1, 0])])
    stock = stock_model(path)
    good, bad = naive_logprobs(stock, pairs, TEMPERATURE)
    (naive_advantages([1, 0])[0] * (bad.sum() - good.sum()) / 6).backward()
    assert learner.policy.separate_head
    assert_same_gradients(gradients, stock)


def test_a_pack_ends_between_groups_where_it_can():
    sequences = [(group, *range(10), 100 + i, 0, 0) for group in range(3) for i in range(4)]
    assert list(split_trees(sequences, 40)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert list(split_trees(sequences[:4], 17)) == [[0, 1], [2, 3]]


def test_random_trees_score_as_separate_rows(tmp_path):
    """Two symbols give every kind of overlap: equal rows, prefixes, and forks at any depth."""
    path = save_tiny(tmp_path, "gemma2")
    rng, stock = random.Random(0), stock_model(path)

    def tokens(most):
        return tuple(rng.choices([7, 8], k=rng.randint(1, most)))

    for pack_tokens in (16, 300, 4096):
        pairs = [(tokens(4), tokens(rng.choice([2, 6, 90]))) for _ in range(40)]
        actual = make_learner(path, pack_tokens=pack_tokens).score([Example(*p) for p in pairs])
        with torch.no_grad():
            wanted = naive_logprobs(stock, pairs)
        torch.testing.assert_close(actual, pad_sequence(wanted, True), atol=1e-4, rtol=0)


def test_an_unknown_logit_transform_falls_back_to_the_models_own_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(LogitTransform, "of", lambda config: LogitTransform())
    path = save_tiny(tmp_path, "granite")
    learner = make_learner(path)
    assert not learner.policy.separate_head
    pairs = [((1, 2, 3), (4, 5)), ((6,), (7, 8, 9, 10))]
    actual = learner.score([Example(*pair) for pair in pairs])
    torch.testing.assert_close(actual, pad_sequence(naive_logprobs(stock_model(path), pairs), True))


def test_a_model_that_also_reads_images_is_trained_and_saved_as_its_language_model(train):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    text = {"model_type": "mistral", "vocab_size": VOCABULARY, "num_key_value_heads": 2, **sizes}
    config = AutoConfig.for_model(
        "mistral3",
        text_config=text | {"num_attention_heads": 2},
        vision_config=sizes | {"num_attention_heads": 2},
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained("both")
    make_tokenizer().save_pretrained("both")
    train("--model", "both", "--steps", 1, "--optim.lr", 0)
    tokens = torch.tensor([[1, 50, 60]])
    torch.testing.assert_close(stock_model("run/model")(tokens).logits, whole(tokens).logits)
