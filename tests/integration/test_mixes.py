"""Several tasks in one run: each is drawn by its weight, and graded and scored by itself."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from helpers.runs import ROWS, RUN, column, contents
from helpers.tiny import read_rows, write_rows

import ramet

REWARDS = """
def letters(response, problem):
    return {"letters": sum(map(str.isalpha, response)), "correct": len(response) % 2 == 0}

def length(response, problem):
    return 100 + len(response)
"""
MIX = """
model = "{model}"
out = "run"
steps = 4
rollout = {{ prompts = 6, samples = 2, max_tokens = 4, max_turns = 2, max_turn_tokens = 2 }}
optim.lr = 1e-2
eval = {{ every = 2, samples = 2, problems = 5 }}
checkpoint.every = 2
task.workers = 0

[tasks.big]
train = "big.jsonl"
reward = "rewards.py:letters"
prompt = "Big {{question}}"
[tasks.small-one]
train = "small.jsonl"
reward = "rewards.py:length"
system = "Small."
weight = 3
[tasks.game]
environment = "guess"
limit = 20
weight = 2
"""


@pytest.fixture
def mix(command, llama):
    write_rows(Path("big.jsonl"), [{"question": f"{i}*2?", "answer": 2 * i} for i in range(300)])
    write_rows(Path("small.jsonl"), ROWS[:5])
    Path("rewards.py").write_text(REWARDS)
    Path("mix.toml").write_text(MIX.format(model=llama))

    def run(*flags, expect=0):
        code, _, err = command("train", "mix.toml", *flags)
        assert code == expect, err
        return err

    return run


@pytest.fixture
def settings(command, llama):
    sizes = {"prompts": 4, "samples": 2, "max_tokens": 4}
    return {"model": llama, "out": "run", "steps": 1, "rollout": sizes, "eval.samples": 2}


def saved(name, folder=RUN):
    return read_rows(folder / "rollouts" / f"{name}.jsonl")


def verl_rows(source, answers):
    return [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": f"{source} {i}?"}],
            "reward_model": {"ground_truth": answer},
        }
        for i, answer in enumerate(answers)
    ]


def test_each_task_has_its_weight_prompt_grader_and_scores_and_a_resume_is_exact(mix):
    mix()
    for step in range(1, 5):
        rows = saved(f"train-{step}")
        assert Counter(row["task"] for row in rows) == {"big": 2, "small-one": 6, "game": 4}
        for row in rows:
            wanted = {
                "big": {"letters": sum(map(str.isalpha, row["response"]))},
                "small-one": {"score": 100 + len(row["response"])},
                "game": {"environment": float(row["correct"] or 0)},
            }
            assert row["rewards"] == wanted[row["task"]]
            assert (row["correct"] is None) == (row["task"] == "small-one")
            assert ("Big" in row["prompt"]) == (row["task"] == "big")
            assert ("Small." in row["prompt"]) == (row["task"] == "small-one")
            assert len(row["turn_rewards"]) == len(row["turn_advantages"]) == row.get("turns", 1)
            assert sum(row["turn_rewards"]) == row["reward"]
        for task in ("big", "small-one", "game"):
            mean = fmean(row["reward"] for row in rows if row["task"] == task)
            assert column(f"train/{task}/reward")[step - 1] == pytest.approx(mean)

    last = read_rows(RUN / "metrics.jsonl")[-1]
    means = [fmean(r["reward"] for r in saved(f"{t}/eval-4")) for t in ("big", "small-one", "game")]
    assert last["eval/small-one/reward"] == pytest.approx(means[1])
    assert last["eval/mean/reward"] == pytest.approx(fmean(means, [1, 3, 2]))
    assert "eval/big/pass@1" in last
    assert not {"eval/reward", "eval/pass@1", "eval/mean/pass@1"} & last.keys()

    mix("--out", "halves", "--steps", 2)
    assert "Resuming after step 2" in mix("--out", "halves")
    assert (RUN / "model" / "model.safetensors").is_file()
    assert contents(Path("halves"), extended_at=2) == contents(RUN)


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        (["--tasks.game.weight", 1], "tasks.game.weight was 2.0 and is now 1.0"),
        (["--task.system", "Hi"], "tasks.big.system was '' and is now 'Hi'"),
        (["--tasks.more.name", "countdown", "--tasks.more.puzzles.count", 10], "'more'"),
    ],
)
def test_a_changed_mix_is_not_resumed(mix, flags, change):
    mix("--steps", 1, "--eval.every", 0)
    assert change in mix(*flags, expect=2)


def test_a_change_to_one_tasks_reward_or_data_is_noticed(mix):
    mix("--steps", 1, "--eval.every", 0)
    write_rows(Path("small.jsonl"), ROWS[:6])
    Path("rewards.py").write_text(REWARDS.replace("100", "200"))
    err = mix(expect=2)
    assert "tasks.small-one.train have changed" in err
    assert "tasks.small-one.reward have changed" in err


def test_a_task_in_a_mix_is_split_and_evaluated_as_it_is_alone(settings):
    game = {"environment": "guess", "holdout": 6}
    settings |= {"steps": 0, "rollout.max_turns": 2, "rollout.max_turn_tokens": 2}
    ramet.train(settings | {"task": game, "out": "alone"})
    ramet.train(
        settings | {"tasks": {"sums": {"name": "countdown", "puzzles.count": 9}, "g": game}}
    )
    alone, mixed = saved("eval-0", Path("alone")), saved("g/eval-0")
    assert [(r["key"], r["messages"]) for r in alone] == [(r["key"], r["messages"]) for r in mixed]


def test_objects_by_keyword_and_by_setting_give_the_same_run(settings):
    def one(response, problem):
        return len(response) + problem["answer"]

    other = [{"question": f"Why {i}?", "answer": i} for i in range(10)]
    keywords = {"train_dataset": ROWS, "reward_funcs": one}
    tasks = {"a": keywords, "b": keywords | {"train_dataset": other, "weight": 3}}
    first = ramet.train(settings, tasks=tasks)
    assert (first.metrics["train/a/problems"], first.metrics["train/b/problems"]) == (1, 3)
    tables = {"a": {"train": ROWS}, "b": {"train": other, "weight": 3}}
    ramet.train(settings | {"out": "second", "task.reward": one, "tasks": tables})
    assert (RUN / "model" / "model.safetensors").is_file()
    assert contents(RUN) == contents(Path("second"))
    again = ramet.evaluate(RUN, tasks=tasks).metrics
    assert again["eval/b/reward"] == first.metrics["eval/b/reward"]


def test_no_task_trains_on_what_another_is_evaluated_on(settings):
    rows = write_rows(Path("rows.jsonl"), ROWS)
    tasks = {"a": {"holdout": 3}, "b": {"holdout": 4, "seed": 1, "prompt": "Now {question}"}}
    settings |= {"task": {"name": "gsm8k", "train": rows}, "tasks": tasks, "rollout.prompts": 30}
    for steps in (1, 2):
        ramet.train(settings | {"steps": steps})
        held = [{r["ground_truth"] for r in saved(f"{task}/eval-{steps}")} for task in "ab"]
        trained = {row["ground_truth"] for row in saved(f"train-{steps}")}
        assert [*map(len, held)] == [3, 4]
        assert len(trained) == 15 - len(held[0] | held[1]) < 11
        assert not trained & (held[0] | held[1])


def test_a_change_of_weights_is_no_gain_and_keeps_the_best(settings):
    def table(name, reward, weight):
        rows = [{"question": f"{name} {i}?"} for i in range(20)]
        return {"train_dataset": rows, "reward_funcs": lambda response: reward, "weight": weight}

    settings |= {"checkpoint.best": True, "eval.every": 1}
    unevaluated = table("c", 50, 1) | {"holdout": 0}
    tasks = {"a": table("a", 2, 3), "b": table("b", 6, 1), "c": unevaluated}
    assert ramet.train(settings, tasks=tasks).metrics["eval/mean/reward"] == 3
    tasks["b"]["weight"] = 9
    history = ramet.train(settings | {"steps": 2}, tasks=tasks, accept_changes=True).history
    assert [row["eval/mean/reward"] for row in history] == [5, 5, 5]
    assert json.loads((RUN / "best" / "best.json").read_text())["step"] == 0


def test_rows_that_go_to_no_task_are_never_lost_or_copied_in_silence(settings, capsys):
    rows = [*verl_rows("a", range(5)), *verl_rows("typo", range(5))]
    settings |= {"steps": 0, "task.reward": lambda response: 1}
    ramet.train(settings, train_dataset=rows, tasks={"a": {"data_source": ["a", "tpyo"]}})
    assert "data_source 'typo' go to none of a" in " ".join(capsys.readouterr().err.split())
    rows = [*verl_rows("a", range(5)), *verl_rows("b", range(5)), *verl_rows(None, range(5))]
    with pytest.raises(ramet.UsageError, match="data_source '' go to none of a, b"):
        ramet.train(settings | {"out": "other"}, train_dataset=rows, tasks={"a": {}, "b": {}})


def test_a_file_beside_a_data_set_with_a_test_split_is_not_left_unevaluated(settings):
    Path("set").mkdir()
    for path, rows in {"set/train": ROWS[:5], "set/test": ROWS[5:9], "more": ROWS[9:]}.items():
        write_rows(Path(f"{path}.jsonl"), rows)
    with pytest.raises(ramet.UsageError, match=r"more\.jsonl has no test split"):
        ramet.train(settings | {"task": {"name": "gsm8k", "train": ["set", "more.jsonl"]}})


def test_a_task_of_weight_0_is_only_evaluated(settings):
    probe = {"name": "gsm8k", "eval": write_rows(Path("rows.jsonl"), ROWS), "weight": 0}
    tasks = {"sums": {"name": "countdown", "puzzles.count": 10}, "probe": probe}
    metrics = ramet.train(settings | {"tasks": tasks, "checkpoint.best": True}).metrics
    assert {row["task"] for row in saved("train-1")} == {"sums"}
    assert metrics["eval/probe/problems"] == 15
    assert metrics["eval/mean/pass@1"] == metrics["eval/sums/pass@1"]
    assert json.loads((RUN / "best" / "best.json").read_text())["metric"] == "eval/mean/pass@1"


def test_verls_rows_go_to_the_task_of_their_data_source(settings):
    rows = [*verl_rows("openai/gsm8k", range(5)), *verl_rows("Mine", range(5))]
    rows += [*verl_rows("x", range(5)), *verl_rows("y", range(5))]
    tasks = {
        "sums": {"name": "gsm8k"},
        "mine": {"reward": lambda response, problem: 7},
        "rest": {"reward": lambda response, problem: 9, "data_source": ["x", "y"]},
    }
    settings |= {"task.train": write_rows(Path("verl.jsonl"), rows), "rollout.prompts": 24}
    ramet.train(settings | {"tasks": tasks})
    owners = {"openai/gsm8k": "sums", "Mine": "mine", "x": "rest", "y": "rest"}
    names = {"sums": {"accuracy", "format"}, "mine": {"score"}, "rest": {"score"}}
    for row in saved("train-1"):
        [task] = {task for source, task in owners.items() if f"{source} " in row["prompt"]}
        assert (row["task"], row["rewards"].keys()) == (task, names[task])
        assert row["reward"] == {"sums": 0, "mine": 7, "rest": 9}[task]

    del tasks["rest"]
    with pytest.raises(ramet.UsageError, match="data_source 'x' go to none of sums, mine"):
        ramet.train(settings | {"tasks": tasks, "out": "other"})
    with pytest.raises(ramet.UsageError, match="nothing says that the task gsm8k grades 'Mine'"):
        ramet.train(settings | {"task.name": "gsm8k", "out": "other"})


def test_a_tables_name_grades_its_rows_and_another_tables_rows_stay_out(settings):
    rows = [*verl_rows("math", range(5)), *verl_rows("x", range(5)), *verl_rows("b", range(5))]
    other = {"train": write_rows(Path("other.jsonl"), ROWS), "name": "gsm8k"}
    tasks = {"a": {"name": "gsm8k", "data_source": ["math", "x"]}, "b": other}
    settings |= {"task.train": write_rows(Path("verl.jsonl"), rows), "rollout.prompts": 16}
    ramet.train(settings | {"tasks": tasks})
    taken = [row for row in saved("train-1") if row["task"] == "a"]
    assert {(type(row["ground_truth"]), "####" in row["feedback"]) for row in taken} == {
        (int, True)
    }
    tasks["a"] = {"reward": lambda response, problem: 1}
    ramet.train(settings | {"tasks": tasks, "out": "rest"})
    assert not any("b " in row["prompt"] for row in saved("train-1", Path("rest")))


def test_one_tasks_data_sources_are_scored_apart(settings):
    def by_source(data_source, solution_str, ground_truth):
        return {"a/b": 2, "reward": 5}[data_source]

    rows = [*verl_rows("a/b", range(20)), *verl_rows("reward", range(20))]
    settings |= {"rollout.prompts": 16}
    metrics = ramet.train(settings, train_dataset=rows, reward_funcs=by_source).metrics
    for stage in ("train", "eval"):
        assert (metrics[f"{stage}/a_b/reward"], metrics[f"{stage}/source_reward/reward"]) == (2, 5)
    assert {row["task"] for row in saved("eval-1")} == {"a_b", "source_reward"}


def test_saved_responses_of_two_sources_are_scored_apart(command):
    rows = [
        {"question": f"{source} {i}?", "response": "r", "correct": right, "data_source": source}
        for source, right in [("a/b", True), ("c", False)]
        for i in range(2)
    ]
    out = command("eval", write_rows(Path("responses.jsonl"), rows))[1]
    assert "On 2 a_b problems" in out
    assert "On 2 c problems" in out
    assert ramet.evaluate("responses.jsonl").metrics["eval/a_b/pass@1"] == 1


def test_the_curriculum_starts_from_the_weights_and_turns_to_the_task_that_teaches(settings):
    flat = {"train_dataset": ROWS, "reward_funcs": lambda response, problem: 1, "weight": 3}
    rows = [{"question": f"Why {i}?"} for i in range(200)]
    varied = {
        "train_dataset": rows,
        "reward_funcs": lambda response, problem: sum(response.encode()),
    }
    tasks = {"flat": flat, "varied": varied}
    settings |= {"steps": 8, "eval.every": 0, "curriculum.objective": "advantage"}
    assert ramet.train(settings, tasks=tasks).metrics["curriculum/varied/weight"] > 0.6
    calm = ramet.train(settings | {"out": "calm", "curriculum.temperature": 1e9}, tasks=tasks)
    assert calm.metrics["curriculum/varied/weight"] == pytest.approx(0.25)


@pytest.mark.parametrize(
    "flags",
    [
        ["--algorithm.name", "ppo"],
        ["--algorithm.name", "gdpo", "--eval.families", "default", "--prompting.mode", "mixed"],
        ["--algorithm.name", "dapo", "--warmstart.steps", 2],
        ["--algorithm.name", "sdpo", "--tasks.small-one.threshold", 103],
        ["--algorithm.name", "sft"],
    ],
)
def test_other_methods_train_a_mix(mix, flags):
    mix("--steps", 1, *flags)
    assert {row["task"] for row in saved("train-1")} == {"big", "small-one", "game"}
    assert column("train/grad_norm")[0] > 0


def test_a_grader_that_fails_in_one_small_task_stops_the_run(mix):
    Path("broken.py").write_text("def score(response, problem): raise KeyError('gone')")
    err = mix("--tasks.big.reward", "broken.py:score", "--eval.every", 0, expect=2)
    assert "In tasks.big: Grading failed on 2 of 2" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks.game.wieght", 1], "Did you mean 'tasks.game.weight'?"),
        (["--tasks.game.weight", -1], "tasks.game.weight cannot be -1"),
        (["--tasks.gsm8k.weight", 1], "tasks.gsm8k names no task and no data"),
        (["--tasks.mean.name", "gsm8k"], "Rename tasks.mean"),
        (["--tasks", "gsm8k"], "Give one of its keys: tasks.NAME.name"),
        (["--tasks.big.train", "none.jsonl"], "In tasks.big: none.jsonl does not exist"),
        (["--tasks.big.weights", "leters=2"], "tasks.big.weights has 'leters'"),
        (["--algorithm.name", "maxrl"], "In tasks.small-one: The advantage maxrl needs"),
        (["--eval.sets.hard", "small.jsonl"], "Make it [tasks.hard]"),
        (["--checkpoint.best", "true", "--checkpoint.best-by", "pass@1"], "mean/pass@1"),
        (["--task.train", "other.jsonl", "--tasks.game.train", "big.jsonl"], "task.train is not"),
        (["--epochs", 1], "has no epochs"),
        (["--curriculum.objective", "advantage", "--curriculum.shares", "equal"], "overrule"),
        (["--tasks.game.agent", "single_turn"], "does not go with"),
    ],
)
def test_a_mistake_names_its_task(mix, flags, message):
    assert message in mix(*flags, expect=2)
    assert not RUN.exists()
