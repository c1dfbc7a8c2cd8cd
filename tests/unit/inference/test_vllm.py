"""A vLLM that is missing, unsuitable or chosen. tests/with_vllm tests a real one."""

import json
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers.runs import RUN
from helpers.tiny import save_tiny, shaken

from ramet.config.engines import ENGINES
from ramet.errors import EngineError
from ramet.inference.transformers import TransformersEngine
from ramet.launch import local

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


@pytest.fixture
def installed(monkeypatch):
    """As if vLLM were installed. `faults` says how it fails, and `started` counts its starts."""
    state = SimpleNamespace(faults=[], started=0)

    def open_external(policy, model, limits, detokenize):
        state.started += 1
        if "start" in state.faults:
            raise EngineError("vLLM cannot run it", "Choose another rollout.engine.")
        if "weights" in state.faults:
            policy = policy.frozen_copy()
            shaken(policy)
        engine = TransformersEngine(policy, limits, detokenize)
        engine.name = "vllm"
        return nullcontext(engine)

    monkeypatch.setattr(local, "find_spec", lambda name: True)
    monkeypatch.setattr(local, "check_external", lambda *_: None)
    monkeypatch.setattr(local, "open_external", open_external)
    return state


def engine_of(run):
    return json.loads(Path(run, "run.json").read_text())["resolved"]["rollout.engine"]


def test_auto_takes_it_only_in_place_of_generate(train, installed, tmp_path):
    flags = ["--steps", 1, "--eval.every", 0]
    train(*flags, "--out", "fast")
    assert (engine_of("fast"), installed.started) == ("native", 0)
    _, err = train(*flags, "--model", save_tiny(tmp_path / "bloom", "bloom"))
    assert (engine_of(RUN), installed.started, err.count("Loading")) == ("vllm", 1, 1)
    train(*flags, "--model", tmp_path / "bloom", "--steps", 2)
    assert (engine_of(RUN), installed.started) == ("vllm", 2)


def test_a_run_that_has_lost_it_resumes_on_the_native_engine(train, installed, monkeypatch):
    monkeypatch.setitem(ENGINES, "vllm", replace(ENGINES["vllm"], package="torch"))
    train("--steps", 1, "--eval.every", 0, "--rollout.engine", "vllm")
    installed.faults.append("start")
    train("--steps", 2, "--eval.every", 0, "--rollout.engine", "auto")
    assert engine_of(RUN) == "native"


@pytest.mark.parametrize("fault", ["start", "weights"])
def test_auto_falls_back_and_a_resume_keeps_its_engine(train, installed, tmp_path, fault):
    flags = ["--model", save_tiny(tmp_path / "bloom", "bloom"), "--eval.every", 0]
    installed.faults.append(fault)
    train(*flags, "--steps", 1)
    assert (engine_of(RUN), installed.started) == ("transformers", 1)
    installed.faults.clear()
    train(*flags, "--steps", 2)
    assert (engine_of(RUN), installed.started) == ("transformers", 1)
