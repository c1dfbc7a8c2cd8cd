"""A vLLM that is missing or unsuitable. tests/with_vllm has the tests of a real one."""

import os
import sys
from pathlib import Path

import pytest
from helpers.runs import RUN

VLLM = ["--rollout.engine", "vllm"]
BUILDS = {
    "__version_tuple__, __version__ = (0, 9, 1), '0.9.1'": "vLLM 0.9.1 is too old",
    "raise ImportError('undefined symbol: _ZN3c10')": "cannot be imported (ImportError: undefined",
    "__version_tuple__ = (0, 35, 0)": "This run is on cpu, and vLLM is for cuda",
}


def test_a_missing_one_is_named_before_any_work(train, monkeypatch):
    monkeypatch.setattr("ramet.errors.find_spec", lambda name: None)
    assert 'pip install ".[vllm]"' in train(*VLLM, "--model", "./absent", expect=2)[1]


@pytest.mark.parametrize(("code", "message"), BUILDS.items())
def test_an_unsuitable_one_is_refused_before_the_model_loads(train, monkeypatch, code, message):
    Path("site/vllm").mkdir(parents=True)
    Path("site/vllm/__init__.py").write_text(code)
    Path("site/vllm/platforms.py").write_text("class current_platform: device_type = 'cuda'")
    monkeypatch.syspath_prepend("site")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    try:
        _, err = train(*VLLM, "--device", "cpu", expect=2)
    finally:
        for name in ("vllm", "vllm.platforms"):
            sys.modules.pop(name, None)
    assert message in err
    assert "Loading" not in err
    assert not RUN.exists()


def test_tensor_parallelism_needs_vllm_in_rollout_workers(train):
    assert "cluster.mode" in train(*VLLM, "--rollout.tensor-parallel", 2, expect=2)[1]
    assert "vllm" in train("--rollout.tensor-parallel", 2, "--cluster.mode", "async", expect=2)[1]
