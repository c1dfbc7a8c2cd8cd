from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import CPU, generate, make_group, make_learner, save_tiny, stock_model, thorough

from ramet.model.cache import Store
from ramet.model.decoder import fewest_moves
from ramet.model.files import load_policy
from ramet.records import Sampling
from ramet.rollout.choice import choose
from ramet.rollout.engine import Engine, Limits, Request

PROMPTS = [[1, 5, 6, 7], [1, *range(50, 80)], [9, 9]]


def token_ids(groups):
    return [[completion.token_ids for completion in group] for group in groups]


def never(tokens):
    return False


@pytest.mark.parametrize("options", [{}, {"top_p": 0.7}, {"top_k": 3}])
def test_sampler_and_learner_agree_under_temperature_and_truncation(llama, options):
    learner = make_learner(llama, {"rollout.temperature": 0.6})
    generated = generate(learner.policy, PROMPTS, Sampling(4, 12, 0.6, **options))
    groups = [make_group(p, c, [0, 1, 0, 1]) for p, c in zip(PROMPTS, generated, strict=True)]
    assert learner.step(1, groups).metrics["train/logprob_gap"] < 1e-5


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_sampling_settings_saved_with_the_model_are_ignored(tmp_path, kind):
    saved = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1}
    plain = load_policy(save_tiny(tmp_path / "plain", kind), CPU)
    opinionated = load_policy(save_tiny(tmp_path / "other", kind, generation=saved), CPU)
    sampling = Sampling(6, 10)
    found = generate(opinionated, PROMPTS, sampling)
    assert found == generate(plain, PROMPTS, sampling)
    assert len({completion.token_ids[0] for completion in found[0]}) > 1


def test_tokens_are_drawn_from_the_tempered_softmax(llama):
    [group] = generate(load_policy(llama, CPU), PROMPTS[:1], Sampling(4000, 1, 0.5), rows=4000)
    with torch.no_grad():
        probs = (stock_model(llama)(torch.tensor(PROMPTS[:1])).logits[0, -1] / 0.5).softmax(-1)
    counts = Counter(completion.token_ids[0] for completion in group)
    for token in probs.topk(10).indices.tolist():
        p = float(probs[token])
        assert abs(counts[token] / 4000 - p) < 4 * (p * (1 - p) / 4000) ** 0.5
    assert group[0].entropy == pytest.approx(float(-(probs * probs.log()).sum()), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"top_k": 99}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"top_p": 0.75}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_even_draws_give_each_kept_token_its_share(options, shares):
    probs = torch.tensor([[0.1, 0.4, 0.0, 0.2, 0.3]])
    draws = [i / 1000 for i in range(1000)] + [1 - 2**-24]
    [choices] = choose(probs.log(), [draws], Sampling(1, 1, **options))
    counts = Counter(choice.token for choice in choices)
    assert set(counts) == {token for token, share in enumerate(shares) if share}
    assert [counts[token] / 1000 for token in range(5)] == pytest.approx(shares, abs=0.003)
    for choice in choices:
        assert choice.logprob == pytest.approx(float(probs[0, choice.token].log()), abs=1e-6)


def test_samples_differ_within_a_group_and_between_seeds_and_repeat_for_one_seed(llama):
    policy, sampling = load_policy(llama, CPU), Sampling(8, 10)
    first, again, other = (
        generate(policy, PROMPTS, sampling, seed=s, ends=never) for s in (1, 1, 2)
    )
    assert first == again
    assert all(len(set(group)) == 8 for group in token_ids(first))
    assert not set(token_ids(first)[0]) & set(token_ids(other)[0])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_prompt_gives_the_same_result_alone_and_in_any_batch(tmp_path, kind):
    policy, sampling = load_policy(save_tiny(tmp_path, kind), CPU), Sampling(5, 12, 0.4)
    alone = [generate(policy, [prompt], sampling)[0] for prompt in PROMPTS]
    for rows, pack_tokens in [(64, 64), (7, 1), (2, 64), (1, 8)]:
        together = generate(policy, PROMPTS, sampling, rows=rows, pack_tokens=pack_tokens)
        assert token_ids(together) == token_ids(alone)
        for found, wanted in zip(together, alone, strict=True):
            assert found[0].logprobs == pytest.approx(wanted[0].logprobs, abs=1e-4)


def test_greedy_decoding_equals_stock_generate(llama):
    [group] = generate(load_policy(llama, CPU), PROMPTS[:1], Sampling(2, 9, 0), ends=never)
    options = {"do_sample": False, "max_new_tokens": 9, "min_new_tokens": 9}
    wanted = stock_model(llama).generate(torch.tensor(PROMPTS[:1]), **options)[0, 4:].tolist()
    assert [list(completion.token_ids) for completion in group] == [wanted, wanted]


def test_shared_and_finished_tokens_are_not_computed(llama):
    policy, read = load_policy(llama, CPU), []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    groups = token_ids(generate(policy, PROMPTS, Sampling(8, 20, 0.3)))
    prefixes = {
        (*prompt, *tokens)[:n]
        for prompt, group in zip(PROMPTS, groups, strict=True)
        for tokens in group
        for n in range(1, len(prompt) + len(tokens))
    }
    assert sum(read) == len(prefixes)


@pytest.mark.parametrize("rows", [thorough(1), thorough(3), 9, 16])
def test_the_cache_stays_within_its_budget(llama, monkeypatch, rows):
    policy, sizes, view = load_policy(llama, CPU), {}, Store.view

    def watch(store, layer, *arguments, **options):
        views = view(store, layer, *arguments, **options)
        sizes[id(store), layer] = sum(x.untyped_storage().nbytes() for x in views)
        return views

    monkeypatch.setattr(Store, "view", watch)
    requests = [Request((1, i, *range(30)), (i,), never) for i in range(12)]
    budget = rows * 96 * policy.cached_per_token * 4
    groups = Engine(policy, Limits(256, budget, 64)).generate(requests, Sampling(4, 64))
    assert [len(c.token_ids) for group in groups for c in group] == [64] * 48
    assert budget / 2 < sum(sizes.values()) <= budget


@given(st.lists(st.integers(0, 8), max_size=12))
def test_rows_move_only_when_they_must(sources):
    order = fewest_moves(sources)
    assert sorted(order) == list(range(len(sources)))
    stayed = sum(sources[i] == slot for slot, i in enumerate(order))
    assert stayed == len({slot for slot in sources if slot < len(sources)})
