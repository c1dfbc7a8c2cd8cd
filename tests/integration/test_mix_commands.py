"""The commands that check, evaluate, ask, export and launch a run, when it has several tasks."""

import io
import json
import re
import shutil
from contextlib import chdir
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import pytest
from helpers.tiny import read_rows, write_rows

import ramet
from ramet.execution.objects import unpack_objects
from ramet.modal import app

REWARDS = """
def even(response, problem):
    return float(sum(response.encode()) % 2 == 0)

def never(response, problem):
    return 0.25
"""
MIX = """
model = "{model}"
out = "run"
steps = 2
rollout = {{ prompts = 4, samples = 4, max_tokens = 4 }}
optim.lr = 3e-2
eval = {{ every = 2, samples = 2 }}
task = {{ workers = 0, holdout = 6 }}

[tasks.sums]
name = "gsm8k"
train = "my data/sums.jsonl"
reward = "rewards.py:even"
prompt = "Add {{question}}"
weight = 99
[tasks.words]
train = "my data/words.jsonl"
reward = "rewards.py:even"
prompt = "Spell {{question}}"
system = "Be brief."
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("mix")
    with chdir(folder):
        Path("my data").mkdir()
        sums = [{"question": f"{i}+70?", "answer": i + 70} for i in range(20)]
        write_rows(Path("my data/sums.jsonl"), sums)
        words = [{"question": f"zebra{i}", "answer": f"z{i}"} for i in range(12)]
        write_rows(Path("my data/words.jsonl"), words)
        Path("rewards.py").write_text(REWARDS)
        Path("mix.toml").write_text(MIX.format(model=llama))
        ramet.train("mix.toml")
    return folder


@pytest.fixture
def ok(command, trained):
    """Runs a command beside a copy of the trained mix, and returns its output."""
    shutil.copytree(trained, ".", dirs_exist_ok=True)

    def run(*arguments, expect=0):
        code, out, err = command(*arguments)
        assert code == expect, out + err
        return out if code < 2 else err

    return run


def evaluated(ok, *arguments):
    shutil.rmtree("scores", ignore_errors=True)
    ok("eval", *arguments, "--out", "scores")
    return read_rows(Path("scores/metrics.jsonl"))[0]


def sets_in(metrics):
    return {key.split("/")[1] for key in metrics if re.fullmatch("eval/[^/]+/problems", key)}


def test_check_shows_each_task_and_a_dead_one_however_small_its_weight(ok):
    flags = ["mix.toml", "--out", "new", "--tasks.words.reward", "rewards.py:never"]
    unseen = ["--tasks.extra.name", "cipher", "--tasks.extra.weight", 0]
    out = ok("check", *flags, *unseen)
    sections = dict(re.findall(r"(?s)\[tasks\.(\w+)\]\n(.*?)(?=\n\[t)", out))
    assert list(sections) == ["sums", "words", "extra"]
    assert ("Add " in sections["sums"], "Spell zebra" in sections["words"]) == (True, True)
    assert "Gold answers" in sections.pop("extra")
    assert "does not ask for an answer" not in out
    assert all(re.search(r"Sampled +4 groups", text) for text in sections.values())
    signals = [re.search(r"Learning signal +(\S+)", text)[1] for text in sections.values()]
    assert (signals[0] != "0%", signals[1:]) == (True, ["0%"])
    assert re.findall(r"(\w+) in tasks.(\w+): No group has", out) == [("Warning", "words")]
    out = ok("check", *flags, "--tasks.sums.reward", "rewards.py:never", expect=1)
    assert "Problem in tasks.sums: No group has" in out


def test_what_is_said_of_one_task_names_it(ok, command):
    _, _, err = command("eval", "run", "--tasks.words.reward", "rewards.py:never")
    assert re.findall(r"In tasks.(\w+): Prompts use", err) == ["sums", "words"]
    assert re.findall(r"In tasks.(\w+): Nothing says .* tasks.(\w+).correct", err) == [
        ("words",) * 2
    ]


def test_each_task_is_compared_with_the_base_on_its_own_problems(ok):
    metrics = evaluated(ok, "run", "--base")
    for task in ("sums", "words"):
        before, after = (read_rows(Path(f"run/rollouts/{task}/eval-{n}.jsonl")) for n in (0, 2))
        change = fmean(r["correct"] for r in after) - fmean(r["correct"] for r in before)
        low, mean, high = (metrics[f"change/{task}/pass{e}@1"] for e in ("_low", "", "_high"))
        assert low < mean == pytest.approx(change)
        assert mean < high
    assert any(metrics[f"change/{task}/pass@1"] for task in ("sums", "words"))
    assert len(re.findall(r"pass@1 .*\(\S+ to \S+\)", ok("eval", "run", "--base"))) >= 2


def test_a_task_is_chosen_changed_added_or_put_in_place_of_the_mix(ok):
    logged = read_rows(Path("run/metrics.jsonl"))[-1]
    metrics = evaluated(ok, "run", "--task", "words")
    assert sets_in(metrics) == {"words"}
    assert metrics["eval/words/entropy"] == logged["eval/words/entropy"]
    assert "are: sums, words" in ok("eval", "run", "--task", "math", expect=2)
    write_rows(Path("new.jsonl"), [{"question": f"{i}-9?", "answer": i - 9} for i in range(3)])
    misplaced = ["--task", "words", "--task.eval", "new.jsonl"]
    assert "Give it as tasks.words.eval" in ok("eval", "run", *misplaced, expect=2)
    metrics = evaluated(ok, "run", "--task", "words", "--tasks.words.eval", "new.jsonl")
    assert (sets_in(metrics), metrics["eval/words/problems"]) == ({"words"}, 3)

    metrics = evaluated(ok, "run", "--tasks.new.name", "math", "--tasks.new.eval", "new.jsonl")
    assert sets_in(metrics) == {"sums", "words", "new"}
    assert metrics["eval/mean/reward"] == logged["eval/mean/reward"]
    for flags, folder in (
        (["--tasks.words.name", "math", "--tasks.words.eval", "new.jsonl"], "words"),
        (["--task.name", "math", "--task.eval", "new.jsonl"], ""),
    ):
        evaluated(ok, "run", *flags)
        row = read_rows(Path("scores/rollouts", folder, "eval-0.jsonl"))[0]
        assert ("boxed" in row["prompt"], "Spell" in row["prompt"]) == (True, False)
        assert "even" not in row["rewards"]


def test_a_task_that_is_added_to_a_run_of_one_task_has_none_of_its_wording(train, command):
    train("--steps", 1, "--task.prompt", "Mine: {question}")
    write_rows(Path("new.jsonl"), [{"question": "8-9?", "answer": -1}])
    flags = ["--tasks.same.eval", "new.jsonl", "--tasks.new.eval", "new.jsonl", "--out", "scores"]
    assert command("eval", "run", "--tasks.new.name", "math", *flags)[0] == 0
    same, new = (read_rows(Path(f"scores/rollouts/{t}/eval-0.jsonl"))[0] for t in ("same", "new"))
    assert ("Mine:" in same["prompt"], "score" in same["rewards"]) == (True, True)
    assert ("Mine:" in new["prompt"], "score" in new["rewards"]) == (False, False)


def test_a_steps_rollouts_are_scored_by_task_and_not_given_to_one_grader(ok):
    ok("train", "mix.toml", "--out", "even", "--steps", 1, "--tasks.sums.weight", 1)
    file = Path("even/rollouts/train-1.jsonl")
    rows, metrics = read_rows(file), evaluated(ok, file)
    for task in ("sums", "words"):
        correct = [row["correct"] for row in rows if row["task"] == task]
        assert metrics[f"eval/{task}/pass@1"] == pytest.approx(fmean(correct))
    gold = ["--task.columns.answer", "ground_truth"]
    assert "several tasks: sums, words" in ok("grade", "math", file, *gold, expect=2)
    assert "graded by one task" in ok("grade", "even/config.toml", file, *gold, expect=2)


def test_responses_from_elsewhere_need_one_task_of_the_mix(ok):
    tasks = ["--tasks.a.name", "gsm8k", "--tasks.b.name", "choice"]
    row = {"question": "1+1?", "answer": 2, "responses": ["#### 2", "#### 3"]}
    file = write_rows(Path("r.jsonl"), [row])
    assert "graded by one task" in ok("eval", file, *tasks, expect=2)
    assert evaluated(ok, file, *tasks, "--task", "a")["eval/pass@1"] == 0.5


@pytest.mark.parametrize(("flags", "task"), [([], "sums"), (["--task", "words"], "words")])
def test_chat_asks_the_task_that_is_chosen(ok, monkeypatch, flags, task):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n3+4? => 7\n"))
    out = ok("chat", "run", *flags)
    first = read_rows(Path(f"run/rollouts/{task}/eval-2.jsonl"))[0]
    assert out.splitlines()[0] in first["prompt"]
    assert re.findall(r"\] The answer is (\w+)", out) == [str(first["ground_truth"]), "7"]


def test_exported_rows_are_read_back_by_a_mix_of_the_same_names(ok):
    listed = [json.loads(line) for line in ok("data", "mix.toml").splitlines()]
    assert [row["task"] for row in listed] == ["sums"] * 14 + ["words"] * 6
    ok("data", "mix.toml", "--out", "verl")
    sources = pq.read_table("verl/test.parquet")["data_source"].to_pylist()
    assert sources == ["sums"] * 6 + ["words"] * 6
    flags = ["--task.train", "verl/train.parquet", "--task.eval", "verl/test.parquet"]
    flags += ["--tasks.sums.name", "gsm8k", "--tasks.words.reward", "rewards.py:even"]
    again = [json.loads(line) for line in ok("data", *flags).splitlines()]
    verbs = {"sums": "Add", "words": "Spell"}
    assert [(row["task"], row["question"], str(row["answer"])) for row in again] == [
        (row["task"], f"{verbs[row['task']]} {row['question']}", str(row["answer"]))
        for row in listed
    ]


def test_the_card_scores_each_task_and_holds_no_path_or_row(ok, trained):
    ok("export", "run", "--out", "model")
    card, logged = Path("model/README.md").read_text(), read_rows(Path("run/metrics.jsonl"))[-1]
    for task in ("sums", "words"):
        table = card.partition(f" {task} problems")[2]
        assert f"{logged[f'eval/{task}/pass@1']:.3f} (" in re.search(r"\| pass@1 .*", table)[0]
        assert f'tasks.{task}.train = "{task}.jsonl"' in card
    assert 'tasks.words.reward = ["rewards.py:even"]' in card
    texts = [card, Path("model/chat_template.jinja").read_text()]
    for secret in (trained.parent.name, "my data", "zebra", "+70"):
        assert not any(secret in text for text in texts)


def test_modal_is_sent_each_tasks_files_objects_and_extras(ok, monkeypatch):
    launches = []
    monkeypatch.setattr(app, "run", lambda launch: launches.append(launch) or 1)
    others = [
        "--tasks.gym.name",
        "gym:leg_counting",
        "--tasks.game.environment",
        "textarena:Nim-v0",
    ]
    ok("modal", "mix.toml", "--gpu", "none", *others, expect=1)
    files = [str(Path(f).absolute()) for f in ("my data/words.jsonl", "rewards.py")]
    assert set(files) <= launches[0].uploads.keys()
    assert {"gym", "textarena"} <= launches[0].extras
    [settings] = launches[0].stages[0][0].files.values()
    assert settings.count(str(Path.cwd())) == settings.count(f"/files{Path.cwd()}") == 4
    ok("modal", "eval", "run", expect=1)
    launches[1].add_files_of(settings)
    assert set(files) <= launches[1].uploads.keys()

    rows = [{"question": "Why?"}]
    config = ramet.load_config("mix.toml", {"out": "runs/new"})
    tasks = {"mine": {"train_dataset": rows, "reward_funcs": lambda response, problem: 5}}
    with pytest.raises(RuntimeError, match="status 1"):
        ramet.train_on_modal(config, gpu="none", tasks=tasks)
    data, reward = sorted(unpack_objects(launches[2].stages[0][0].objects).values(), key=callable)
    assert (data, reward("", {})) == (rows, 5)
