"""A run asks the memory plan before it loads weights, with stand-ins for the device's memory."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers.experts import save_mixture
from helpers.runs import RUN, contents
from helpers.tiny import stock_model, write_rows
from transformers import AutoConfig, Qwen3Config, Qwen3MoeConfig

from ramet import UsageError, load_config
from ramet.launch import local
from ramet.launch.device import resolve_device_config
from ramet.launch.gpus import Card
from ramet.launch.plan import MemoryPlan
from ramet.models import layers
from ramet.models.loading import read_size


@pytest.fixture
def four_b(tmp_path):
    """Qwen3-4B's config, with no weights and no tokenizer."""
    Qwen3Config(
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ).save_pretrained(tmp_path / "4b")
    return str(tmp_path / "4b")


@pytest.fixture
def on_80_gb(monkeypatch, four_b):
    card = SimpleNamespace(total_memory=80 * 10**9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    size = read_size(four_b, trusted=False)

    def plan(settings):
        config = load_config({"rollout.max_tokens": 8192}, settings)
        return resolve_device_config(config, size, prompt_tokens=256).memory

    return plan


@pytest.fixture
def pretend(train, monkeypatch, four_b):
    """The tiny model is planned as if it had Qwen3-4B's shape, in so many GB of main memory."""
    size = replace(
        read_size(four_b, trusted=False), hidden_size=32
    )  # Its tokens take 0.75 GB each.
    monkeypatch.setattr(local, "read_size", lambda *_, **__: size)
    return lambda gb: monkeypatch.setattr("ramet.launch.device.total_memory", lambda: gb * 10**9)


def test_qwen3_4b_at_8192_tokens_fits_80_gb_by_checkpointing_and_only_so(on_80_gb):
    plan = on_80_gb({})
    assert (plan.checkpointing, plan.problem()) == (True, None)
    assert not on_80_gb({"rollout.max_tokens": 1024, "lora.rank": 16}).checkpointing
    with pytest.raises(UsageError, match=r"needs 11[34]\.\d GB.*activation_checkpointing true\."):
        on_80_gb({"optim.activation_checkpointing": False}).enforce()


def test_train_and_check_have_one_sum_and_it_counts_every_model(on_80_gb, four_b, command):
    alone = on_80_gb({}).peak_bytes
    for settings, added_bytes in [
        ({"algorithm.kl": 0.1}, 4),
        ({"algorithm.name": "sdpo"}, 4),
        ({"algorithm.name": "ppo"}, 12),
        ({"algorithm.name": "distill", "teacher.model": four_b}, 2),
    ]:
        plan = on_80_gb(settings)
        assert plan.peak_bytes - alone == pytest.approx(added_bytes * 4.022e9, rel=1e-3)
        flags = [part for key, value in settings.items() for part in (f"--{key}", value)]
        flags += ["--model", four_b, "--rollout.max-tokens", 8192, "--gpu", "80GB"]
        assert f"about {plan.peak_bytes / 1e9:.1f} GB of 80" in command("check", *flags)[1]


def test_train_turns_on_checkpointing_for_a_long_prompt_says_so_and_learns_the_same(
    train, pretend, monkeypatch
):
    recomputed, checkpoint = [], layers.checkpoint
    monkeypatch.setattr(
        layers, "checkpoint", lambda *a, **k: recomputed.append(1) or checkpoint(*a, **k)
    )
    flags = ["--steps", 1, "--eval.every", 0, "--rollout.compile", "false"]
    pretend(150)
    assert "checkpointing" not in train(*flags, "--out", "short")[1]
    rows = [{"question": f"{i}?" + " word" * 30 * (i == 7), "answer": 1} for i in range(15)]
    write_rows(Path("rows.jsonl"), rows)
    flags += ["--task.holdout", 0]
    pretend(1000)
    train(*flags, "--out", "roomy")
    assert not recomputed
    pretend(150)
    assert "Activation checkpointing is on" in train(*flags)[1]
    assert recomputed
    assert json.loads((RUN / "run.json").read_text())["resolved"]["optim.activation_checkpointing"]
    assert contents(RUN)[1] == contents(Path("roomy"))[1]


def test_train_refuses_what_cannot_fit_before_loading_and_each_way_out_is_taken(train, pretend):
    pretend(40)
    flags = ["--steps", 0, "--eval.every", 0, "--rollout.compile", "false"]
    _, err = train(*flags, expect=2)
    assert "Loading" not in err
    assert not RUN.exists()
    fixes = re.search(r"It would fit with (.*)\.", " ".join(err.split()))[1].split("; or with ")
    assert "--lora.rank 16" in fixes
    train(*flags, *shlex.split(fixes[-1]))


def test_a_4_bit_checkpoint_under_an_adapter_is_planned_in_4_bits(four_b):
    def resident(settings):
        size = read_size(four_b, trusted=False)
        return resolve_device_config(load_config(None, settings), size, 256).memory.resident_bytes

    dense, rounded = resident({"lora.rank": 8}), resident({"lora.rank": 8, "lora.quantize": "nf4"})
    config = Qwen3Config.from_pretrained(four_b)
    config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    config.save_pretrained(four_b)
    assert resident({"lora.rank": 8}) == rounded < dense / 2


def planned_on(path, gigabytes, settings):
    config = load_config({"rollout.max_tokens": 8192}, settings)
    size = read_size(str(path), trusted=False, targets=config.lora.targets)
    return MemoryPlan(config, Card("GPU", gigabytes), size, "bf16", 1, 0, 0)


def test_a_mixture_is_planned_by_its_active_size_and_its_experts_in_4_bits(tmp_path):
    """Qwen3-30B-A3B, whose makers count 30.5 billion parameters, and 3.3 active."""
    sizes = {"num_hidden_layers": 48, "head_dim": 128, "hidden_size": 2048, "num_experts": 128}
    Qwen3MoeConfig(**sizes, moe_intermediate_size=768).save_pretrained(tmp_path)
    attention = {"lora.rank": 16, "lora.targets": ["q_proj", "v_proj"]}
    plan = planned_on(tmp_path, 80, attention)
    assert (plan.size.parameters, plan.size.active_parameters) == pytest.approx(
        (30.5e9, 3.3e9), rel=0.02
    )
    assert plan.weight_bytes == pytest.approx(2 * 30.5e9, rel=0.03)
    rounded = planned_on(tmp_path, 80, attention | {"lora.quantize": "nf4"})
    assert rounded.weight_bytes == pytest.approx(0.5625 * 29.9e9 + 2 * 0.62e9 + 1.3e9, rel=0.02)
    on_experts = planned_on(tmp_path, 80, {"lora.rank": 16}).weight_bytes - plan.weight_bytes
    adapted = 48 * 128 * 16 * (2 * (2048 + 1536) + 768 + 2048)  # Gate and up each have the rank.
    assert on_experts == pytest.approx(18 * adapted, rel=0.02)


def test_each_layers_heads_have_their_own_size(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    heads = {"head_dim": 8, "global_head_dim": 16, "num_key_value_heads": 2, "sliding_window": 5}
    AutoConfig.for_model("gemma4_text", **layers, **heads).save_pretrained(tmp_path)
    assert read_size(str(tmp_path), trusted=False).kv_elements(40) == 2 * 2 * (5 * 8 + 40 * 16)


def test_a_model_whose_decoder_is_its_head_has_no_routers(tmp_path):
    AutoConfig.for_model("modernbert-decoder").save_pretrained(tmp_path)
    assert read_size(str(tmp_path), trusted=False).router_loss is None


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "nemotron_h", "lfm2_moe", "gpt_oss"])
def test_a_sequences_cache_is_what_transformers_keeps(tmp_path, kind):
    """Its cache has a further position of each convolution, and one fewer of each window."""
    path = save_mixture(tmp_path, kind)
    size, held = read_size(path, trusted=False), {"keys": 0, "states": 0}
    for layer in stock_model(path)(torch.arange(40)[None], use_cache=True).past_key_values.layers:
        if (keys := getattr(layer, "keys", None)) is not None and keys.numel():
            held["keys"] += 2 * keys[0, :, 0].numel() * (keys.shape[2] + layer.is_sliding)
        for name, dropped in (("conv_states", 1), ("recurrent_states", 0)):
            states = (s for s in getattr(layer, name, {}).values() if s is not None)
            held["states"] += sum(state[..., dropped:].numel() for state in states)
    assert {"keys": size.kv_elements(40), "states": size.state_elements} == held
