"""Arguments of TRL's that concern the model: dropout, the router loss and importance weights."""

import json
import math
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from helpers import naive
from helpers.quantized import save_wrapper
from helpers.tiny import (
    PROMPTS,
    assert_same_gradients,
    generate,
    make_group,
    make_learner,
    naive_logprobs,
    save_tiny,
    shaken,
    step_gradients,
    stock_model,
)
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

import ramet
from ramet.trl import GRPOConfig, GRPOTrainer
from ramet.trl.config import translate
from ramet.types import GroupSampling

IDS = torch.tensor([[5, 6, 7]])
REWARDS = [0, 1, 0.2, 0.6]


def first_token(completion_ids, **_):
    return [ids[0] % 3 for ids in completion_ids]


@pytest.fixture
def make(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def trainer(arguments=(), model=llama, **others):
        usual = {"max_steps": 3, "max_completion_length": 6, "learning_rate": 1e-2}
        args = GRPOConfig("out", **usual | dict(arguments))
        return GRPOTrainer(model, first_token, args, [{"prompt": "1+1="}], **others)

    return trainer


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_gives_pefts_gradient_for_the_same_masks(llama, checkpointing):
    settings = {"lora.rank": 2, "lora.dropout": 0.5, "lora.targets": ["up_proj"]}
    learner = make_learner(llama, settings | {"optim.activation_checkpointing": checkpointing})
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["up_proj"])
    stock = peft.get_peft_model(stock_model(llama), config).base_model.model
    stock.load_state_dict(shaken(learner.policy), strict=False)
    # With one token in each response, the pack is just the prompt.
    group = make_group(PROMPTS[0], [[20], [21], [22], [23]], REWARDS)
    masks = {}
    for ours, theirs in zip(learner.policy.model.model.layers, stock.model.layers, strict=True):

        def record(module, inputs, output, layer=theirs):
            if module.training:
                masks.setdefault(layer, output != 0)

        ours.mlp.up_proj.lora_dropout["default"].register_forward_hook(record)
        theirs.mlp.up_proj.lora_dropout["default"].register_forward_hook(
            lambda module, inputs, output, layer=theirs: 2 * output * masks[layer]
        )
    _, [gradients] = step_gradients(learner, [group])
    assert 0.3 < torch.cat([*masks.values()]).float().mean() < 0.7
    logprobs = stock(torch.tensor(PROMPTS[:1])).logits[0, -1].log_softmax(0)[20:24]
    (-torch.tensor(naive.group_advantages("grpo", REWARDS)) * logprobs).mean().backward()
    assert_same_gradients(gradients, stock)
    assert not any(module.training for module in learner.policy.model.modules())


def test_lora_dropout_is_applied_unless_disabled_and_a_resume_draws_the_same_masks(make, llama):
    class Interrupting(ramet.Callback):
        def on_log(self, event):
            if event.step == 2:
                raise KeyboardInterrupt

    def logits(arguments=(), resume=None, **others):
        trainer = make(arguments, peft_config=peft.LoraConfig(r=2, lora_dropout=0.5), **others)
        trainer.train(resume)
        assert trainer.result.metrics["train/logprob_gap"] < 1e-4
        return trainer.model(IDS).logits

    whole = logits()
    with pytest.raises(KeyboardInterrupt):
        logits(callbacks=[Interrupting()])
    assert torch.equal(logits(resume=True), whole)
    assert not torch.allclose(logits({"disable_dropout": True}), whole, atol=1e-3)
    given = peft.get_peft_model(stock_model(llama), peft.LoraConfig(r=2, lora_dropout=0.25))
    make({"max_steps": 1}, given).train()
    assert ramet.load_config("out/run-4/config.toml").lora.dropout == 0.25


@pytest.mark.parametrize(
    ("arguments", "weight"),
    [
        ({}, lambda token, whole: whole * (whole <= 3)),
        ({"correction": False}, lambda token, whole: 1),
        ({"mode": "token_truncate", "cap": 1.5}, lambda token, whole: min(token, 1.5)),
        ({"mode": "sequence_truncate", "clip_min": 0.5}, lambda _, whole: min(max(whole, 0.5), 3)),
        (
            {"mode": "token_mask", "clip_min": 0.9, "clip_max": None},
            lambda token, whole: token * (token >= 0.9),
        ),
    ],
)
def test_vllms_importance_weights_are_trls(llama, arguments, weight):
    named = {f"vllm_importance_sampling_{name}": value for name, value in arguments.items()}
    settings = translate(GRPOConfig(use_vllm=True, **named), 8)
    learner = make_learner(llama, {k: v for k, v in settings.items() if k.startswith("rollout.")})
    [sampled] = generate(learner.policy, PROMPTS[:1], GroupSampling(4, 5), ends=frozenset())
    gaps, stock, completions, losses = [0.5, -0.3, 0.1, 0], stock_model(llama), [], []
    advantages = naive.group_advantages("grpo", REWARDS)
    for size, whole, gap, advantage in zip((5, 4, 3, 2), sampled, gaps, advantages, strict=True):
        tokens, logprobs = whole.token_ids[:size], tuple(p - gap for p in whole.logprobs[:size])
        completions.append(replace(whole, token_ids=tokens, logprobs=logprobs))
        [row] = naive_logprobs(stock, [(PROMPTS[0], tokens)])
        losses.append(-advantage * weight(math.exp(gap), math.exp(gap * size)) * row)
    torch.cat(losses).mean().backward()
    _, [gradients] = step_gradients(learner, [make_group(PROMPTS[0], completions, REWARDS)])
    assert_same_gradients(gradients, stock)


@pytest.mark.parametrize(("given", "wanted"), [(None, 0.02), (0.5, 0.5), (0.0, 0.0)])
def test_the_router_loss_has_the_models_weight_unless_one_is_given(make, given, wanted):
    path = save_tiny(Path("experts"), "mixtral", num_local_experts=4, router_aux_loss_coef=0.02)
    make({"router_aux_loss_coef": given, "max_steps": 1}, path).train()
    metrics = json.loads(Path("out/run-1/metrics.jsonl").read_text().splitlines()[-1])
    # The loss of an even load is the number of experts that a token goes to.
    assert metrics.get("train/loss/router", 0.0) == pytest.approx(2 * wanted, rel=0.3)


@pytest.mark.parametrize("name", ["cast_lm_head_to_fp32", "ignore_data_skip"])
def test_an_argument_that_changes_the_result_is_not_ignored(name):
    with pytest.raises(ramet.UsageError, match=f"{name}=True would change the result"):
        GRPOConfig(**{name: True})


def test_layers_that_are_to_stay_unquantised_are_not_quantised_anyway(make):
    options = {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["down_proj"]}
    with pytest.raises(ramet.UsageError, match="Load the model yourself"):
        make(quantization_config=BitsAndBytesConfig(load_in_4bit=True, **options))


@pytest.mark.parametrize("asks_early", [False, True])
def test_an_adapter_on_a_model_that_reads_images_is_saved_so_that_it_loads(make, asks_early):
    model = AutoModelForImageTextToText.from_pretrained(save_wrapper("both", "idefics3", "llama"))
    trainer = make({"max_steps": 1}, model, peft_config=peft.LoraConfig(r=2))
    if asks_early:
        trainer.model.eval()
    trainer.train()
    trainer.save_model("saved")
    logits = stock_model("saved")(IDS).logits
    torch.testing.assert_close(logits, trainer.model(IDS).logits)
    assert not torch.allclose(logits, model(IDS).logits, atol=1e-3)


def test_a_models_own_code_may_be_trusted_in_its_init_kwargs(make, tmp_path, monkeypatch):
    cache = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
    folder = Path(save_tiny("custom"))
    (folder / "mine.py").write_text(
        "import transformers\n"
        "class MyConfig(transformers.LlamaConfig):\n    model_type = 'mine'\n"
        "class Mine(transformers.LlamaForCausalLM):\n    config_class = MyConfig\n"
    )
    classes = {"AutoConfig": "mine.MyConfig", "AutoModelForCausalLM": "mine.Mine"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mine", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ramet.UsageError, match="trust_remote_code"):
        make(model=folder)
    trainer = make({"model_init_kwargs": {"trust_remote_code": True}}, model=folder)
    assert type(trainer.model).__name__ == "Mine"
