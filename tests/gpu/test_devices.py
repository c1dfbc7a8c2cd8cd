"""What must hold on every device. `make gpu` runs these on a machine that has one."""

import pytest
import torch
from helpers import paged_cases, top_p_cases
from helpers.runs import RUN, column, gain
from helpers.tiny import (
    CPU,
    NEVER,
    OVERLAPPING_PROMPTS,
    assert_like_stock,
    naive_logprobs,
    run_engine,
    save_tiny,
    stock_model,
    token_ids,
)

from ramet.inference.base import Limits
from ramet.inference.build import build_engine
from ramet.inference.offload import Offloader
from ramet.kernels import attention, tree
from ramet.models.attention import TiledBackend, Tree
from ramet.models.device import autocast, use_device
from ramet.models.loading import load_policy
from ramet.models.verify import enable_compiling
from ramet.types import Example, GroupSampling

GPUS = torch.cuda.device_count()
CUDA = torch.device("cuda", 0)
needs_gpu = pytest.mark.skipif(not GPUS, reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss", "nemotron_h"])
@pytest.mark.parametrize("device", DEVICES)
def test_logprobs_and_gradients_equal_stock_on_the_cpu(tmp_path, device, kind):
    path = save_tiny(tmp_path, kind)
    policy = load_policy(path, torch.device(device))
    assert policy.fast
    assert (policy.kernels.paged == "triton") == (device == "cuda")
    assert_like_stock(
        policy, path, OVERLAPPING_PROMPTS, GroupSampling(3, 12), pack_tokens=100, atol=1e-3, rows=5
    )


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_triton_attention_equals_a_naive_one(dtype):
    for case in paged_cases.CASES:
        paged_cases.check("triton", case, dtype, CUDA)


@needs_gpu
def test_triton_attention_reads_an_fp8_cache():
    if torch.cuda.get_device_capability(CUDA) < (8, 9):
        pytest.skip("this GPU has no fp8")
    paged_cases.check("triton", "all", torch.bfloat16, CUDA, fp8=True)


@needs_gpu
def test_tritons_top_p_keeps_what_a_sort_keeps():
    top_p_cases.check(CUDA)


@needs_gpu
def test_offloading_frees_the_card_and_changes_nothing(llama):
    weights = torch.arange(2**24, device=CUDA)
    offloader = Offloader(lambda: [weights], load_policy(llama, CUDA), lambda: 10**9)
    before = torch.cuda.memory_allocated(CUDA)
    offloader.offload()
    assert before - torch.cuda.memory_allocated(CUDA) >= 8 * 2**24
    offloader.restore()
    assert torch.equal(weights, torch.arange(2**24, device=CUDA))


@needs_gpu
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_5_text"])
def test_cuda_graphs_give_eagers_tokens_through_an_update(tmp_path, caplog, kind):
    """The first has a sliding layer, which keeps only its window in responses this long."""
    path, limits = save_tiny(tmp_path, kind), Limits(24, 10**8, 64)
    sampling = GroupSampling(8, 64, 0.6, top_p=0.9)
    policy = load_policy(path, CUDA)
    graphed = build_engine(policy.frozen_copy(), limits, None, compiles=True)
    eager = build_engine(policy.frozen_copy(), limits, None)
    eager.reads_late = False
    assert graphed.runner.graphs is not None, caplog.text
    assert graphed.runner.model.compiled, caplog.text
    for version in range(3):
        actual, wanted = (run_engine(e, OVERLAPPING_PROMPTS, sampling) for e in (graphed, eager))
        assert token_ids(actual) == token_ids(wanted)
        changed = [(name, weight * 1.1) for name, weight in eager.policy.weights().items()]
        graphed.sleep() if version else graphed.free()
        for engine in (graphed, eager):
            engine.update_weights(changed)


@needs_gpu
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_5_text"])
def test_the_compiled_update_in_bf16_follows_stock(tmp_path, caplog, kind):
    use_device(CUDA)
    path = save_tiny(tmp_path, kind)
    policy = load_policy(path, CUDA, dtype=torch.bfloat16)
    assert policy.kernels.packs == "varlen", caplog.text
    assert enable_compiling(policy, torch.bfloat16) is None
    engine = build_engine(load_policy(path, CPU), Limits(64, 10**8, 64), None)
    groups = token_ids(run_engine(engine, OVERLAPPING_PROMPTS, GroupSampling(4, 20), ends=NEVER))
    pairs = [
        (tuple(p), tokens)
        for p, group in zip(OVERLAPPING_PROMPTS, groups, strict=True)
        for tokens in group
    ]
    for pack in policy.packs([Example(*pair) for pair in pairs], 200):
        with autocast(CUDA, torch.bfloat16):
            logprobs = policy(pack).logprobs
        logprobs.sum().backward()
    stock = stock_model(path)
    torch.cat(naive_logprobs(stock, pairs)).sum().backward()
    actual, wanted = (
        torch.cat([p.grad.cpu().flatten() for p in m.parameters()]) for m in (policy, stock)
    )
    assert (actual - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", DEVICES)
def test_mixed_precision_learns_and_resumes(train, device, precision):
    flags = [
        "--device",
        device,
        "--precision",
        precision,
        "--eval.every",
        0,
        "--checkpoint.every",
        0,
    ]
    for steps in (10, 20):
        assert "Falling back" not in train(*flags, "--steps", steps)[1]
    assert gain(RUN) > 0.2
    assert 0 < max(column("train/logprob_gap")) < 0.1


@needs_gpu
@pytest.mark.parametrize(
    "flags",
    [["--lora.rank", 4, "--lora.quantize", "nf4"], ["--optim.states", "8bit"]],
    ids=["nf4", "8bit"],
)
def test_bitsandbytes_learns_and_resumes(train, tmp_path, flags):
    pytest.importorskip("bitsandbytes")
    model = save_tiny(tmp_path / "wide", "qwen2", hidden_size=64, intermediate_size=128)
    flags = [*flags, "--model", model, "--rollout.samples", 8, "--eval.every", 0]
    for steps in (10, 20):
        assert "Falling back" not in train(*flags, "--steps", steps)[1]
    assert gain(RUN) > 0.2
    assert max(column("train/logprob_gap")) < 0.1


@pytest.mark.skipif(GPUS < 2, reason="fewer than two GPUs")
@pytest.mark.parametrize("name", ["grpo", "ppo", "sdpo"])
def test_two_gpus_take_the_step_that_one_does(train, name):
    flags = ["--algorithm.name", name, "--algorithm.policy-weight", 0.9, "--precision", "fp32"]
    train(*flags, "--cluster.workers", 2)
    train(*flags, "--out", "one")
    wanted = column("train/grad_norm", RUN.with_name("one"))[0]
    assert column("train/grad_norm")[0] == pytest.approx(wanted, rel=1e-3)


def test_a_kernel_that_is_wrong_is_given_up_with_a_warning(train, monkeypatch):
    weights = tree.attention_weights
    monkeypatch.setattr(tree, "attention_weights", lambda *arguments: 1.1 * weights(*arguments))
    _, err = train("--steps", 1, "--kernels", "blas", "--device", "cpu")
    assert "a packed forward pass does not give the stock model's logits" in err
    assert column("train/logprob_gap")[0] < 1e-5


@pytest.mark.parametrize("device", DEVICES)
def test_large_keys_keep_their_attention_scores_in_bf16(device):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 9, 1, 16).to(device)
    query, key, value = query.bfloat16(), (key + 100).bfloat16(), value.bfloat16()
    backend = TiledBackend(Tree([tuple(range(9))]), torch.device(device))
    actual = backend.attend(attention.Layer(0.25), query, key, value)[-1]
    wanted = (0.25 * query[-1].double() @ key[:, 0].double().T).softmax(-1) @ value[:, 0].double()
    torch.testing.assert_close(actual.double(), wanted, atol=0.02, rtol=0)
