"""The scripts in trl_scripts/ run under TRL and under `ramet.trl`, changed only in an import."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers.episodes import TEMPLATES
from helpers.hub import download, serving_hub
from helpers.tiny import make_tokenizer, save_tiny, stock_model
from safetensors.torch import load_file

SCRIPTS = Path(__file__).with_name("trl_scripts")
SMALL = "--max_completion_length 6 --logging_steps 1 --use_cpu --bf16 false"
FLAGS = {
    "parser": ["--config", str(SCRIPTS / "parser.yaml"), "--max_steps", "3", "--beta", "0.02"],
    "subclass": f"--output_dir subclass --max_steps 4 --last_step 2 {SMALL}".split(),
    "four_bits": [],
    "slow_tool": [],
    "push": [],
}
RUN_ALL = """
import json, runpy, sys
for name, flags in json.loads(sys.argv[1]).items():
    sys.argv = [f"{name}.py", *flags]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""
"""One process runs them all, since the imports take longer than the scripts."""
CALL = '<tool_call>\n{"name": "ring", "arguments": {"office": "sales"}}\n</tool_call>'
LOG_KEYS = {
    *("loss", "grad_norm", "learning_rate", "num_tokens", "entropy", "epoch", "step", "step_time"),
    *("reward", "reward_std", "frac_reward_zero_std", "completions/clipped_ratio"),
    *(f"completions/{figure}_length" for figure in ("mean", "min", "max", "max_terminated")),
}


def save_caller(path):
    """A model whose every reply is CALL, which is one token, and then the end of its turn."""
    tokenizer = make_tokenizer((TEMPLATES / "qwen3.jinja").read_text())
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.add_tokens([CALL])
    call, end = tokenizer.convert_tokens_to_ids([CALL, tokenizer.eos_token])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    model = stock_model(save_tiny(path, eos_token_id=end, **sizes)).requires_grad_(False)
    for layer in model.model.layers.parameters():
        layer.zero_()
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight.zero_()
    embeddings[:] = torch.eye(32)[0]
    embeddings[call] = torch.eye(32)[1]
    head[call, 0] = head[end, 1] = 10
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


def read(file):
    return json.loads(Path(file).read_text())


def history(name, key="reward"):
    return [entry for entry in read(f"{name}/trainer_state.json")["log_history"] if key in entry]


def has_trained_adapter(folder):
    weights = load_file(f"{folder}/adapter_model.safetensors")
    return all(weight.any() for weight in weights.values())


@pytest.mark.parametrize("library", ["trl", "ramet.trl"])
def test_the_same_scripts_leave_the_same_things(library, tmp_path, monkeypatch):
    start = stock_model(save_tiny(tmp_path / "model"))
    save_caller(tmp_path / "caller")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for name in FLAGS:
        text = (SCRIPTS / f"{name}.py").read_text()
        Path(f"{name}.py").write_text(text.replace("from ramet.trl ", f"from {library} "))
    with serving_hub(monkeypatch) as hub:
        command = [sys.executable, "-P", "-c", RUN_ALL, json.dumps(FLAGS)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]

    steps = history("parser")
    assert [entry["learning_rate"] for entry in steps] == pytest.approx([0, 0.01, 0.0055])
    assert steps[0].keys() >= LOG_KEYS | {"kl", "rewards/letters/mean", "rewards/letters/std"}
    assert [entry["group_size"] for entry in steps] == [4, 4, 4]
    evaluated = {key for entry in history("parser", "eval_reward") for key in entry}
    assert {key.split("_")[1] for key in evaluated if "_" in key} >= {"tens", "hundreds"}
    assert read("parser/all_results.json")["trainable"] == 2 * (2 * 64 + 2 * 80)
    assert has_trained_adapter("parser")
    assert " + 1 =" in done.stdout

    assert [entry["step"] for entry in history("subclass")] == [1, 2, 3, 4]

    assert has_trained_adapter("four_bits/adapter")

    assert read("slow_tool/results.json") == ["Nobody answers in sales."]
    [entry] = history("slow_tool")
    assert (entry["tools/call_frequency"], entry["tools/failure_frequency"]) == (1, 0)

    repo = hub.repos["tester/pushed"]
    assert repo.private
    pushed = stock_model(download(repo, Path("downloaded"))).lm_head.weight
    assert torch.equal(pushed, stock_model("push").lm_head.weight)
    assert not torch.equal(pushed, start.lm_head.weight)
