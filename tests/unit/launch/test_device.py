"""What the settings that depend on the machine resolve to."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers.runs import RUN, column

from ramet import UsageError, load_config
from ramet.kernels import cpu
from ramet.launch import device
from ramet.launch.device import resolve_device_config
from ramet.models.size import ModelSize

onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


SMALL = ModelSize(135_000_000, 576, 49_152)


QWEN = ModelSize(1_540_000_000, 1536, 151_936)


def placed(monkeypatch, features, *arguments, **settings):
    monkeypatch.setattr(cpu, "features", lambda: features)
    return resolve_device_config(
        load_config(None, {"device": "cpu", **settings}), SMALL, *arguments
    )


@onednn
def test_kernels_follow_the_processor_unless_they_are_set(monkeypatch):
    def chosen(features, **settings):
        return placed(monkeypatch, features, **{"precision": "fp32"} | settings).kernels

    assert chosen({"avx2": True}) == "blas"
    assert chosen({"avx512_bf16": True}) == "blas"
    assert chosen({"avx512_bf16": True}, precision="bf16") == "onednn"
    assert chosen({"sse4a": True}) == "onednn"
    assert chosen({"sse4a": True}, kernels="blas") == "blas"


@onednn
@pytest.mark.parametrize(("speedup", "wanted"), [(1.2, "fp32"), (2.0, "bf16")])
def test_auto_takes_bf16_only_where_it_is_timed_faster(monkeypatch, speedup, wanted):
    assert device.bf16_speedup(32) > 0
    monkeypatch.setattr(device, "bf16_speedup", lambda width: speedup)
    assert placed(monkeypatch, {"amx_bf16": True}).precision == wanted
    assert placed(monkeypatch, {"avx2": True}).precision == "fp32"


@onednn
def test_a_resume_keeps_its_choices_on_the_same_kind_of_device(monkeypatch):
    monkeypatch.setattr(device, "bf16_speedup", lambda width: 9)
    features, tokens = {"avx2": True, "amx_bf16": True}, 10**9
    fresh = placed(monkeypatch, features, tokens).choices()
    assert fresh == {
        "device": "cpu",
        "precision": "bf16",
        "kernels": "onednn",
        "rollout.compile": True,
        "optim.activation_checkpointing": False,
    }
    earlier = {"device": "cpu", "precision": "fp32", "kernels": "blas", "rollout.compile": False}
    earlier["optim.activation_checkpointing"] = True
    kept = placed(monkeypatch, features, tokens, 1, earlier).choices()
    assert kept == earlier
    relocate = placed(monkeypatch, features, tokens, 1, earlier | {"device": "cuda:0"})
    assert relocate.choices() == fresh


@onednn
def test_a_resume_keeps_the_kernels_that_the_run_began_with(train, monkeypatch):
    for steps, amd in [(1, True), (2, False)]:
        monkeypatch.setattr(cpu, "features", lambda amd=amd: {"sse4a": amd})
        train("--steps", steps)
        assert json.loads((RUN / "run.json").read_text())["resolved"]["kernels"] == "onednn"


@pytest.mark.parametrize(
    ("gigabytes", "rank", "pack_tokens", "rows"),
    [(85, 0, 8192, 1024), (24, 16, 4096, 512), (8, 16, 512, 128)],
)
def test_packs_and_rows_follow_the_cards_memory(monkeypatch, gigabytes, rank, pack_tokens, rows):
    card = SimpleNamespace(total_memory=gigabytes * 10**9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    fitted = resolve_device_config(load_config(None, {"lora.rank": rank}), QWEN, 10**6)
    assert (fitted.precision, fitted.compile) == ("bf16", True)
    assert (fitted.memory.limits.pack_tokens, fitted.memory.limits.max_rows) == (pack_tokens, rows)


def test_without_a_compiler_a_run_is_eager_and_says_so(train, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no C++ compiler, so the model runs eagerly" in train("--rollout.compile", "true")[1]
    resolved = json.loads((RUN / "run.json").read_text())["resolved"]
    assert resolved["rollout.compile"] is False


def test_a_run_that_named_the_cpp_kernels_resumes_on_a_library(train):
    train("--steps", 1, "--kernels", "blas")
    for file in (RUN / "run.json", RUN / "config.toml"):
        file.write_text(file.read_text().replace('"blas"', '"cpp"'))
    train("--steps", 2, "--kernels", "cpp")
    assert json.loads((RUN / "run.json").read_text())["resolved"]["kernels"] in ("blas", "onednn")
    assert len(column("train/reward")) == 2


@pytest.mark.parametrize("related", ["study", "donor"])
def test_runs_that_are_compared_share_the_precision_that_a_timing_chose(
    train, monkeypatch, related
):
    first, second = Path("study/a/seed-1"), Path("study/b/seed-1")
    monkeypatch.setattr(device, "_fastest_precision", lambda *_: "bf16")
    train("--out", first, "--steps", 0, "--warmstart.steps", 1)
    monkeypatch.setattr(device, "_fastest_precision", lambda *_: "fp32")
    if related == "study":
        Path("study/study.json").write_text("{}")
    reuse = ["--warmstart.reuse", first] * (related == "donor")
    train("--out", second, "--steps", 1, "--warmstart.steps", 1, *reuse)
    assert json.loads((second / "run.json").read_text())["resolved"]["precision"] == "bf16"


def test_a_gpu_whose_driver_is_too_old_and_mps_are_not_taken(train, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert placed(monkeypatch, {}, device="auto").device.type == "cpu"
    assert "Update the driver" in caplog.text
    assert "Update the driver" in train("--device", "cuda", "--cluster.workers", 2, expect=2)[1]


@pytest.mark.parametrize(
    ("capability", "ptx", "advice"),
    [
        ((7, 0), [], "an older"),
        ((8, 9), [], ""),
        ((12, 0), [], "a newer"),
        ((12, 0), ["compute_90"], ""),
    ],
)
def test_a_card_that_torch_has_no_code_for_is_named(monkeypatch, caplog, capability, ptx, advice):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", *ptx])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla V100")
    assert device._device("auto").type == ("cpu" if advice else "cuda")
    if advice:
        assert "This run is on the CPU" in caplog.text
        with pytest.raises(
            UsageError, match=f"no code for the Tesla V100.*torch for {advice} CUDA"
        ):
            device._device("cuda")
