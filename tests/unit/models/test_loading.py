"""Models that are built on the meta device, and read one tensor at a time."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers.quantized import rewrite, save_wrapper
from helpers.tiny import (
    CPU,
    FAST,
    naive_logprobs,
    save_reward_model,
    save_tiny,
    shaken,
    stock_model,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from ramet import UsageError
from ramet.config.run import LoraConfig
from ramet.models import loading
from ramet.models.loading import build_policy, checkpoint_weights, load_policy
from ramet.models.reward_model import RewardModel
from ramet.models.saving import locate_model
from ramet.types import Example

PAIR = ((1, 2, 3), (4, 5, 6))
UP = "model.layers.0.mlp.up_proj"


def assert_same_logprobs(policy, model):
    [pack] = policy.packs([Example(*PAIR)], 64)
    [wanted] = naive_logprobs(model, [PAIR])
    torch.testing.assert_close(policy(pack).logprobs[:, 0], wanted, atol=1e-4, rtol=0)


def assert_same_weights(policy, model):
    actual, wanted = policy.model.state_dict(), model.state_dict()
    assert actual.keys() == wanted.keys()
    for name, weight in wanted.items():
        assert torch.equal(actual[name], weight), name


@pytest.mark.parametrize("tied", [False, True])
def test_bf16_files_in_parts_are_read_without_a_whole_copy(tmp_path, monkeypatch, tied):
    path = save_tiny(tmp_path, "qwen2", dtype=torch.bfloat16, tie_word_embeddings=tied)
    stock = stock_model(path)
    (tmp_path / "model.safetensors").unlink()
    stock.bfloat16().save_pretrained(path, max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    monkeypatch.setattr(loading.Architecture, "load", pytest.fail)
    policy = build_policy(path, CPU)
    assert policy.fast
    assert all(weight.is_meta for weight in policy.parameters())
    model, stock = policy.materialize().model, stock_model(path)
    assert_same_weights(policy, stock)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_same_logprobs(policy, stock)


def test_a_stored_head_that_differs_from_its_tied_embedding_is_read_as_transformers_does(tmp_path):
    path, file = save_tiny(tmp_path, tie_word_embeddings=True), tmp_path / "model.safetensors"
    weights = load_file(file)
    weights["lm_head.weight"] = 2 * weights["model.embed_tokens.weight"]
    save_file(weights, file, {"format": "pt"})
    assert_same_weights(load_policy(path, CPU), stock_model(path))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "mixtral"])
def test_the_weights_for_vllm_are_those_of_the_models_files(tmp_path, kind):
    path = save_tiny(tmp_path, kind, **({} if kind in FAST else {"num_local_experts": 4}))
    actual = dict(checkpoint_weights(load_policy(path, CPU), torch.float32))
    torch.testing.assert_close(actual, load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)


def test_the_weights_for_vllm_have_the_adapter_added_in(llama):
    policy, merged = load_policy(llama, CPU, LoraConfig(rank=2)), stock_model(llama)
    before = merged.model.layers[0].mlp.up_proj.weight.clone()
    shaken(policy)
    merged.load_state_dict(dict(checkpoint_weights(policy, torch.float32)))
    assert_same_logprobs(policy, merged)
    assert not torch.equal(merged.model.layers[0].mlp.up_proj.weight, before)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{UP}.weight", None, "lacks 1 of its weights"),
        (f"{UP}.weight", torch.ones(3, 32), "1 weights of the wrong shape"),
        (f"{UP}.bias", torch.ones(48), "would not use"),
        (f"{UP}.weight_scale", torch.ones(()), "would not use"),
        ("model.layers.2.input_layernorm.weight", torch.ones(32), "would not use"),
    ],
)
def test_files_that_do_not_fit_their_model_are_refused(llama, tmp_path, key, tensor, message):
    def change(tensors):
        tensors.pop(key) if tensor is None else tensors.update({key: tensor})

    with pytest.raises(UsageError, match=f"{message}, such as {key}"):
        load_policy(rewrite(llama, tmp_path / "policy", change), CPU)
    judge = save_reward_model(tmp_path / "judge")
    with pytest.raises(UsageError, match=f"{message}, such as {key}"):
        RewardModel(rewrite(judge, judge, change))(["1+1="], ["2"])


def test_other_towers_and_heads_and_old_buffers_are_passed_over(llama, tmp_path):
    keys = ["vision_tower.0.weight", "model.mtp_layers.0.weight", "v_head.summary.weight"]
    keys += ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.eh_proj.weight"]
    extra = {key: torch.ones(2) for key in keys}
    path = rewrite(llama, tmp_path / "m", lambda t: t.update(extra), num_nextn_predict_layers=1)
    assert_same_weights(load_policy(path, CPU), stock_model(llama))


@pytest.mark.parametrize("fault", ["missing", "unexpected"])
def test_an_adapter_that_does_not_fit_its_base_is_refused(llama, tmp_path, fault):
    load_policy(llama, CPU, LoraConfig(rank=2)).model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "adapter_model.safetensors")
    weight = weights.pop(key := f"base_model.model.{UP}.lora_A.weight").clone()
    if fault == "unexpected":
        weights |= {key: weight, f"base_model.model.{UP}.scale": torch.ones(1)}
    (tmp_path / "adapter_model.safetensors").unlink()
    save_file(weights, tmp_path / "adapter_model.safetensors")
    with pytest.raises(UsageError, match=f"does not fit its base model, as at {UP}"):
        load_policy(str(tmp_path), CPU)


def test_smolvlms_layout_is_trained_and_exported_as_its_language_model(train, command):
    path, tokens = save_wrapper("both", "idefics3", "llama"), torch.tensor([PAIR[0]])
    wanted = AutoModelForImageTextToText.from_pretrained(path)(tokens).logits
    train("--model", path, "--steps", 1, "--optim.lr", 0, "--eval.every", 0)
    assert command("export", "run", "--out", "exported", "--dtype", "fp32")[0] == 0
    shutil.rmtree(path)
    torch.testing.assert_close(stock_model("exported")(tokens).logits, wanted)


@pytest.mark.parametrize(
    ("kind", "logit_scale", "alike"),
    [("cohere2_vision", 0.25, False), ("cohere2_vision", 1.0, True), ("aya_vision", 0.25, True)],
)
def test_a_language_model_is_refused_unless_it_gives_its_wrappers_logits(
    tmp_path, kind, logit_scale, alike
):
    """Cohere2-Vision leaves out the `logit_scale` that its language model applies."""
    path = save_wrapper(tmp_path, kind, "cohere2", logit_scale=logit_scale)
    if alike:
        wrapper = AutoModelForImageTextToText.from_pretrained(path)
        assert_same_logprobs(load_policy(path, CPU), wrapper)
    else:
        with pytest.raises(UsageError, match="gives other logits"):
            load_policy(path, CPU)


def test_a_stored_model_that_has_been_edited_is_neither_used_nor_replaced(llama, tmp_path):
    model = stock_model(llama)
    model.lm_head.weight.data *= 2
    folder = Path(locate_model(model, tmp_path))
    (folder / "notes.txt").write_text("Mine.")
    assert locate_model(model, tmp_path) == str(folder)
    (folder / "config.json").write_text("Edited.")
    with pytest.raises(UsageError, match="is not as ramet wrote it"):
        locate_model(model, tmp_path)
    assert [(folder / name).read_text() for name in ("notes.txt", "config.json")] == [
        "Mine.",
        "Edited.",
    ]
