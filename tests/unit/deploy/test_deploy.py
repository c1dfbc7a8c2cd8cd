"""From a run, finished or not, to a model in use: export, eval, chat and show."""

import io
import json
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from helpers import TESTS
from helpers.runs import RUN, column
from helpers.tiny import read_rows, stock_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import ramet

IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture
def stopped(train):
    """Runs that a callback's failure has ended after step 3, with checkpoints of steps 2 and 3."""

    class Failing(ramet.Callback):
        def on_log(self, event):
            assert event.step < 3

    def run(settings=()):
        with pytest.raises(AssertionError):
            ramet.train(ramet.load_config("my.toml", dict(settings)), callbacks=[Failing()])

    return run


def test_any_checkpoint_is_exported_as_the_run_would_have_saved_it(stopped, train, command):
    settings = {"task.system": "Be <b>brief</b>.", "rollout.temperature": 0.9}
    stopped(settings)
    for steps, flags in {2: ["--step", 2], 3: []}.items():
        train(
            "--steps", steps, "--out", f"to-{steps}", *(f"--{k}={v}" for k, v in settings.items())
        )
        assert command("export", "run", "--out", f"at-{steps}", *flags)[0] == 0
        for file in ("model.safetensors", "chat_template.jinja", "generation_config.json"):
            assert (
                Path(f"at-{steps}", file).read_bytes()
                == Path(f"to-{steps}/model", file).read_bytes()
            )
    card, row = Path("at-2/README.md").read_text(), read_rows(RUN / "metrics.jsonl")[2]
    assert f"{row['eval/pass@1']:.3f} ({row['eval/pass_low@1']:.2f}" in card
    assert '\n    task.system = "Be <b>brief</b>."\n' in card
    assert str(Path.cwd().parent) not in card
    assert "was not evaluated" in Path("at-3/README.md").read_text()
    exec(re.search(r"(?s)```python\n(.*?)```", card)[1], {})
    assert "It has: step 2, step 3" in command("export", "run", "--out", "x", "--step", 1)[2]
    assert "already holds" in command("export", "run", "--out", "at-2")[2]
    assert "no best policy" in command("export", "run", "--out", "x", "--best")[2]


def test_an_adapter_is_exported_as_it_is_or_merged(stopped, train, llama):
    stopped({"lora.rank": 2})
    train("--lora.rank", 2, "--steps", 3, "--out", "whole")
    wanted = stock_model("whole/model")(IDS).logits
    assert (wanted - stock_model(llama)(IDS).logits).abs().max() > 0.1
    for run in ("run", "whole"):
        for merge in (False, True):
            out = ramet.export(run, f"{run}-{merge}", merge=merge)
            assert (out / "adapter_config.json").exists() != merge
            assert GenerationConfig.from_pretrained(out).max_new_tokens == 6
            torch.testing.assert_close(stock_model(out)(IDS).logits, wanted, atol=1e-4, rtol=0)
    half = ramet.export("run", "half", merge=True, dtype="bf16")
    assert {w.dtype for w in load_file(half / "model.safetensors").values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained(half).dtype == torch.bfloat16


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_a_stored_runs_checkpoint_is_exported(command, stored):
    shutil.copytree(TESTS / "compat" / "stored" / stored, ".", dirs_exist_ok=True)
    info = json.loads((RUN / "run.json").read_text())
    (RUN / "run.json").write_text(json.dumps(info | {"finished": False}))
    assert command("export", "run", "--out", "model")[0] == 0
    assert torch.equal(stock_model("model")(IDS).logits, stock_model(RUN / "model")(IDS).logits)
    templates = (AutoTokenizer.from_pretrained(p).chat_template for p in ("model", RUN / "model"))
    assert len(set(templates)) == 1
    assert GenerationConfig.from_pretrained("model") == GenerationConfig.from_pretrained(
        RUN / "model"
    )
    shutil.rmtree(RUN / "model")
    assert command("export", "run", "--out", "early")[0] == 0


@pytest.mark.parametrize("rank", [0, 2])
def test_a_checkpoint_is_evaluated_beside_the_base_with_a_paired_interval(stopped, command, rank):
    stopped({"lora.rank": rank, "task.holdout": 8, "task.threshold": 0.3})
    code, out, err = command("eval", "run", "--step", 2, "--base", "--out", "both")
    assert code == 0, err
    rates = []
    for ours, theirs in (("base", "eval-0"), ("eval-0", "eval-2")):
        rows = read_rows(Path(f"both/rollouts/{ours}.jsonl"))
        assert rows == read_rows(RUN / "rollouts" / f"{theirs}.jsonl")
        rates.append([fmean(row["correct"] for row in rows[i : i + 4]) for i in range(0, 32, 4)])
    changes = torch.tensor(rates[1]) - torch.tensor(rates[0])
    half = 1.96 * float(torch.cat([changes, torch.tensor([1, -1])]).std()) / 8**0.5
    [metrics] = read_rows(Path("both/metrics.jsonl"))
    scores = [metrics[f"change/pass{end}@1"] for end in ("_low", "", "_high")]
    assert changes.any()
    assert scores == pytest.approx([float(changes.mean()) + s * half for s in (-1, 0, 1)], abs=1e-4)
    assert f"{scores[1]:+.3f} ({scores[0]:+.2f} to {scores[2]:+.2f})" in out
    assert "checkpoint of step 3 is used" in command("eval", "run")[2]


@pytest.fixture
def chat(command, monkeypatch):
    def run(lines, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        code, out, err = command("chat", *arguments, "--eval.temperature", 0)
        assert code == 0, err
        return out, err

    return run


def test_chat_replies_as_stock_transformers_does_and_grades_what_it_can(stopped, chat):
    stopped({"optim.lr": 0.02})
    out = ramet.export("run", "model")
    tokenizer = AutoTokenizer.from_pretrained(out)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Why?"}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = stock_model(out).generate(**inputs, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    reply = tokenizer.decode(tokens).removesuffix("<eos>")
    assert reply.isprintable()
    for source in ("run", "model"):
        text = chat(["Why?"], source, "--eval.max-tokens", 6)[0]
        assert (text.partition("\n")[0], "reward" in text) == (reply, False)
    text = chat(["Why? => 7", '{"question": "Why?", "answer": 8}', ""], "run")[0]
    verdicts = re.findall(r"\[(?:correct|wrong), reward .*\] The answer is (\d+)", text)
    first = read_rows(RUN / "rollouts" / "eval-0.jsonl")[0]
    assert verdicts == ["7", "8", str(first["ground_truth"])]


def test_chat_with_a_run_from_objects_is_not_graded(train_objects, chat):
    train_objects({"steps": 1})
    out, err = chat(["Why?", ""], "run")
    assert ("replies are not graded" in err, "no held-out problems" in err) == (True, True)
    assert out.strip()


def test_show_gives_a_groups_responses_as_text(train, command):
    train("--task.threshold", 0.3)
    rows = read_rows(RUN / "rollouts" / "train-3.jsonl")
    rows[4]["response"], group = "\x1b[2Jred", rows[4:8]
    (RUN / "rollouts" / "train-3.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    out = command("show", "run", "--step", 3, "--problem", group[0]["problem"])[1]
    assert re.findall(r"advantage (\S+),", out) == [f"{row['advantage']:+.2f}" for row in group]
    assert "  | \\x1b[2Jred" in out
    assert command("show", "run")[1].startswith(f"Step {column('step')[-1]}, ")
    assert "The evaluation at step 0" in command("show", "run", "--step", 0)[1]
    wrong = command("show", "run", "--step", 1, "--wrong")[1]
    assert set(re.findall(r"(?m)^\d\. (\w+)", wrong)) == {"wrong"}
    assert "has no problem 'rows:99'" in command("show", "run", "--problem", "rows:99")[2]
    assert "The run is at step 4" in command("show", "run", "--step", 9)[2]
