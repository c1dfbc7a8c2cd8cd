"""A model from scratch, and the studies that start from one."""

from pathlib import Path

import pytest
from helpers.tiny import read_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import ramet
from ramet.config.load import STUDIES, recipe_names
from ramet.models.loading import locate
from ramet.studies.spec import read_study

NAMES = [name for name in recipe_names(STUDIES) if name.startswith("testbed")]
SMALL = {"model": "scratch:1x32", "task.options.count": 200, "warmstart.steps": 2}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")


def test_a_model_from_scratch_is_the_same_each_time_reads_any_text_and_exports(tmp_path):
    Path("scratch").mkdir()  # It is not taken for the model's folder.
    ramet.train(ramet.load_config("testbed_model", SMALL | {"out": "first"}))
    Path(locate("scratch:1x32")).rename("old")
    assert Path(locate("scratch:1x32")).is_relative_to(tmp_path)
    ramet.train(ramet.load_config("testbed_model", SMALL | {"out": "second"}))
    weights = [Path(name, "model/model.safetensors").read_bytes() for name in ("first", "second")]
    assert weights[0] == weights[1]
    ramet.export("first", "exported", step=0)
    assert AutoModelForCausalLM.from_pretrained("exported").config.hidden_size == 32
    assert "base_model:" not in Path("exported/README.md").read_text()
    tokenizer, text = AutoTokenizer.from_pretrained("exported"), " 3 \u00d7 4\n\u65e5\u672c ,"
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("size", ["", "4", "4x100", "0x64", "2x64x2", "999x1024", "../2x64"])
def test_a_size_that_cannot_be_is_refused(size):
    with pytest.raises(ramet.UsageError, match="scratch:LAYERSxWIDTH"):
        locate(f"scratch:{size}")


def test_every_study_has_what_it_reads_among_its_requirements_and_passes_the_checks(command):
    for name in ("testbed_model", "testbed_model_no_hints"):
        ramet.train(ramet.load_config(name, SMALL))
    ramet.train(ramet.load_config("testbed_teacher", {"warmstart.steps": 1, "eval.every": 0}))
    for name in NAMES:
        study = read_study(name, {} if "turns" in name else {"task.options.count": 400}, [1])
        made = {f"{config.out}/model" for config in study.requires.values()}
        for config in study.arms.values():
            read = {config.model, config.teacher.model} - {"ema"}
            assert {str(Path(model).relative_to(Path.cwd())) for model in read} <= made
        Path(f"{name}.toml").write_text(study.to_toml())
        code, _, err = command("study", f"{name}.toml", "--prepare")
        assert code == 0, err
        assert "has no effect" not in err


def test_the_mix_trains_and_evaluates_both_its_tasks(command):
    small = ["--model", "scratch:1x32", "--steps", 1, "--eval.problems", 2, "--rollout.samples", 2]
    code, _, err = command("train", "mix", *small, "--out", "run")
    assert (code, "has no effect" in err) == (0, False), err
    rows = read_rows(Path("run/rollouts/train-1.jsonl"))
    assert {(row["task"], len(row["turn_rewards"])) for row in rows} == {("words", 1), ("turns", 6)}
