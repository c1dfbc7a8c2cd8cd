"""Pushing a model, to a stand-in for the Hub."""

from pathlib import Path

import pytest
import torch
from helpers.hub import download, serving_hub
from helpers.runs import RUN
from helpers.tiny import stock_model

import ramet
from ramet.trl import GRPOConfig, GRPOTrainer

IDS = torch.tensor([[5, 6, 7]])


@pytest.fixture
def hub(monkeypatch):
    with serving_hub(monkeypatch) as server:
        yield server


@pytest.fixture
def make(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def trainer(**arguments):
        args = GRPOConfig("out", max_steps=1, max_completion_length=4, **arguments)
        return GRPOTrainer(llama, lambda completions, **_: [0, 1] * 4, args, [{"prompt": "Hi"}])

    return trainer


def test_only_a_model_that_loads_anywhere_is_pushed_and_it_is_private(train, command, hub, llama):
    train("--lora.rank", 2, "--steps", 1)
    code, _, err = command("export", RUN, "--push-to-hub", "mine")
    assert (code, f"{hub.url}/tester/mine" in err) == (0, True), err
    repo = hub.repos["tester/mine"]
    assert repo.private
    repo.files |= {"adapter_config.json": b"{}", "notes.txt": b"Mine."}
    assert command("export", RUN, "--push-to-hub", "tester/mine", "--out", "kept")[0] == 0
    assert {name.partition(".")[0] for name in repo.files} == {
        *("README", "chat_template", "config", "generation_config", "lineage", "model", "notes"),
        *("tokenizer", "tokenizer_config"),
    }
    assert b"folder = 'tester/mine'" in repo.files["README.md"]
    for folder in (Path.cwd(), Path(llama).parent):
        assert not any(bytes(folder) in content for content in repo.files.values())
    pushed = stock_model(download(repo, Path("downloaded")))(IDS).logits
    torch.testing.assert_close(pushed, stock_model("kept")(IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(pushed, stock_model(llama)(IDS).logits, atol=0.01)


def test_a_push_keeps_other_models_and_notes_and_names_no_endpoint(
    train, command, hub, judge_server
):
    train("--steps", 1, *judge_server.flags, "--judge.rubric", "It has many letters.")
    code, _, err = command("export", RUN, "--push-to-hub", "mine")
    assert code == 0, err
    repo = hub.repos["tester/mine"]
    assert b"judge.rubric" in repo.files["README.md"]
    assert b"127.0.0.1" not in repo.files["README.md"]
    kept = {"model-v1/model-1-of-2.safetensors", "tokenizer.old/vocab.txt", "tokenizer_notes.md"}
    stale = {"model-1-of-2.safetensors", "tokenizer.model"}
    repo.files |= dict.fromkeys(kept | stale, b"Earlier.")
    assert command("export", RUN, "--push-to-hub", "mine")[0] == 0
    assert repo.files.keys() & (kept | stale) == kept


def test_a_mistake_is_refused_before_anything_is_written(train, command, hub, monkeypatch):
    def refusal(*flags):
        code, _, err = command("export", RUN, "--out", "kept", *flags)
        assert (code, Path("kept").exists()) == (2, False)
        return err

    train("--steps", 1)
    assert "Add --push-to-hub" in refusal("--public")
    assert "dtype is 'int4'" in refusal("--push-to-hub", "mine", "--dtype", "int4")
    assert "Check the name" in refusal("--push-to-hub", "not/a/name")
    assert not hub.repos
    assert command("export", RUN, "--push-to-hub", "open", "--public")[0] == 0
    assert "exists and is public" in refusal("--push-to-hub", "open")
    assert (hub.repos["tester/open"].private, hub.repos["tester/open"].commits) == (False, 1)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "token may write" in refusal("--push-to-hub", "mine")
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in refusal("--push-to-hub", "mine")


@pytest.mark.parametrize(("strategy", "commits"), [("every_save", 1), ("end", 0)])
def test_a_trainer_pushes_once_and_privately(make, hub, strategy, commits):
    trainer = make(push_to_hub=True, hub_strategy=strategy)
    trainer.train()
    repo = hub.repos["tester/out"]
    assert (repo.private, repo.commits) == (True, commits)
    trainer.save_model()
    assert repo.commits == 1


def test_a_trainer_asks_the_hub_before_training_and_outlives_a_failed_push(make, hub, capsys):
    with pytest.raises(ramet.UsageError, match="token may write"):
        make(push_to_hub=True, hub_token="hf_wrong").train()
    assert not Path("out/run-1").exists()
    hub.is_full = True
    trainer = make(push_to_hub=True, hub_private_repo=False)
    trainer.train()
    assert "The model is still in out/run-1" in capsys.readouterr().err
    with pytest.raises(ramet.UsageError, match="Nothing could be pushed"):
        trainer.save_model()
    assert Path("out/model.safetensors").exists()
    assert not hub.repos["tester/out"].private
