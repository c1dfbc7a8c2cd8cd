"""The engines as their callers see them."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers.runs import RUN, column, contents
from helpers.tiny import (
    CPU,
    NEVER,
    STOCK,
    add_requests,
    drain,
    generate,
    make_engine,
    make_group,
    make_learner,
    make_tokenizer,
    naive_logprobs,
    run_engine,
    save_tiny,
    stock_model,
    thorough,
    token_ids,
)

from ramet.errors import UsageError
from ramet.inference import build
from ramet.inference import transformers as stock_engine
from ramet.inference.base import Distribution, Limits, SamplingParams, StopTexts
from ramet.inference.model_runner import DecodeBackend
from ramet.inference.offload import WeightMirror
from ramet.inference.sampler import read_sampled, sample
from ramet.inference.transformers import ignores_left_padding
from ramet.models import verify
from ramet.models.loading import load_policy
from ramet.types import Example, GroupSampling

PROMPTS = [[1, 5, 6, 7], [1, *range(50, 80)], [9, 9]]


@pytest.mark.parametrize("options", [{}, {"top_p": 0.7}, {"top_k": 3}])
def test_sampler_and_learner_agree_under_temperature_and_truncation(llama, options):
    learner = make_learner(llama, {"rollout.temperature": 0.6})
    generated = generate(learner.policy, PROMPTS, GroupSampling(4, 12, 0.6, **options))
    groups = [make_group(p, c, [0, 1, 0, 1]) for p, c in zip(PROMPTS, generated, strict=True)]
    assert learner.step(1, groups).metrics["train/logprob_gap"] < 1e-5


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_sampling_settings_saved_with_the_model_are_ignored(tmp_path, kind):
    saved = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1}
    plain = load_policy(save_tiny(tmp_path / "plain", kind), CPU)
    opinionated = load_policy(save_tiny(tmp_path / "other", kind, generation=saved), CPU)
    sampling = GroupSampling(6, 10)
    actual = generate(opinionated, PROMPTS, sampling)
    assert actual == generate(plain, PROMPTS, sampling)
    assert len({completion.token_ids[0] for completion in actual[0]}) > 1


def test_tokens_are_drawn_from_the_tempered_softmax(llama):
    [group] = generate(load_policy(llama, CPU), PROMPTS[:1], GroupSampling(4000, 1, 0.5), rows=4000)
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
        ({"min_p": 0.4}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"min_p": 1.0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.4, "top_p": 0.75}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"min_p": 0.6, "top_p": 0.5}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"top_k": 99}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"top_p": 0.75}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_even_draws_give_each_kept_token_its_share(options, shares):
    probs = torch.tensor([[0.1, 0.4, 0.0, 0.2, 0.3]])
    uniforms = [i / 1000 for i in range(1000)] + [1 - 2**-24]
    sampled = sample(probs.log(), torch.tensor([uniforms]), Distribution(**options))
    [tokens], [logprobs], _ = read_sampled(sampled)
    counts = Counter(tokens)
    assert set(counts) == {token for token, share in enumerate(shares) if share}
    assert [counts[token] / 1000 for token in range(5)] == pytest.approx(shares, abs=0.003)
    assert logprobs == pytest.approx(probs[0, tokens].log().tolist(), abs=1e-6)


def test_a_draw_picks_the_token_that_a_running_sum_over_the_vocabulary_does():
    torch.manual_seed(0)
    logits = (3 * torch.randn(6, 3000)).masked_fill(torch.rand(6, 3000) < 0.7, -torch.inf)
    logits[0, :1000] = logits[1, 2000:] = -torch.inf
    uniforms = torch.cat([torch.rand(6, 500), torch.tensor([[0, 1 - 2**-24]] * 6)], 1)
    tokens = torch.tensor(read_sampled(sample(logits, uniforms, Distribution()))[0])
    probs = logits.double().softmax(-1)
    ends, picked = probs.cumsum(-1).gather(1, tokens), probs.gather(1, tokens)
    assert (picked > 0).all()
    assert ((ends - picked - 1e-6 <= uniforms) & (uniforms < ends + 1e-6)).all()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_prompt_gives_the_same_result_alone_and_in_any_batch(tmp_path, kind):
    policy, sampling = load_policy(save_tiny(tmp_path, kind), CPU), GroupSampling(5, 12, 0.4)
    alone = [generate(policy, [prompt], sampling)[0] for prompt in PROMPTS]
    for rows, pack_tokens in [(64, 64), (7, 1), (2, 64), (1, 8)]:
        together = generate(policy, PROMPTS, sampling, rows=rows, pack_tokens=pack_tokens)
        assert token_ids(together) == token_ids(alone)
        for actual, wanted in zip(together, alone, strict=True):
            assert actual[0].logprobs == pytest.approx(wanted[0].logprobs, abs=1e-4)


def test_shared_and_finished_tokens_are_not_computed(llama, monkeypatch):
    monkeypatch.setattr("ramet.inference.model_runner.bucket_size", lambda rows, device: rows)
    policy, read = load_policy(llama, CPU), []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    groups = token_ids(generate(policy, PROMPTS, GroupSampling(8, 20, 0.3)))
    prefixes = {
        (*prompt, *tokens)[:n]
        for prompt, group in zip(PROMPTS, groups, strict=True)
        for tokens in group
        for n in range(1, len(prompt) + len(tokens))
    }
    assert sum(read) == len(prefixes)


@pytest.mark.parametrize("rows", [thorough(2), 3, 9])
def test_a_small_cache_is_allocated_once_within_its_budget_and_changes_no_token(llama, rows):
    policy, sampling = load_policy(llama, CPU), GroupSampling(4, 64)
    prompts = [(1, i, *range(30)) for i in range(5)]
    budget = rows * 6 * make_engine(policy).runner.block_bytes
    engine, allocations, recomputed = make_engine(policy, cache_bytes=budget), [], []
    allocate, prefill = engine.runner.allocate, engine.runner.prefill
    engine.runner.allocate = lambda *size: allocations.append(size) or allocate(*size)
    engine.runner.prefill = lambda prefills: (
        recomputed.extend(p for p in prefills if len(p.tokens) > 32) or prefill(prefills)
    )
    actual = run_engine(engine, prompts, sampling, ends=NEVER)
    assert len(allocations) == 1
    assert recomputed
    assert budget / 2 < sum(cache.nbytes for cache in engine.runner.caches) <= budget
    assert token_ids(actual) == token_ids(generate(policy, prompts, sampling, ends=NEVER))
    engine.sleep()
    assert not engine.runner.caches


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_continued_request_ends_as_an_unbroken_one(tmp_path, kind):
    engine = make_engine(load_policy(save_tiny(tmp_path, kind), CPU))

    def complete(params):
        engine.add_request(0, (1, 2, 3), params)
        return drain(engine, 1, 1)[0][0]

    params = SamplingParams(30, (7,))
    whole, start = complete(params), complete(replace(params, max_tokens=17))
    continued = complete(replace(params, written=start))
    assert continued.token_ids == whole.token_ids
    assert continued.logprobs == pytest.approx(whole.logprobs, abs=1e-4)
    assert continued.entropy == pytest.approx(whole.entropy, abs=1e-3)


def test_aborted_requests_go_on_where_they_stopped(llama):
    """Some are running, and some have not started."""
    engine = make_engine(load_policy(llama, CPU), rows=4)
    requests = [(tuple(PROMPTS[i % 3]), SamplingParams(9, (i,))) for i in range(6)]
    for id, request in enumerate(requests):
        engine.add_request(id, *request)
    [wanted] = drain(engine, 1, 6)
    for id, request in enumerate(requests):
        engine.add_request(id, *request)
    assert not any(engine.step() for _ in range(4))
    written = engine.abort_requests()
    assert [len(written[id].token_ids) for id in range(6)] == [4, 4, 4, 4, 0, 0]
    assert engine.step() == engine.abort_requests() == {}
    for id, (prompt, params) in enumerate(requests):
        engine.add_request(id, prompt, replace(params, written=written[id]))
    assert token_ids(drain(engine, 1, 6)) == token_ids([wanted])


def test_an_update_in_mid_generation_leaves_no_key_of_the_old_weights(llama, tmp_path):
    engine = make_engine(load_policy(llama, CPU))
    add_requests(engine, PROMPTS[1:2], GroupSampling(2, 8), ends=NEVER)
    for _ in range(3):
        engine.step()
    other = stock_model(save_tiny(tmp_path, initializer_range=0.3)).requires_grad_(False)
    engine.update_weights(other.named_parameters())
    for completion in drain(engine, 1, 2)[0]:
        [wanted] = naive_logprobs(other, [(PROMPTS[1], completion.token_ids)])
        assert completion.logprobs[3:] == pytest.approx(wanted[3:].tolist(), abs=1e-4)


@pytest.mark.parametrize("stop", ["</a>", "\nUser: ", "\N{SNOWMAN}"])
def test_a_stop_text_is_found_at_the_token_that_completes_it(stop):
    tokenizer = make_tokenizer()
    before, after = (tokenizer.encode(t, add_special_tokens=False) for t in (f"a > b{stop}", "xy"))
    stops, tokens = StopTexts(tokenizer.decode), before + after
    ends = [n for n in range(1, len(tokens) + 1) if stops.ends_with(tokens[:n], stop)]
    assert ends[0] == len(before)


@pytest.mark.parametrize("kind", STOCK)
def test_the_fall_back_generates_many_prompts_a_call(tmp_path, monkeypatch, kind):
    engine, calls = make_engine(load_policy(save_tiny(tmp_path, kind), CPU)), []
    original = stock_engine.generate_stock
    monkeypatch.setattr(
        stock_engine, "generate_stock", lambda *a: calls.append(a[1]) or original(*a)
    )
    run_engine(engine, PROMPTS, GroupSampling(2, 4))
    assert [len(prompts) for prompts in calls] == [6]


def test_a_soft_cap_that_small_logits_hide_is_in_the_learners_scores(tmp_path):
    settings = {"num_hidden_layers": 3, "lru_width": 32, "logits_soft_cap": 500.0}
    path = save_tiny(tmp_path, "recurrent_gemma", **settings)
    policy = load_policy(path, CPU)
    policy.weights()["model.final_norm.weight"].fill_(300)
    [pack] = policy.packs([Example((1, 5, 6), (7, 8, 9))], 100)
    logits = policy.model(torch.tensor([[1, 5, 6, 7, 8]]), use_cache=False).logits[0, 2:]
    wanted = logits.log_softmax(-1)[[0, 1, 2], [7, 8, 9]]
    assert policy(pack).logprobs[:, 0].tolist() == pytest.approx(wanted.tolist(), abs=1e-2)


def test_a_generate_that_parts_from_the_forward_pass_is_refused(tmp_path):
    def wrong_with_a_cache(_, args, kwargs, output):
        output.logits *= 2 if kwargs.get("use_cache") else 1

    policy, limits = load_policy(save_tiny(tmp_path, "bloom"), CPU), Limits(64, 10**8, 64)
    assert build.build_engine(policy, limits, str).name == "transformers"
    policy.model.register_forward_hook(wrong_with_a_cache, with_kwargs=True)
    with pytest.raises(UsageError, match="cannot serve this model: its log-probabilities differ"):
        build.build_engine(policy, limits, str)


def test_a_model_that_reads_its_padding_is_never_padded(tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "SERVED_LAYERS", set())
    path = save_tiny(tmp_path, "lfm2")
    policy = load_policy(path, CPU)
    policy.model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    assert not ignores_left_padding(policy.model)
    sampling = GroupSampling(2, 6)
    wanted = generate(load_policy(path, CPU), PROMPTS, sampling)
    assert token_ids(generate(policy, PROMPTS, sampling)) == token_ids(wanted)


def test_either_engine_can_be_chosen_and_samples_the_same(train, tmp_path):
    actual = {}
    for engine in ("native", "transformers"):
        train("--rollout.engine", engine, "--out", engine, "--steps", 1)
        folder = RUN.with_name(engine)
        assert json.loads((folder / "run.json").read_text())["resolved"]["rollout.engine"] == engine
        rows = contents(folder)[1]["train-1.jsonl"].splitlines()
        actual[engine] = [json.loads(row)["response"] for row in rows]
    assert actual["native"] == actual["transformers"]
    unserved = ["--model", save_tiny(tmp_path / "bloom", "bloom"), "--rollout.engine", "native"]
    assert "Set it to auto" in train(*unserved, expect=2)[1]


def test_the_logprob_gap_shows_a_faulty_sampler(train, monkeypatch):
    attend = DecodeBackend.attend
    monkeypatch.setattr(build, "_failure", lambda engine: None)
    monkeypatch.setattr(DecodeBackend, "attend", lambda *arguments: 2 * attend(*arguments))
    train("--rollout.max-tokens", 40, "--steps", 1)
    assert column("train/logprob_gap")[0] > 0.1


def test_a_mirror_takes_no_memory_in_sleep_and_wakes_with_the_learners_weights(llama):
    learner, sampling = load_policy(llama, CPU), GroupSampling(3, 9)
    mirrored, plain = (make_engine(learner.frozen_copy(torch.bfloat16)) for _ in range(2))
    mirrored.mirror = WeightMirror(mirrored.policy)
    for factor in (1.0, 1.5):
        for engine in (mirrored, plain):
            engine.update_weights((n, w * factor) for n, w in learner.weights().items())
        for _ in range(2):  # A step that resamples wakes it again without an update.
            assert run_engine(mirrored, PROMPTS, sampling) == run_engine(plain, PROMPTS, sampling)
            mirrored.sleep()
            assert not any(w.untyped_storage().nbytes() for w in mirrored.policy.parameters())
