"""`ramet check --gpu`, and the same plan before a launch on Modal."""

import re
import shlex

import pytest
from transformers import Qwen2Config

from ramet.models.loading import read_size


@pytest.fixture
def seven_b(tmp_path):
    """Qwen2.5-7B's config, with no weights and no tokenizer."""
    Qwen2Config(
        vocab_size=152064,
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
    ).save_pretrained(tmp_path / "7b")
    return ["--model", tmp_path / "7b"]


def gigabytes(text, name):
    return float(re.search(rf"{name} +(?:about )?([\d.]+) GB", text)[1])


def test_the_size_is_read_from_the_config(seven_b):
    size = read_size(str(seven_b[1]), trusted=False)
    layer = 2 * 3584 * (3584 + 512) + 3 * 3584 * 18944
    assert (size.parameters, size.linear_parameters, size.attention) == (
        7_615_616_512,
        28 * layer,
        ((512, None),) * 28,
    )


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ([], 18 * 7.616),
        (["--optim.states", "8bit"], 12 * 7.616),
        (["--lora.rank", 16], 2 * 7.616 + 18 * 0.0404),
        (["--lora.rank", 16, "--lora.quantize", "nf4"], 0.5625 * 6.525 + 2 * 1.091 + 18 * 0.0404),
    ],
)
def test_the_weights_take_their_bytes_for_each_parameter(command, seven_b, flags, wanted):
    out = command("check", *seven_b, *flags, "--gpu", "B200")[1]
    assert gigabytes(out, "Weights") == pytest.approx(wanted, abs=0.1)


@pytest.mark.parametrize("gpu", ["L4", "12GB", "H100", "T4"])
def test_each_fix_that_is_offered_fits(command, seven_b, gpu):
    code, out, _ = command("check", *seven_b, "--gpu", gpu)
    assert code == 1
    fixes = re.search(r"It would fit with (.*)\.", " ".join(out.split()))[1].split("; or with ")
    assert any("--lora.rank" in fix for fix in fixes)
    for fix in fixes:
        assert command("check", *seven_b, "--gpu", gpu, *shlex.split(fix))[0] == 0, fix


@pytest.mark.parametrize("size", [24, 80])
def test_the_7b_recipes_fit_their_cards(command, seven_b, size):
    code, out, _ = command("check", f"lora_7b_{size}gb", *seven_b, "--gpu", f"{size}GB")
    assert code == 0
    assert gigabytes(out, "Memory") < 0.8 * size


def test_modal_refuses_a_run_that_cannot_fit_and_opens_its_plan_with_the_cost(command, seven_b):
    code, _, err = command("modal", "math", *seven_b, "--gpu", "L4", "--dry-run")
    assert (code, "L4 has 24" in err, "--lora.rank 16" in err) == (2, True, True)
    flags = ["--gpu", "L4:2", "--lora.rank", 16, "--lora.quantize", "nf4", "--max-hours", 3]
    code, out, _ = command("modal", "math", *seven_b, *flags, "--dry-run")
    assert (code, out.split()[0]) == (0, "Memory")
    opening = " ".join(out.splitlines()[:5])
    assert f"{(200 * 64 * 8 + 60_000) * 1024:,} tokens" in opening
    assert "60,000 to evaluate" in opening
    assert "6 GPU hours" in opening
    assert "bitsandbytes" in out
    assert len(out.splitlines()) < 50


def test_the_modal_image_has_vllm_when_it_is_asked_for(train, command):
    assert "vllm<" not in command("modal", "my.toml", "--dry-run")[1]
    assert "vllm<" in command("modal", "my.toml", "--dry-run", "--rollout.engine", "vllm")[1]


@pytest.mark.parametrize("gpu", ["L5", "L4:0", "0GB", "L4:two"])
def test_an_unknown_card_is_refused(command, seven_b, gpu):
    code, _, err = command("check", *seven_b, "--gpu", gpu)
    assert (code, "such as 24GB" in err) == (2, True)
