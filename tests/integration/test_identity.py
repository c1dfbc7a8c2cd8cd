"""Problems, models and rewards are known by their content, and not by their place or name."""

import json
import random
import re
import shutil
from pathlib import Path

import pandas
import pytest
from helpers.runs import RUN, letters
from helpers.tiny import read_rows, thorough, write_rows
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import ramet
from ramet.trl import GRPOConfig, GRPOTrainer

QUICK = ["--steps", 1, "--eval.samples", 1, "--rollout.max-tokens", 2]


def rows_of(numbers, question="{}+1?"):
    return [{"question": question.format(n), "answer": n + 1} for n in numbers]


def numbers_in(rollouts):
    return {int(re.search(r"(\d+) ?\+ ?1", row["prompt"])[1]) for row in rollouts}


def evaluated(run, step=0):
    return numbers_in(read_rows(Path(run, "rollouts", f"eval-{step}.jsonl")))


def counts(run=RUN):
    return json.loads((run / "run.json").read_text())["problems"]


@pytest.mark.parametrize("start", ["run/model", "export", "in memory"])
def test_no_problem_that_an_earlier_run_trained_on_is_held_out(train, train_objects, start):
    write_rows(Path("rows.jsonl"), rows_of(range(20)))
    train(*QUICK)
    trained = set(range(20)) - evaluated(RUN)
    model = start
    if start != "run/model":
        model = ramet.export(RUN, "export")
        shutil.rmtree(RUN)
    if start == "in memory":
        model = AutoModelForCausalLM.from_pretrained("export")
        next(model.parameters()).data.mul_(2)
    settings = {"out": "next", "steps": 0, "eval.samples": 1, "task.prompt": "Add: {question}"}
    more = [row | {"system": "Be brief."} for row in rows_of(range(40), "{} + 1?")]
    train_objects(settings, model=model, train_dataset=more)
    assert (len(evaluated("next")), evaluated("next") & trained) == (8, set())
    whole = {"task.eval": write_rows(Path("all.jsonl"), rows_of(range(45))), "eval.samples": 1}
    result = ramet.evaluate("next", overrides=whole, reward_funcs=letters)
    assert numbers_in(result.stages[0].rollouts) == evaluated("next") | set(range(40, 45))
    assert result.metrics["eval/skipped"] == 32


def test_problems_that_were_imitated_from_saved_rollouts_count_as_trained_on(train):
    Path("reward.py").write_text("score = lambda r, p: 1")
    train(*QUICK, "--steps", 0)
    taught = ["--task.train", RUN / "rollouts" / "eval-0.jsonl", "--task.holdout", 0]
    taught += ["--task.name", "auto", "--task.prompt", "auto", "--eval.every", 0]
    train(*QUICK, *taught, "--algorithm.name", "sft", "--out", "taught")
    train(*QUICK, "--steps", 0, "--model", "taught/model", "--out", "next")
    assert (len(evaluated("next")), evaluated("next") & evaluated(RUN)) == (3, set())


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("auto", "Solve: {problem}", True),
        ("{topic}: {problem}", "{problem}", True),
        ("auto", "{topic}: {problem}", True),
        ("{topic}: {problem}", "{place}: {problem}", False),
    ],
)
def test_a_problem_is_the_same_in_other_words_and_not_in_another_context(
    train, first, second, same
):
    rows = [
        {"problem": f"{n}+1?", "answer": 1, "topic": "sums", "place": "Rome"} for n in range(10)
    ]
    write_rows(Path("rows.jsonl"), rows)
    train(*QUICK, "--steps", 0, "--task.prompt", first)
    metrics = ramet.evaluate(
        RUN, overrides={"task.prompt": second, "task.eval": "rows.jsonl"}
    ).metrics
    assert metrics["eval/skipped"] == 8 * same


def test_programs_that_differ_only_in_indentation_are_two_problems(train):
    rows = [{"question": f"if a:\n  b\n{indent}c", "answer": 1} for indent in ("", "  ")]
    write_rows(Path("rows.jsonl"), rows)
    train(*QUICK, "--steps", 0)
    assert counts() == {"train": 1, "left_out": 0, "eval": 1}


def test_a_column_that_is_added_to_an_environments_rows_makes_no_new_problem(train):
    Path("env.py").write_text(
        "import ramet\nclass Ask(ramet.Environment):\n"
        "    def reset(self, row, seed): return row['question']\n"
        "    def step(self, reply): return ramet.Step(reward=1.0, done=True)"
    )
    test = write_rows(Path("test.jsonl"), [row | {"id": 7} for row in rows_of(range(12, 20))])
    flags = ["--task.name", "auto", "--task.prompt", "auto", "--task.environment", "env.py:Ask"]
    train(*QUICK, "--steps", 0, *flags, "--task.eval", test)
    assert counts()["train"] == 12


def test_a_run_keeps_its_held_out_problems_when_rows_come_and_go(train):
    write_rows(Path("rows.jsonl"), rows_of(range(40)))
    train(*QUICK, "--eval.problems", 5)
    before = evaluated(RUN)
    gone = min(set(range(40)) - before)
    write_rows(Path("rows.jsonl"), rows_of(n for n in range(60) if n != gone))
    assert numbers_in(ramet.evaluate(RUN).stages[0].rollouts) == before
    train(*QUICK, "--eval.problems", 5, "--steps", 2, "--accept-changes")
    assert evaluated(RUN, 2) == before


def test_a_model_that_has_seen_every_problem_is_not_evaluated_on_them(train):
    train(*QUICK, "--task.holdout", 0, "--eval.every", 0)
    _, err = train(*QUICK, "--model", "run/model", "--out", "next", expect=2)
    assert "trained on every one of these problems" in err


@pytest.mark.parametrize("column", ["context", "system"])
def test_problems_that_share_a_question_and_differ_elsewhere_are_distinct(train, column):
    def rows(numbers):
        return [
            {column: f"It is {n}.", "question": f"Is it {n % 2}?", "answer": 1} for n in numbers
        ]

    write_rows(Path("rows.jsonl"), rows(range(20)))
    flags = ["--task.prompt", "{context} {question}"] if column == "context" else []
    train(*QUICK, *flags, "--task.eval", write_rows(Path("test.jsonl"), rows(range(19, 30))))
    assert (counts()["train"], read_rows(RUN / "metrics.jsonl")[0]["eval/problems"]) == (19, 11)


def test_spaces_around_signs_make_no_other_problem_and_those_between_digits_do(train):
    test = [{"question": question, "answer": 1} for question in ("0 + 1 ?", "1 1+1?")]
    _, err = train(*QUICK, "--task.eval", write_rows(Path("test.jsonl"), test))
    assert (counts()["train"], "1 training problems are also in" in err) == (14, True)


def test_under_trl_an_evaluation_leaves_out_the_prompts_that_are_trained_on(llama, tmp_path):
    def length(completions, **_):
        return [float(len(text)) for text in completions]

    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2}
    args = GRPOConfig(str(tmp_path), max_steps=1, eval_strategy="steps", eval_steps=1, **sizes)
    train, test = (
        [{"prompt": text} for text in texts] for texts in (["0+1", "2+1"], ["0 + 1", "3+1"])
    )
    trainer = GRPOTrainer(str(llama), length, args, train, test)
    trainer.train()
    run = trainer.result.out
    assert (evaluated(run, 1), counts(run)["train"]) == ({3}, 2)
    assert trainer.result.metrics["eval/skipped"] == 1
    with pytest.raises(ramet.UsageError, match="trained on every problem"):
        trainer.evaluate(train)
    with pytest.raises(ramet.UsageError, match="trained on every problem"):
        GRPOTrainer(trainer.model, length, args, test[1:], train).evaluate()


def test_several_files_are_trained_on_as_one(train):
    Path("b").mkdir()
    write_rows(Path("b/rows.jsonl"), rows_of(range(10, 25)))
    flags = [*QUICK, "--task.train", "rows.jsonl", "b/rows.jsonl", "--task.holdout", 24]
    train(*flags)
    assert len(evaluated(RUN)) == read_rows(RUN / "metrics.jsonl")[0]["eval/problems"] == 24
    write_rows(Path("b/rows.jsonl"), rows_of(range(10, 26)))
    assert "contents of task.train have changed" in train(*flags, expect=2)[1]


def test_whatever_reads_a_starting_model_refuses_one_that_has_changed(train, command):
    train(*QUICK)
    train(
        *QUICK,
        "--model",
        "run/model",
        "--out",
        "lora",
        "--lora.rank",
        2,
        "--checkpoint.every",
        1,
        "--steps",
        2,
    )
    train(*QUICK, "--model", "run/model", "--out", "full")
    warm = [*QUICK, "--model", "run/model", "--warmstart.steps", 1]
    train(*warm, "--out", "warm", "--steps", 0)
    ramet.export("lora", "adapter")
    train(*QUICK, "--steps", 3, "--rollout.max-tokens", 2)
    refused = [
        ["export", "lora", "--out", "merged", "--merge"],
        ["eval", "lora"],
        ["eval", "lora", "--step", 1],
        ["chat", "lora"],
        ["eval", "full", "--base"],
        ["train", "my.toml", *warm, "--out", "reusing", "--warmstart.reuse", "warm"],
        ["eval", "my.toml", "--model", "adapter"],
        ["train", "my.toml", "--model", "lora/model", "--out", "further"],
    ]
    for arguments in refused:
        code, _, err = command(*arguments)
        assert (code, "starting model has changed" in err) == (2, True), arguments
    assert command("eval", "full")[0] == 0


@pytest.mark.parametrize("through", ["a file", "a helper", "an attribute"])
def test_a_reward_that_has_changed_through_what_it_reads_is_noticed(train, train_objects, through):
    Path("scale.txt").write_text("1")

    holder = pandas.DataFrame({"scale": [1]})

    def from_frame(response, problem):
        return int(holder.scale[0]) * (1 + len(response))

    sources = {
        "a file": "score = lambda r, p: int(open('scale.txt').read()) * (1 + len(r))",
        "a helper": "import runpy\nscore = lambda r, p: runpy.run_path('h.py')['N'] * (1 + len(r))",
    }
    Path("h.py").write_text("N = 1")
    Path("r.py").write_text(sources.get(through, ""))
    reward = "r.py:score" if through in sources else from_frame
    settings = {"steps": 1, "task.workers": 0}
    train_objects(settings, reward_funcs=reward)
    train_objects(settings, reward_funcs=reward)
    Path("scale.txt").write_text("2")
    Path("h.py").write_text("N = 2")
    holder.loc[0, "scale"] = 2
    for steps in (1, 2):
        with pytest.raises(ramet.UsageError, match="now gives saved responses other scores"):
            train_objects(settings | {"steps": steps}, reward_funcs=reward)
    train_objects(settings, reward_funcs=reward, accept_changes=True)
    train_objects(settings | {"steps": 2}, reward_funcs=reward)


def test_a_changed_reward_is_noticed_in_episodes(train):
    Path("scale.txt").write_text("1")
    Path("reward.py").write_text("score = lambda r, p: p['turns'] * int(open('scale.txt').read())")
    flags = [*QUICK, "--task.environment", "guess", "--task.name", "auto", "--task.prompt", "auto"]
    train(*flags)
    train(*flags)
    Path("scale.txt").write_text("2")
    assert "other scores" in train(*flags, expect=2)[1]


def test_neither_a_reward_with_state_nor_a_judge_that_was_down_is_taken_for_a_change(train_objects):
    seen = set()

    def novelty(response, problem):
        is_new = response not in seen
        seen.add(response)
        return float(is_new)

    def judge(response, problem):
        return {"judge": 1 if Path("up").exists() else None, "length": len(response)}

    for steps in (1, 2):
        for reward in (novelty, judge):
            result = train_objects({"steps": steps, "out": reward.__name__}, reward_funcs=reward)
            assert result.history[-1]["step"] == steps
        Path("up").touch()


def test_evaluations_by_an_edited_grader_are_not_compared(train, command, llama):
    for out, reward in [("a", 0), ("b", 1)]:
        Path("reward.py").write_text(f"score = lambda r, p: {reward}")
        assert command("eval", "my.toml", "--model", llama, "--out", out)[0] == 0
    assert command("report", "a", "b", "--out", "both.html")[0] == 0
    page = Path("both.html").read_text()
    assert ("+1.000" in page, "has another task.reward" in page) == (False, True)


@pytest.mark.parametrize("peft_config", [None, LoraConfig(r=2)])
def test_a_model_in_memory_remembers_what_it_was_trained_on(llama, tmp_path, peft_config):
    def length(completions, **_):
        return [float(len(text)) for text in completions]

    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 4}
    args = GRPOConfig(str(tmp_path), max_steps=2, learning_rate=0.01, **sizes)
    first, second = [{"prompt": "0+1"}], [{"prompt": "1+1"}]
    model = AutoModelForCausalLM.from_pretrained(llama)
    trainer = GRPOTrainer(model, length, args, first, peft_config=peft_config)
    trainer.train()
    with pytest.raises(ramet.UsageError, match="trained on every problem"):
        GRPOTrainer(trainer.model, length, args, second, first).evaluate()
    args = GRPOConfig(str(tmp_path / "next"), max_steps=1, eval_strategy="steps", **sizes)
    going_on = GRPOTrainer(trainer.model, length, args, second, first)
    going_on.train()
    assert not any(name.startswith("eval/") for name in going_on.result.metrics)


def test_a_random_reward_is_not_taken_for_a_changed_one(train):
    Path("reward.py").write_text("import random\nscore = lambda r, p: random.random()")
    train(*QUICK)
    assert "Resuming after step 1" in train(*QUICK, "--steps", 2)[1]


def test_the_best_policy_is_scored_on_other_problems_than_it_was_chosen_on(train):
    write_rows(Path("rows.jsonl"), rows_of(range(40)))
    train(
        "--checkpoint.best",
        "true",
        "--checkpoint.best-by",
        "reward",
        "--eval.every",
        1,
        "--steps",
        3,
    )
    best = json.loads((RUN / "best" / "best.json").read_text())
    result = ramet.evaluate(RUN, best=True)
    scored = numbers_in(result.stages[0].rollouts)
    chosen_on = evaluated(RUN) - scored
    assert (len(scored), len(chosen_on)) == (4, 4)

    def mean(step, numbers):
        rows = read_rows(RUN / "rollouts" / f"eval-{step}.jsonl")
        rewards = [row["reward"] for row in rows if numbers_in([row]) <= numbers]
        return sum(rewards) / len(rewards)

    assert best["value"] == pytest.approx(max(mean(step, chosen_on) for step in range(4)))
    assert best["scores"]["reward"] == pytest.approx(mean(best["step"], scored))
    export = ramet.export(RUN, "export", best=True)
    assert f"{best['scores']['reward']:.3f}" in (export / "README.md").read_text()
    result = ramet.evaluate("my.toml", overrides={"model": "export"})
    assert numbers_in(result.stages[0].rollouts) == scored


@pytest.mark.parametrize("seed", [0, 1, *map(thorough, range(2, 12))])
def test_chains_of_runs_hold_out_no_trained_problem_and_touch_no_foreign_file(train, llama, seed):
    """Each model's trained problems are tracked here, from the prompts that its steps saved."""
    rng = random.Random(seed)
    data, unused = set(range(30)), iter(range(30, 1000))
    seen = {str(llama): set()}
    runs, foreign = {}, {}

    def change_data():
        data.difference_update(rng.sample(sorted(data), rng.randrange(4)))
        data.update(next(unused) for _ in range(rng.randrange(4, 12)))
        question = rng.choice(["{}+1?", "{} + 1?", " {} +1 ? "])
        write_rows(Path("rows.jsonl"), rows_of(rng.sample(sorted(data), len(data)), question))

    def run_steps(name):
        start, steps = runs[name]
        flags = ["--rollout.prompts", 16, "--rollout.samples", 2, "--checkpoint.keep", 1]
        train(*QUICK, *flags, "--model", start, "--out", name, "--steps", steps, "--accept-changes")
        files = Path(name, "rollouts").glob("train-*.jsonl")
        trained = seen.setdefault(f"{name}/model", set(seen[start]))
        trained |= numbers_in(row for file in files for row in read_rows(file))
        for file in Path(name, "rollouts").glob("eval-[0-9]*.jsonl"):
            assert not numbers_in(read_rows(file)) & trained, file

    def start_run():
        name = f"run-{len(runs)}"
        runs[name] = [list(seen)[-1] if rng.random() < 0.7 else rng.choice(list(seen)), 1]
        run_steps(name)

    def extend():
        name = rng.choice(list(runs))
        runs[name][1] += 1
        run_steps(name)

    def export():
        name, out = rng.choice(list(runs)), f"export-{len(seen)}"
        ramet.export(name, out)
        seen[out] = set(seen[f"{name}/model"])

    def evaluate():
        model = rng.choice(list(seen))
        overrides = {"model": model, "eval.samples": 1, "rollout.max_tokens": 2}
        overrides |= rng.choice([{}, {"task.eval": "rows.jsonl"}])
        result = ramet.evaluate("my.toml", overrides=overrides)
        assert not numbers_in(result.stages[0].rollouts) & seen[model]

    def leave_a_file():
        folder = rng.choice(sorted(path for path in Path().rglob("*") if path.is_dir()))
        path = folder / rng.choice(
            ["notes.txt", "model.gguf", ".notes.partial", "eval-notes.jsonl"]
        )
        foreign[path] = f"{rng.random()}\n"
        path.write_text(foreign[path])

    others = rng.choices([start_run, extend, export, evaluate], k=4)
    for action in [start_run, extend, export, start_run, evaluate, *others]:
        change_data()
        action()
        assert {path: path.read_text() for path in foreign} == foreign
        for _ in range(4):
            leave_a_file()
