"""Flags, `--help` and the messages for mistakes."""

import re
import subprocess
import sys

import pytest

from ramet import load_config
from ramet.cli.overrides import parse_flags
from ramet.config.load import flatten


def from_flags(*arguments):
    return load_config(None, parse_flags(arguments)[1])


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (["--rollout.max-tokens", "9"], "rollout.max_tokens", 9),
        (["--rollout.max_tokens=9"], "rollout.max_tokens", 9),
        (["--optim.lr", ".5"], "optim.lr", 0.5),
        (["--task.threshold", "-1"], "task.threshold", -1),
        (["--steps", "1e3"], "steps", 1000),
        (["--out", "123"], "out", "123"),
        (["--eval.k", "1,4"], "eval.k", [1, 4]),
        (["--eval.k", "1", "4"], "eval.k", [1, 4]),
        (["--eval.k", "[1, 4]"], "eval.k", [1, 4]),
        (["--eval.sets", "math500", "a=b.csv"], "eval.sets", {"math500": "auto", "a": "b.csv"}),
        (["--eval.sets.a", "1", "--eval.sets.b", "c"], "eval.sets", {"a": "1", "b": "c"}),
        (["--eval.k", "auto"], "eval.k", "auto"),
        (
            ["--task.reward", "a.py:f", "--task.reward", "b.py:g"],
            "task.reward",
            ["a.py:f", "b.py:g"],
        ),
        (["--task.template-args", '{"x": false}'], "task.template_args", {"x": False}),
        (["--task.template-args", "{x = false}"], "task.template_args", {"x": False}),
        (["--task.template-args", "x=false"], "task.template_args", {"x": False}),
    ],
)
def test_flag_values(flags, key, value):
    assert flatten(from_flags(*flags).model_dump())[key] == value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--rollout.max-token", "5"], "Did you mean 'rollout.max_tokens'?"),
        (["train", "--lr", "5"], "Did you mean 'optim.lr'?"),
        (["train", "--num_generations", "5"], "Did you mean 'rollout.samples'?"),
        (["train", "--learning-rate", "5"], "There is no setting 'learning-rate'"),
        (["train", "--steps", "1.5"], "steps cannot be 1.5"),
        (["train", "--checkpoint.best", "true", "--checkpoint.best-by", "pas@1"], "'pass@1'?"),
        (["modal", "--seeds", "1,2"], "not for `ramet modal train`"),
        (["report", "--out"], "expected one argument"),
        (["train", "--task", "gsm8k"], "task.name"),
        (["train", "--steps", "many"], "steps cannot be 'many'"),
        (["train", "--steps", "true"], "steps cannot be True"),
        (["train", "--optim.lr", "nan"], "finite"),
        (["train", "--rollout.truncated", "drop"], "'grade', 'zero' or 'mask'"),
        (["train", "--eval.max-tokens", "0"], "greater than or equal to 1 or be 'auto'"),
        (["train", "--task.template-args", '{"x": null}'], "task.template_args"),
        (["train", "--rollout.samples", "1"], "rollout.samples to 2 or more"),
        (["train", "--eval.k", "16"], "16 of only 8"),
        (["train", "--optim.minibatches", "9"], "only 8 prompts"),
        (["train", "--steps", "2", "--epochs", "1"], "Keep one"),
        (["train", "--steps"], "needs a value"),
        (["train", "quickstart", "steps=2"], "belongs to no flag"),
        (["train", "quikstart"], "Did you mean 'quickstart'?"),
        (["train", "--task.name", "gsm8"], "Did you mean 'gsm8k'?"),
        (["train", "--task.name", "custom"], "--task.reward"),
        (["train", "--eval.sets", "data/a.jsonl"], "--eval.sets.NAME FILE"),
        (["grade", "math"], "ramet grade TASK FILE"),
        (["train", "--task.weights.acuracy", "2"], "Did you mean 'accuracy'?"),
        (["trian"], "invalid choice: 'trian'"),
        (["eval"], "nothing to evaluate"),
        (["eval", "nowhere"], "not a run folder"),
        (["eval", "quickstart"], "add --model NAME"),
    ],
)
def test_a_mistake_exits_2_with_one_message(command, tmp_path, arguments, message):
    code, out, err = command(*arguments)
    assert (code, out) == (2, "")
    assert err.count("ramet: ") == 1
    assert message in err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_a_list_does_not_swallow_the_recipe():
    parsed = parse_flags(["--task.reward", "r.py:f", "quickstart"])
    assert parsed == (["quickstart"], {"task.reward": ["r.py:f"]})
    assert parse_flags(["--eval.sets", "aime24", "gsm8k"]) == (
        [],
        {"eval.sets": ["aime24", "gsm8k"]},
    )


def test_a_list_of_sets_ends_at_a_recipe_that_is_no_task():
    assert parse_flags(["--eval.sets", "math500", "quickstart"])[0] == ["quickstart"]


def test_a_task_of_a_mix_takes_flags_as_the_one_task_does():
    flags = ["--tasks.my-sums.weight", "3", "--tasks.my-sums.data-source", "a,b", "gsm8k"]
    flags += ["--tasks.b.train", "1", "2", "--tasks.b.columns.answer", "7", "--tasks.b.system=8"]
    assert from_flags(*flags).model_dump()["tasks"] == {
        "my-sums": {"weight": 3, "data_source": ["a,b", "gsm8k"]},
        "b": {"weight": 1, "train": ["1", "2"], "columns": {"answer": "7"}, "system": "8"},
    }


def test_help_gives_flags_that_work_with_their_defaults_under_each_section_once(command):
    code, out, _ = command("train", "--help")
    flags = dict(re.findall(r"(?m)^  (--\S+) \(default: (.*)\)\n      \w", out))
    assert (code, flags["--rollout.max-tokens"], flags["--tasks.NAME.weight"]) == (0, "256", "1.0")
    assert "--tasks.NAME.data-source" in flags
    assert len(parse_flags([f"{flag}=1" for flag in flags])[1]) == len(flags)
    titles = re.findall(r"(?m)^([\w.]+): ", out)
    assert len(titles) == len(set(titles))


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["train", "--task.train", "absent.jsonl"]]
)
def test_help_and_mistakes_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ramet", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "ramet.cli.main" in modules
    assert not modules & {"torch", "transformers"}
