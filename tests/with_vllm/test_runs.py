"""Whole runs in which a real vLLM generates. `make test-vllm` runs these."""

import json
from pathlib import Path

import pytest
import torch
from helpers.contract import WIDE_HEADS
from helpers.experts import MIXTURES, save_mixture
from helpers.pictures import FAMILIES as VLMS
from helpers.pictures import noise, save_vlm
from helpers.quantized import save_fp8, save_wrapper
from helpers.runs import RUN, assert_all_end, assert_loopback_only, column, gain, running, wait_for
from helpers.tiny import VOCABULARY, make_tokenizer, read_rows, save_tiny, write_rows
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from ramet.metrics.health import GAPS

CPU = not torch.cuda.is_available()
TINY = WIDE_HEADS | {"initializer_range": 0.1}


def flags(kind="llama", **changes):
    model = save_tiny(Path("wide").absolute(), kind, **TINY | changes)
    arguments = ["--model", model, "--rollout.engine", "vllm", "--rollout.cache-gb", 0.1]
    return [*arguments, "--rollout.temperature", 0.7, "--precision", "fp32", "--optim.lr", 3e-3]


def test_it_learns_resumes_and_is_evaluated(train, command):
    for steps in (10, 20):
        train(*flags(tie_word_embeddings=True), "--steps", steps, "--eval.every", 10)
    assert gain(RUN) > 0.2
    assert max(column("train/logprob_gap")) < 1e-3
    assert json.loads((RUN / "run.json").read_text())["resolved"]["rollout.engine"] == "vllm"
    assert command("eval", "run", "--out", "again")[0] == 0
    again = read_rows(Path("again/rollouts/eval-0.jsonl"))
    assert again == read_rows(RUN / "rollouts" / "eval-20.jsonl")


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("qwen2", ["--lora.rank", 4, "--optim.lr", 0.02]),
        ("qwen3", ["--lora.rank", 4, "--lora.quantize", "nf4", "--optim.lr", 0.02]),
        ("llama", ["--algorithm.name", "ppo", "--warmstart.steps", 2]),
        ("gpt2", []),
        (
            "llama",
            [
                "--task.environment",
                "guess",
                "--task.prompt",
                "auto",
                "--rollout.max-turn-tokens",
                2,
            ],
        ),
    ],
)
def test_it_follows_the_learner(train, kind, more):
    full = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
    changes = {"qwen2": full, "gpt2": {"head_dim": None}}.get(kind, {})
    train(*flags(kind, **changes), *more)
    assert column("train/grad_norm")[0] > 0
    assert max(column("train/logprob_gap")) < 1e-3


def test_a_tied_head_that_is_stored_too_follows_the_learner(train):
    """As in Qwen3's small models."""
    arguments, file = flags(tie_word_embeddings=True), Path("wide/model.safetensors")
    weights = load_file(file)
    head = {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}
    save_file(weights | head, file, {"format": "pt"})
    train(*arguments)
    assert max(column("train/logprob_gap")) < 1e-3


def test_a_vllm_that_has_missed_a_weight_is_refused(train, monkeypatch):
    from ramet.inference import vllm

    every = vllm.checkpoint_weights
    monkeypatch.setattr(
        vllm,
        "checkpoint_weights",
        lambda *given: (pair for pair in every(*given) if "1.mlp.down" not in pair[0]),
    )
    assert "so it runs another model" in train(*flags(), expect=2)[1]
    assert not RUN.exists()


def test_check_tries_it(train, command):
    code, out, err = command("check", "my.toml", *flags())
    assert code == 0, err + out
    assert "Starting vLLM" in err


ASYNC = ["--cluster.mode", "async", "--cluster.staleness", 0]


@pytest.mark.parametrize(
    ("devices", "more"),
    [
        pytest.param(2, ["--cluster.workers", 2, "--lora.rank", 4], id="two ranks"),
        pytest.param(3, [*ASYNC, "--cluster.workers", 2], id="ray"),
        pytest.param(3, [*ASYNC, "--rollout.tensor-parallel", 2], id="tensor parallel"),
    ],
)
def test_other_processes_follow_the_learner(train, devices, more):
    if not CPU and torch.cuda.device_count() < devices:
        pytest.skip(f"fewer than {devices} GPUs")
    with running("train", "my.toml", *flags(), *more, "--steps", 6) as run:
        wait_for(run, RUN / "rollouts" / "train-1.jsonl", seconds=600)
        family = [run, *run.children(recursive=True)]
        assert_loopback_only(family)
        assert run.wait(300) == 0, Path("output").read_text()
        assert_all_end(family)
    assert column("train/grad_norm")[0] > 0
    assert max(column("train/logprob_gap")) < 1e-3


@pytest.mark.parametrize("wrapped", [False, True])
def test_it_is_sent_an_fp8_model_dequantised_and_without_a_wrapper(train, tmp_path, wrapped):
    usual = flags()
    source = save_wrapper("both", **TINY | {"hidden_size": 32}) if wrapped else "wide"
    train(*usual, "--model", save_fp8(source, tmp_path)[0], "--steps", 2)
    assert column("train/grad_norm")[0] > 0
    assert max(column("train/logprob_gap")) < 1e-3


LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
CONV = {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 128}
"""Published configs have these, which only vLLM reads."""
ALL_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
"""Every token goes to every expert, so that rounding changes no choice."""


def save_with_images(path, kind, text_kind, **changes):
    text = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_attention_heads": 4}
    text |= {"num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    text |= {"model_type": text_kind, "max_position_embeddings": 512, **TINY, **changes}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "depth": 1}
    vision |= {"num_attention_heads": 2, "num_heads": 2, "out_hidden_size": 128}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    return str(path)


FAMILIES = {
    "qwen3_moe": lambda path: save_mixture(path, **TINY | ALL_EXPERTS),
    "lfm2": lambda path: save_tiny(path, "lfm2", **TINY | CONV),
    "lfm2_moe": lambda path: save_mixture(path, "lfm2_moe", **TINY | CONV | ALL_EXPERTS),
    "nemotron_h": lambda path: save_mixture(
        path, "nemotron_h", **TINY | ALL_EXPERTS, mamba_head_dim=32, ssm_state_size=32
    ),
    "nemotron_h_dense": lambda path: save_mixture(
        path,
        "nemotron_h",
        **TINY,
        layers_block_type=["mamba", "attention", "mlp"],
        mamba_head_dim=32,
        ssm_state_size=32,
    ),
    "gpt_oss": lambda path: save_mixture(path, "gpt_oss", **TINY, num_experts_per_tok=4),
    "qwen3_5": lambda path: save_with_images(path, "qwen3_5", "qwen3_5_text", **LINEAR),
    "qwen3_5_moe": lambda path: save_with_images(
        path,
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        **MIXTURES["qwen3_5_moe_text"] | LINEAR | ALL_EXPERTS,
    ),
    "gemma3": lambda path: save_with_images(path, "gemma3", "gemma3_text"),
    "gemma4": lambda path: save_with_images(
        path, "gemma4", "gemma4_text", global_head_dim=32, vocab_size_per_layer_input=VOCABULARY
    ),
    "mistral3": lambda path: save_with_images(path, "mistral3", "ministral3"),
}


@pytest.mark.parametrize(
    ("family", "rank"), [*((family, 0) for family in FAMILIES), ("qwen3_moe", 4)]
)
def test_it_serves_hybrids_experts_and_models_that_also_read_images(train, family, rank):
    if CPU and family == "nemotron_h":
        pytest.skip("vLLM's CPU build has only gated experts")
    model = FAMILIES[family](Path("family").absolute())
    more = ["--precision", "bf16", "--steps", 3, "--eval.every", 0, "--lora.rank", rank]
    train(*flags(), "--model", model, *more)
    assert column("train/grad_norm")[0] > 0
    assert max(column("train/logprob_gap")) < GAPS["bf16"]


@pytest.mark.parametrize(
    ("kind", "sizes", "engine"),
    [("bloom", {}, "vllm"), ("codegen", {"rotary_dim": 8}, "transformers")],
)
def test_auto_takes_it_where_it_can_stand_in_for_generate(train, kind, sizes, engine):
    train(*flags(kind, **sizes), "--rollout.engine", "auto", "--steps", 2, "--eval.every", 0)
    assert json.loads((RUN / "run.json").read_text())["resolved"]["rollout.engine"] == engine
    assert max(column("train/logprob_gap")) < 1e-3


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_partial_rollouts_go_on_under_new_weights(train, mode):
    if not CPU and mode == "async" and torch.cuda.device_count() < 2:
        pytest.skip("fewer than 2 GPUs")
    uneven = flags(generation={"eos_token_id": [0, *range(200, 240)]})
    train(*uneven, "--rollout.partial=true", "--rollout.max-tokens", 24, "--cluster.mode", mode)
    assert 0 < max(column("train/staleness")) <= 2
    assert min(column("train/grad_norm")) > 0
    assert column("train/logprob_gap")[0] < 1e-3
    if mode == "sync":
        state = json.loads((RUN / "checkpoints" / "step-2" / "state.json").read_text())
        replies = [
            r for group in state["carried"].values() for log in group["replies"] for r in log
        ]
        assert any(reply["token_ids"] and not reply["is_finished"] for reply in replies)


@pytest.mark.parametrize("family", VLMS)
def test_it_is_given_pictures(train, family):
    for i in range(15):
        noise(i).save(f"{i}.png")
    rows = [{"question": "So?", "answer": 1, "images": [f"{i}.png", "0.png"]} for i in range(15)]
    write_rows(Path("rows.jsonl"), rows)
    sizes = {"qwen3_5": LINEAR, "gemma3": {"sliding_window": 24}}  # A window holds a whole picture.
    model = save_vlm(Path("vlm").absolute(), family, **TINY | sizes.get(family, {}))
    precision = "bf16" if family == "qwen3_5" else "fp32"
    more = ["--steps", 3, "--eval.every", 0, "--vision.tower", "trained", "--precision", precision]
    if CPU and family == "gemma3":
        assert "see its later ones" in train(*flags(), "--model", model, *more, expect=2)[1]
        return
    train(*flags(), "--model", model, *more)
    assert column("train/grad_norm")[0] > 0
    assert max(column("train/logprob_gap")) < GAPS[precision]
