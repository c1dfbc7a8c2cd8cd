"""Runs on pictures, together with the other features."""

import io
import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from helpers.pictures import noise, save_vlm, stock_inputs, stock_logprobs, stock_vlm
from helpers.runs import RUN, column, contents
from helpers.tiny import read_rows, thorough, write_rows
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoProcessor

from ramet.models.vision import Vision, tower_weights
from ramet.trl import GRPOConfig, GRPOTrainer

ROWS = [{"question": "So?", "answer": i % 3, "image": f"{i}.png"} for i in range(15)]
CODE = """
import base64, io, random
import ramet
from PIL import Image

def noise(seed):
    return Image.frombytes("RGB", (40, 24), random.Random(seed).randbytes(2880))

def sees(response, problem):
    assert problem["image"].size == (40, 24)
    return len(set(response)) / 6

class Viewer(ramet.Environment):
    def reset(self, problem, seed):
        self.turn = 0
        return [problem["image"], "Look <image>"]

    def step(self, reply):
        self.turn += 1
        shown = noise(100) if self.turn == 1 else ["long " * 20, noise(101), "!"]
        return ramet.Step(shown, len(set(reply)), self.turn == 3)

def agent(problem, endpoint):
    import openai
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = []
    for image in (problem["image"], noise(100)):
        file = io.BytesIO()
        image.save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        part = {"type": "image_url", "image_url": {"url": url}}
        messages.append({"role": "user", "content": [part]})
        reply = client.chat.completions.create(model="m", messages=messages, max_tokens=3)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return len(set(messages[-1]["content"])) + random.random()
"""


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return save_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture
def see(train, vlm):
    """`train`, with a model that reads pictures and one for each row."""
    for i in range(len(ROWS)):
        noise(i).save(f"{i}.png")
    write_rows(Path("rows.jsonl"), ROWS)
    Path("mine.py").write_text(CODE)
    return lambda *flags, **options: train("--model", vlm, *flags, **options)


def changed_parts(before, after):
    pairs = zip(stock_vlm(before).named_parameters(), stock_vlm(after).parameters(), strict=True)
    return {name.removeprefix("model.").split(".")[0] for (name, a), b in pairs if not a.equal(b)}


def test_a_run_encodes_each_picture_once_and_saves_the_whole_model(see, vlm, monkeypatch):
    seen, encode = [], Vision._encode

    def counting(self, model, token, **options):
        seen.append(token.picture)
        return encode(self, model, token, **options)

    monkeypatch.setattr(Vision, "_encode", counting)
    options = "--precision", "bf16", "--vision.processor-args.do_image_splitting", "false"
    see("--task.reward", "mine.py:sees", "--algorithm.kl", 0.1, *options)
    assert len([p for p in seen if p.size == (40, 24)]) == len(ROWS)
    assert changed_parts(vlm, RUN / "model") == {"text_model", "lm_head"}
    [row, *_] = read_rows(RUN / "rollouts" / "train-1.jsonl")
    assert Image.open(RUN / row["pictures"][0]).size == (40, 24)
    inputs = stock_inputs(RUN / "model", [("user", [noise(0), "So?"])])
    assert inputs["pixel_values"].shape[1] == 1
    assert column("tokens/prompt")[0] == 3 * inputs["input_ids"].numel()


@pytest.mark.parametrize(
    "flags",
    [
        ["--warmstart.steps", 2, "--algorithm.name", "ppo", "--vision.tower", "trained"],
        ["--lora.rank", 2, "--algorithm.name", "sdpo"],
    ],
)
def test_it_resumes_exactly_and_exports_a_checkpoint(see, vlm, command, flags):
    see(*flags, "--out", "whole")
    for steps in (2, 4):
        see(*flags, "--steps", steps)
    assert contents(RUN, 2) == contents(Path("whole"), 2)
    assert max(column("train/logprob_gap")[:1]) < 1e-4
    for source, out in ((RUN, "last"), (RUN / "checkpoints" / "step-2", "earlier")):
        assert command("export", source, "--out", out, "--merge", "--dtype", "fp32")[0] == 0
        assert ("vision_model" in changed_parts(vlm, out)) == ("trained" in flags)
    inputs = stock_inputs("last", [("user", [noise(0), "So?"])])
    exported, saved = (
        stock_logprobs(stock_vlm(p), inputs, (70, 71)) for p in ("last", RUN / "model")
    )
    torch.testing.assert_close(exported, saved, atol=1e-4, rtol=0)
    noise(0).save("picture.png")
    exec(Path("last/README.md").read_text().split("```")[1].removeprefix("python"), {})
    assert command("eval", RUN, "--out", "again")[0] == 0
    again = read_rows(Path("again/rollouts/eval-0.jsonl"))
    assert again == read_rows(RUN / "rollouts" / "eval-4.jsonl")
    branch = ["train", "--branch", RUN / "checkpoints" / "step-2", "--out", "branch"]
    assert command(*branch)[0] == 0
    assert contents(Path("branch"))[2] == contents(RUN)[2]
    noise(99).save("3.png")
    assert "contents of task.train have changed" in see(*flags, "--steps", 6, expect=2)[1]


@pytest.mark.thorough
def test_actors_send_pictures_with_their_rollouts(see):
    see("--cluster.mode", "async", "--rollout.partial", "true", "--vision.tower", "trained")
    assert column("train/logprob_gap")[0] < 1e-4


@pytest.mark.parametrize(
    "flags",
    [["--cluster.workers", 2, "--vision.tower", "trained"], thorough(["--cluster.workers", 2])],
)
def test_two_ranks_learn_what_one_does_from_a_mix_with_text(see, vlm, flags):
    write_rows(Path("text.jsonl"), [{"question": f"{i}?", "answer": i} for i in range(15)])
    mix = ["--tasks.seen.weight", 1, "--tasks.read.train", "text.jsonl", "--steps", 2]
    see(*mix, *flags)
    see(*mix, *flags[2:], "--out", "alone")
    assert column("train/grad_norm") == pytest.approx(
        column("train/grad_norm", Path("alone")), 1e-2
    )
    assert ("connector" in changed_parts(vlm, RUN / "model")) == ("trained" in flags)


@pytest.mark.parametrize(
    ("flags", "num_pictures"),
    [(["--task.environment", "mine.py:Viewer"], 3), (["--task.agent", "mine.py:agent"], 2)],
)
def test_an_episode_shows_pictures_in_one_sequence(see, flags, num_pictures):
    limits = ["--rollout.max-turn-tokens", 3, "--rollout.max-tokens", 20, "--steps", 1]
    limits += [
        "--rollout.max-observation-tokens",
        10,
        "--eval.every",
        0,
        "--rollout.prompts",
        2,
        "--rollout.samples",
        2,
    ]
    Path("my.toml").write_text('out = "run"\ntask.train = "rows.jsonl"\ntask.workers = 0')
    see(*flags, *limits)
    assert column("train/logprob_gap")[0] < 1e-4
    assert column("train/grad_norm")[0] > 0
    for row in read_rows(RUN / "rollouts" / "train-1.jsonl"):
        assert len({*row["pictures"]}) == num_pictures
        assert [name for m in row["messages"] for name in m.get("images", ())] == row["pictures"]
    assert column("train/sequences")[0] in (None, 1)


def test_a_model_is_saved_with_its_weights_names_and_its_processors_settings(see):
    model = save_vlm(Path("gemma").absolute(), "gemma3")
    crops = "{do_pan_and_scan = true, pan_and_scan_min_crop_size = 8}"
    see("--model", model, "--steps", 1, "--vision.processor-args", crops)
    before, after = (load_file(Path(p, "model.safetensors")) for p in (model, RUN / "model"))
    assert before.keys() == after.keys()
    inputs = stock_inputs(RUN / "model", [("user", [noise(0), "So?"])])
    assert len(inputs["pixel_values"]) > 1
    assert column("tokens/prompt")[0] == 3 * inputs["input_ids"].numel()
    write_rows(Path("rows.jsonl"), [{"question": f"{i}?"} for i in range(9)])
    see("--model", model, "--steps", 0, "--out", "on-text")
    assert len(stock_inputs("on-text/model", [("user", [noise(0), "So?"])])["pixel_values"]) == 1


def test_a_text_model_is_refused_and_text_alone_leaves_the_tower_out(see, train, llama, vlm):
    assert "rows:" in (said := see("--model", llama, expect=2)[1])
    assert "reads only text" in said
    assert "vision.tower is off" in see("--vision.tower", "off", expect=2)[1]
    assert (
        "do_image_splitting"
        in see("--vision.processor-args.do_image_spliting", "false", expect=2)[1]
    )
    see("--task.hidden", "image", "--task.prompt", "{image}", "--task.frame", "plain", "--steps", 1)
    assert json.loads((RUN / "model" / "config.json").read_text())["model_type"] == "llama"


def test_the_recipe_runs_and_its_model_is_a_teacher(command, vlm):
    sizes = ["--task.options.count", 12, "--task.holdout", 3, "--rollout.prompts", 2, "--steps", 1]
    flags = ["train", "shapes", "--model", vlm, *sizes]
    assert command(*flags, "--out", "first")[0] == 0
    assert (
        command(*flags, "--algorithm.name", "distill", "--teacher.model", "first", "--out", RUN)[0]
        == 0
    )
    assert column("train/logprob_gap")[0] < 1e-4


def test_a_run_on_text_needs_no_library_for_pictures(train):
    """transformers imports Pillow wherever that is installed, so here it is not."""
    code = "import sys; sys.modules['PIL'] = None; from ramet.cli import program; program()"
    done = subprocess.run(
        [sys.executable, "-c", code, "train", "my.toml", "--steps=1"], capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_long_prompts_are_counted_with_their_pictures(see, command, vlm):
    noise(0, (64, 64)).save("0.png")
    sizes = [
        stock_inputs(vlm, [("user", [i, "So?"])])["input_ids"].numel()
        for i in (noise(0), noise(0, (64, 8)))
    ]
    noise(1, (64, 8)).save("1.png")
    see(
        "--rollout.max-prompt-tokens",
        sizes[1],
        "--task.holdout",
        0,
        "--eval.every",
        0,
        "--steps",
        1,
    )
    assert {row["problem"] for row in read_rows(RUN / "rollouts" / "train-1.jsonl")} == {"rows:2"}
    code, out, _ = command(
        "check", "my.toml", "--model", vlm, "--gpu", "T4", "--task.holdout", 0, "--eval.every", 0
    )
    text_tokens = stock_inputs(vlm, [("user", ["So?"])])["input_ids"].numel()
    assert code == 0
    assert f"up to {sizes[0] - text_tokens} tokens a prompt" in out


def test_chat_sample_and_data_take_pictures(see, vlm, command, monkeypatch):
    see("--steps", 1)
    lines = [json.dumps({"question": "So?", "answer": 1, "image": f"{i}.png"}) for i in (0, 1, 99)]
    replies = []
    for line in lines:
        monkeypatch.setattr("sys.stdin", io.StringIO(line))
        replies.append(command("chat", RUN, "--eval.temperature", 0, "--eval.max-tokens", 30))
    assert replies[0][1] != replies[1][1]
    assert "there is no file" in replies[2][2]
    Path("other").mkdir()
    assert command("sample", RUN, "rows.jsonl", "--out", "other/rows.jsonl")[0] == 0
    assert command("data", "my.toml", "--out", "verl")[0] == 0
    keys = []
    for data in ("rows.jsonl", "other/rows.jsonl"):
        see("--task.train", data, "--out", f"on-{len(keys)}", "--steps", 0)
        keys.append(
            [r["pictures"] for r in read_rows(Path(f"on-{len(keys)}/rollouts/eval-0.jsonl"))]
        )
    see("--task.train", "verl", "--task.prompt", "auto", "--out", "on-verl", "--steps", 0)
    assert (
        keys[0]
        == keys[1]
        == [r["pictures"] for r in read_rows(Path("on-verl/rollouts/eval-0.jsonl"))]
    )


@pytest.mark.parametrize("way", ["name", "frozen", "adapter"])
def test_trl_trains_the_tower_unless_the_script_has_frozen_it(see, vlm, way):
    rows = [{"prompt": [{"role": "user", "content": "So?"}], "image": noise(i)} for i in range(4)]

    def reward(prompts, completions, image, **_):
        [picture, text] = prompts[0][0]["content"]
        assert (picture["image"].tobytes(), text["text"]) == (image[0].tobytes(), "So?")
        return [float(i % 2) for i in range(len(completions))]

    model, more = vlm, {}
    if way == "frozen":
        model, more = stock_vlm(vlm), {"processing_class": AutoProcessor.from_pretrained(vlm)}
        for weight in tower_weights(model):
            weight.requires_grad_(False)
    if way == "adapter":
        more = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])}
    sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 4}
    arguments = GRPOConfig("out", max_steps=2, learning_rate=1e-2, **sizes)
    trainer = GRPOTrainer(model, reward, arguments, rows, **more)
    trainer.train()
    trainer.save_model("saved")
    inputs = stock_inputs("saved", [("user", [noise(0), "So?"])])
    before, saved, held = (
        stock_logprobs(m, inputs, (70, 71))
        for m in (stock_vlm(vlm), stock_vlm("saved"), trainer.model)
    )
    torch.testing.assert_close(saved, held, atol=1e-4, rtol=0)
    assert not torch.allclose(before, saved, atol=1e-3)
    if way != "adapter":
        assert ("vision_model" in changed_parts(vlm, "saved")) == (way == "name")
