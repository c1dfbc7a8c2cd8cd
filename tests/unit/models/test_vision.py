import pickle

import pytest
import torch
from helpers.pictures import (
    FAMILIES,
    load_vlm,
    noise,
    save_vlm,
    stock_inputs,
    stock_logprobs,
    stock_vlm,
    without_video,  # noqa: F401
)
from helpers.tiny import NEVER, make_engine, run_engine, thorough

from ramet.config.run import LoraConfig
from ramet.errors import UsageError
from ramet.inference.base import SamplingParams
from ramet.models.attention import set_attention
from ramet.models.vision import tower_weights
from ramet.types import Example, GroupSampling

pytestmark = pytest.mark.usefixtures("without_video")
QUESTIONS = [
    [noise(1), "How many?"],
    [noise(2), "How many?"],
    [noise(1), "How", noise(3, (24, 64)), noise(3, (24, 64)), "many?"],
    ["No picture."],
]
"""The first two have equal tokens for the stock model, and the third starts as the first does."""
COMPLETIONS = [(70, 71, 72), (70, 90)]


@pytest.fixture(params=FAMILIES)
def path(request, tmp_path):
    return save_vlm(tmp_path, request.param)


def off_the_fast_path(policy):
    set_attention(policy.model, "eager")
    policy.fast, policy.attention, policy.mixers = False, [], None


def scores(policy, examples, budget=1000):
    found = {}
    for pack in policy.packs(examples, budget):
        rows = pack.padded(policy(pack).logprobs[:, 0])
        found |= {
            i: row[: len(examples[i].completion)] for i, row in zip(pack.members, rows, strict=True)
        }
    return torch.cat([found[i] for i in range(len(examples))])


@pytest.mark.parametrize(
    ("tower", "fast"), [("frozen", True), ("trained", True), ("trained", False)]
)
def test_log_probabilities_and_gradients_are_the_stock_models(path, tower, fast):
    (policy, tokens), stock = (
        load_vlm(path, tower, kernels="onednn" if fast else "blas"),
        stock_vlm(path),
    )
    assert policy.fast
    if not fast:
        off_the_fast_path(policy)
    inputs = [stock_inputs(path, [("user", parts)]) for parts in QUESTIONS]
    wanted = torch.cat([stock_logprobs(stock, one, c) for one in inputs for c in COMPLETIONS])
    actual = scores(policy, [Example(tokens(q), c) for q in QUESTIONS for c in COMPLETIONS])
    torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=0)
    assert (wanted[:5] - wanted[5:10]).abs().min() > 1e-3
    for logprobs in (actual, wanted):
        (logprobs * torch.linspace(-1, 1, len(logprobs))).sum().backward()
    frozen = set(tower_weights(policy.model)) if tower == "frozen" else set()
    for (name, ours), theirs in zip(
        policy.model.named_parameters(), stock.parameters(), strict=True
    ):
        assert ours.requires_grad == (ours not in frozen)
        if ours.requires_grad:
            expected = torch.zeros_like(theirs) if theirs.grad is None else theirs.grad
            assert (ours.grad - expected).norm() <= 2e-3 * expected.norm() + 1e-4, name
    assert sum(weight.grad.norm() for weight in tower_weights(stock) if weight.grad is not None) > 0


@pytest.mark.parametrize("fast", [True, False])
def test_engines_sample_as_the_stock_model_and_encode_each_picture_once(path, fast):
    (policy, tokens), stock = load_vlm(path), stock_vlm(path)
    if not fast:
        off_the_fast_path(policy)
    prompts = [*map(tokens, QUESTIONS)]
    groups = run_engine(make_engine(policy), prompts, GroupSampling(3, 4), ends=NEVER)
    compared = 0
    for parts, group in zip(QUESTIONS, groups, strict=True):
        inputs = stock_inputs(path, [("user", parts)])
        for sampled in group:
            if stock.config.image_token_id not in sampled.token_ids:  # The stock model would fail.
                wanted = stock_logprobs(stock, inputs, sampled.token_ids).detach()
                torch.testing.assert_close(
                    torch.tensor(sampled.logprobs), wanted, atol=2e-4, rtol=0
                )
                compared += 1
    assert compared >= 10
    # As if from another process, and in packs that are too small for a group.
    examples = [Example(p, c.token_ids) for p, g in zip(prompts, groups, strict=True) for c in g]
    scores(policy, pickle.loads(pickle.dumps(examples)), budget=1).sum().backward()
    assert policy.vision.num_encoded == 3


def test_later_turns_may_have_pictures_or_none(path):
    policy, tokens = load_vlm(path)
    engine, prompt, history = make_engine(policy), tokens(QUESTIONS[0]), ()
    for parts in (["Text."], QUESTIONS[2], ["Text."], []):
        engine.add_request(0, prompt, SamplingParams(3, (1,), history=history, later_tokens=300))
        while not (done := engine.step()):
            pass
        wanted = scores(policy, [Example(prompt + history, done[0].token_ids)]).detach()
        torch.testing.assert_close(torch.tensor(done[0].logprobs), wanted, atol=2e-4, rtol=0)
        history += done[0].token_ids + tokens(parts)


def test_a_sampled_token_for_pictures_is_read_as_text(tmp_path):
    policy, tokens = load_vlm(save_vlm(tmp_path))
    odd = policy.vision.processor.feature_token
    first, second = (scores(policy, [Example(tokens(QUESTIONS[0]), (70, odd, n))]) for n in (1, 2))
    assert torch.equal(first[:2], second[:2])


@pytest.mark.parametrize("fast", [True, False])
def test_an_engine_forgets_the_features_of_a_tower_that_has_been_trained(tmp_path, fast):
    policy, tokens = load_vlm(save_vlm(tmp_path), "trained")
    if not fast:
        off_the_fast_path(policy)
    engine, prompt = make_engine(policy), tokens(QUESTIONS[0])
    run_engine(engine, [prompt], GroupSampling(1, 3))
    for weight in tower_weights(policy.model):
        weight.data += 0.1 * torch.randn_like(weight)
    engine.update_weights(policy.weights().items())
    [[sampled]] = run_engine(engine, [prompt], GroupSampling(1, 3))
    wanted = scores(policy, [Example(prompt, sampled.token_ids)]).detach()
    torch.testing.assert_close(torch.tensor(sampled.logprobs), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("tower", ["frozen", "trained"])
def test_an_adapter_is_on_the_tower_only_if_that_is_trained(tmp_path, tower):
    policy, _ = load_vlm(save_vlm(tmp_path), tower, LoraConfig(rank=2))
    parts = {name.split(".")[1] for name in policy.weights()}
    assert parts == {"text_model", *(("vision_model", "connector") if tower == "trained" else ())}


def test_the_features_that_are_kept_stay_within_their_budget(tmp_path):
    policy, tokens = load_vlm(save_vlm(tmp_path))
    policy.vision._cache_bytes = 0
    for seed in (1, 1, 2, 1):
        scores(policy, [Example(tokens([noise(seed), "?"]), (70,))])
    assert policy.vision.num_encoded == 3


def test_a_model_that_passes_on_more_than_ramet_can_rebuild_is_refused(tmp_path, monkeypatch):
    from transformers import Idefics3Model

    path, merge = save_vlm(tmp_path), Idefics3Model.inputs_merger
    monkeypatch.setattr(Idefics3Model, "inputs_merger", lambda *a, **k: merge(*a, **k) + 1)
    policy, tokens = load_vlm(path)
    assert scores(policy, [Example(tokens(["Text."]), (70,))]).isfinite().all()
    with pytest.raises(UsageError, match="cannot give pictures"):
        scores(policy, [Example(tokens(QUESTIONS[0]), (70,))])


@pytest.mark.parametrize("family", ["gemma3", thorough("qwen3_vl")])
def test_compiled_layers_read_pictures(tmp_path, family, compilations):
    policy, tokens = load_vlm(save_vlm(tmp_path, family))
    examples = [Example(tokens(QUESTIONS[2]), completion) for completion in COMPLETIONS]
    wanted = scores(policy, examples)
    policy.set_compiled(True)
    torch.testing.assert_close(scores(policy, examples), wanted, atol=1e-4, rtol=0)
    assert compilations.frame_count
