"""What must hold on every device. `make gpu` runs these on a machine that has one."""

import pytest
import torch
from runs import RUN, column, gain
from test_parity import PROMPTS
from tiny import assert_like_stock, save_tiny

from ramet.kernels import attention
from ramet.model.files import load_policy
from ramet.records import Sampling

GPUS = torch.cuda.device_count()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not GPUS, reason="no GPU"))]


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss"])
@pytest.mark.parametrize("device", DEVICES)
def test_logprobs_and_gradients_equal_stock_on_the_cpu(tmp_path, device, kind):
    path = save_tiny(tmp_path, kind)
    policy = load_policy(path, torch.device(device))
    assert policy.fast
    assert_like_stock(policy, path, PROMPTS, Sampling(3, 12), pack_tokens=100, atol=1e-3, rows=5)


@pytest.mark.parametrize("device", DEVICES)
def test_mixed_precision_learns_and_resumes(train, device):
    flags = ["--device", device, "--precision", "bf16", "--eval.every", 0, "--checkpoint.every", 0]
    for steps in (10, 20):
        assert "fused attention" not in train(*flags, "--steps", steps)[1]
    assert gain(RUN) > 0.2
    assert 0 < max(column("train/logprob_gap")) < 0.1


@pytest.mark.skipif(GPUS < 2, reason="fewer than two GPUs")
@pytest.mark.parametrize("name", ["grpo", "ppo", "sdpo"])
def test_two_gpus_take_the_step_that_one_does(train, name):
    flags = ["--algorithm.name", name, "--algorithm.policy-weight", 0.9, "--precision", "fp32"]
    train(*flags, "--cluster.workers", 2)
    train(*flags, "--out", "one")
    wanted = column("train/grad_norm", RUN.with_name("one"))[0]
    assert column("train/grad_norm")[0] == pytest.approx(wanted, rel=1e-3)


def test_a_fused_kernel_that_is_wrong_is_given_up_with_a_warning(train, monkeypatch):
    fused = attention.fused_attention
    monkeypatch.setattr(attention, "fused_attention", lambda *arguments: 1.1 * fused(*arguments))
    assert "fused attention cannot be used here" in train("--steps", 1)[1]
    assert column("train/logprob_gap")[0] < 1e-5


@pytest.mark.parametrize("device", DEVICES)
def test_large_keys_keep_their_attention_scores_in_bf16(device):
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, size, 16).to(device) for size in (3, 9, 9))
    query, key, value = query.bfloat16(), (key + 100).bfloat16(), value.bfloat16()
    layer = attention.Layer(0.25, None, 1e6, None)  # A cap takes the CPU off its fused kernel.
    found, _ = attention.attention_part(layer, query, key, value, torch.zeros(9, device=device))
    wanted = (0.25 * query.double() @ key.double().mT).softmax(-1) @ value.double()
    torch.testing.assert_close(found.double(), wanted, atol=0.02, rtol=0)
