"""Whole runs of a tiny model, through the command line and the Python API."""

import json
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from helpers import ROOT
from helpers.runs import REWARD, RUN, column, contents, gain
from helpers.tiny import THINKING_TEMPLATE, read_rows, save_tiny, stock_model, write_rows
from safetensors.torch import load_file
from transformers import AutoTokenizer

import ramet
from ramet.inference.engine import Engine
from ramet.learner.learner import Learner
from ramet.metrics.summary import print_summary
from ramet.rewards.grader import Grader
from ramet.runs.folder import RunFolder, lock_folder
from ramet.tasks.countdown.task import Countdown


@pytest.mark.parametrize(
    "flags", [["--precision", "bf16"], ["--optim.minibatches", "2"], ["--model", "hybrid"]]
)
def test_the_reward_rises(train, flags):
    save_tiny("hybrid", "lfm2")
    train("--steps", 30, "--rollout.samples", 8, "--eval.every", 0, *flags)
    assert gain(RUN) > 0.4


def test_the_run_folder_and_the_output(train):
    out, err = train("--warmstart.steps", 2, "--steps", 5)
    assert {path.name for path in RUN.iterdir()} == {
        "report.html",
        *("config.toml", "run.json", "train.log", "metrics.jsonl", "lineage.json", "grading.json"),
        *("rollouts", "checkpoints", "model", ".lock", ".ramet-files.json"),
    }
    assert {path.name for path in (RUN / "checkpoints").iterdir()} == {"step-4", "step-5"}
    info = json.loads((RUN / "run.json").read_text())
    assert (info["format"], info["resolved"]["precision"], info["fast_path"]) == (3, "fp32", True)

    metrics = read_rows(RUN / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [0, 1, 2, 3, 4, 5]
    assert [row["step"] for row in metrics if "eval/max@4" in row] == [0, 2, 4, 5]
    assert "base/pass@1" in metrics[0]
    rows = read_rows(RUN / "rollouts" / "train-3.jsonl")
    assert [row["group"] for row in rows] == [0] * 4 + [1] * 4 + [2] * 4
    assert metrics[3]["train/reward"] == pytest.approx(fmean(r["rewards"]["score"] for r in rows))
    assert metrics[3]["tokens/completion"] == sum(row["tokens"] for row in rows)
    assert sum(row["advantage"] for row in rows) == pytest.approx(0, abs=1e-4)

    held_out = {row["prompt"] for row in read_rows(RUN / "rollouts" / "eval-5.jsonl")}
    trained = {r["prompt"] for path in RUN.glob("rollouts/train-*") for r in read_rows(path)}
    assert (len(held_out), len(trained), held_out & trained) == (3, 12, set())

    assert all(words in out for words in ("base model", "warm start", "RL step 5", "pass@4"))
    assert all(words in err for words in ("Step 5/5", "tokens/s", "left"))
    assert "\x1b" not in out + err
    assert "Step 5/5" in (RUN / "train.log").read_text()


def test_a_terminal_gets_a_bar_in_place_of_a_line_a_step(train, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, err = train()
    assert "\N{BOX DRAWINGS HEAVY HORIZONTAL}" in err
    assert "Step 1/4" not in err
    assert "Step 1/4" in (RUN / "train.log").read_text()


@pytest.mark.parametrize("stops", [[2], [5], [4, 6]])
def test_the_same_command_resumes_to_the_same_result(train, monkeypatch, stops):
    """An epoch is four steps, so these stops resume before, at and after its end."""
    flags = ["--steps", 7, "--warmstart.steps", 2, "--optim.schedule", "linear"]
    train(*flags, "--out", "whole")
    waiting, step = list(stops), Learner.step

    def interrupted(learner, number, groups):
        if number in waiting:
            waiting.remove(number)
            raise KeyboardInterrupt
        return step(learner, number, groups)

    monkeypatch.setattr(Learner, "step", interrupted)
    for _ in stops:
        assert "ramet train my.toml --steps 7" in train(*flags, expect=130)[1]
        with (RUN / "metrics.jsonl").open("a") as file:
            file.write('{"step": 9, "cut off')
    out, err = train(*flags)
    assert "Resuming after step" in err
    assert "base model" in out
    assert contents(RUN) == contents(Path("whole"))


def test_a_finished_run_is_left_as_it_is_and_can_be_extended(train, command):
    train("--steps", 6, "--out", "whole")
    train()
    before = contents(RUN)
    assert command("train", "run/config.toml")[0] == 0
    assert contents(RUN) == before
    train("--steps", 6)
    assert contents(RUN, extended_at=4) == contents(Path("whole"))
    assert [step for step, score in enumerate(column("eval/greedy"), 1) if score is not None] == [
        4,
        6,
    ]


def test_a_different_run_does_not_take_over_the_folder(train):
    train()
    before = contents(RUN)
    assert "optim.lr was 0.01 and is now 0.5" in train("--optim.lr", 0.5, expect=2)[1]
    assert "past the 2" in train("--steps", 2, expect=2)[1]
    shutil.copy("rows.jsonl", "moved.jsonl")
    train("--task.train", "moved.jsonl")
    Path("reward.py").write_text(REWARD + "# edited")
    assert "contents of task.reward have changed" in train(expect=2)[1]
    assert contents(RUN) == before
    assert "Resuming although" in train("--accept-changes", "--steps", 5)[1]


def test_folders_that_cannot_be_used_are_refused_untouched(train):
    RUN.mkdir()
    (RUN / "thesis.txt").touch()
    assert "already holds something else" in train(expect=2)[1]
    assert "cannot be made" in train("--out", "run/thesis.txt/inside", expect=2)[1]
    (RUN / "run.json").write_text('{"format": 99}')
    assert "newer ramet" in train(expect=2)[1]
    assert {path.name for path in RUN.iterdir()} == {"thesis.txt", "run.json"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "./nowhere"], "no such folder"),
        (["--model", "."], "cannot be loaded"),
        (["--rollout.max-tokens", 500], "reads 512 at most"),
        (["--device", "cuda:99"], "finds no cuda:99"),
        (["--task.prompt", "{questoin}"], "the columns are: question, answer"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(train, flags, message):
    _, err = train(*flags, expect=2)
    assert message in err
    assert "Loading" not in err
    assert not RUN.exists()


def test_a_setting_that_has_lost_a_backslash_is_refused(train):
    assert "task.system has a control" in train("--task.system", "In \boxed{}.", expect=2)[1]


def test_a_weight_for_no_reward_is_refused(train):
    assert "Did you mean 'score'?" in train("--task.weights.scor", 2, expect=2)[1]


def test_a_run_without_a_learning_signal_says_so_once(train):
    Path("reward.py").write_text("def score(response, problem):\n    return 0.35")
    assert train("--steps", 5)[1].count("nothing is learned") == 1


def test_settings_that_cannot_do_what_was_meant_are_pointed_out(train):
    flags = ["--task.style", "direct"]
    _, err = train(*flags, "--steps", 0)
    assert "task.style is for Countdown" in err


def test_a_folder_in_use_is_refused(train):
    train()
    with lock_folder(RUN):
        assert "Another run is using" in train("--steps", 5, expect=2)[1]


def test_a_resume_that_fails_leaves_the_run_as_it_was(train):
    train()
    other = save_tiny("other", hidden_size=16)
    assert "another model's" in train("--model", other, "--accept-changes", expect=2)[1]
    assert "Resuming after step 4" in train()[1]


def test_eval_does_not_take_the_final_model_of_before_an_extension(train, command):
    train()
    reward = Path("reward.py").read_text()
    Path("reward.py").write_text("def score(response, problem):\n    raise ValueError")
    train("--steps", 9, "--accept-changes", expect=2)
    Path("reward.py").write_text(reward)
    assert "has not finished, so its checkpoint of step 4 is used" in command("eval", "run")[2]


def test_eval_takes_a_file_of_settings_only_with_a_model(train, command, llama):
    assert "Give the run's folder" in command("eval", "my.toml")[2]
    assert "On 3 held-out problems" in command("eval", "my.toml", "--model", llama)[1]
    assert not RUN.exists()  # The file's `out` is for training.


def test_eval_leaves_out_what_the_run_was_trained_on(train, command):
    train("--task.eval", "rows.jsonl")
    _, out, err = command("eval", "run")
    assert "trained on 12 of these problems" in err
    assert "On 3 held-out problems" in out
    write_rows(Path("rows.jsonl"), [{"question": f"{i}+1?"} for i in range(30)])
    assert "On 18 held-out problems" in command("eval", "run")[1]


def test_a_change_in_generated_problems_is_noticed(command, llama, monkeypatch):
    flags = ["--model", llama, "--steps", 0, "--eval.every", 0, "--task.puzzles.count", 20]
    assert command("train", *flags)[0] == 0
    puzzles = [{"nums": [1, n], "target": n} for n in range(20)]
    monkeypatch.setattr(Countdown, "problems", lambda task: puzzles)
    assert "contents of task.train have changed" in command("train", *flags)[2]


def test_divergence_and_lack_of_memory_name_the_settings(train, monkeypatch):
    assert "lower optim.lr" in train("--optim.lr", 1e30, expect=2)[1]

    def fail(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Learner, "step", fail)
    assert "Lower optim.pack_tokens" in train(expect=2)[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("grade = lambda s, r, p: p['gold']", "t.py, line 5)"),
        ("grade = lambda s, r, p: 1.0", "Return a ramet.Verdict"),
        ("grade = lambda s, r, p: ramet.Verdict(1.0, True)", "rewards is 1.0"),
        ("grade = lambda s, r, p: ramet.Verdict({'a': 1}, 0.5)", "correct is 0.5"),
        ("prompt = lambda s, p: [p]", "should have a `role`"),
        ("stop = ['a', 'b']", "should each be one text"),
    ],
)
def test_a_mistake_in_a_users_task_is_explained(train, line, message):
    start = (
        "import ramet\nclass T(ramet.Task):\n prompt = lambda s, p: p['question']\n grade = 0\n "
    )
    Path("t.py").write_text(start + line)
    flags = ["--task.name", "t.py:T", "--task.reward", "[]", "--task.prompt", "auto"]
    assert message in train(*flags, expect=2)[1]


def test_further_sets_are_reported_apart_with_their_own_prompt_and_grader(train, command):
    rows = [{"problem": f"{i}x?", "answer": f"{i}x", "level": i % 2} for i in range(5)]
    write_rows(Path("m.jsonl"), rows)
    write_rows(Path("hard.jsonl"), [{"question": "3+1?"}, {"question": "Why?"}])
    flags = ["--eval.sets.math500", "m.jsonl", "--eval.sets.hard", "hard.jsonl", "--steps", 1]
    out, err = train(*flags, "--task.holdout", 1, "--task.workers", 4)
    last = read_rows(RUN / "metrics.jsonl")[-1]
    counts = [
        last[f"eval/{name}problems"] for name in ("", "math500/", "hard/", "math500/category/1/")
    ]
    assert counts == [1, 5, 2, 2]
    row = read_rows(RUN / "rollouts" / "math500" / "eval-1.jsonl")[0]
    assert "boxed" in row["prompt"]
    assert list(row["rewards"]) == ["accuracy", "format"]
    assert list(read_rows(RUN / "rollouts" / "hard" / "eval-1.jsonl")[0]["rewards"]) == ["score"]
    assert "1 training problems are also in the evaluation set hard" in err
    for text in (out, command("eval", "run")[1]):
        assert "On 5 math500 problems" in text
        assert "pass@1, 1 (n=2)" in text


def test_a_benchmark_is_evaluated_whole(command, llama):
    write_rows(Path("m.jsonl"), [{"problem": f"{i}?", "answer": i} for i in range(30)])
    flags = [
        "--model",
        llama,
        "--task.name",
        "aime24",
        "--task.train",
        "m.jsonl",
        "--eval.max-tokens",
        2,
    ]
    assert "On 30 held-out problems" in command("eval", *flags)[1]
    assert "On 6 held-out problems" in command("eval", *flags, "--task.split", "file_order")[1]


def test_worker_processes_change_no_result(train):
    train("--out", "inline")
    train("--task.workers", 8)
    assert contents(RUN) == contents(Path("inline"))


def test_time_outs_are_counted_in_the_metrics(train):
    Path("reward.py").write_text(
        "def score(r, p):\n    while len(r) % 2:\n        pass\n    return 1"
    )
    _, err = train("--task.workers", 16, "--task.timeout", 2, "--steps", 1, "--eval.every", 0)
    rows = read_rows(RUN / "rollouts" / "train-1.jsonl")
    assert [row["timed_out"] for row in rows] == [len(row["response"]) % 2 == 1 for row in rows]
    assert (
        read_rows(RUN / "metrics.jsonl")[1]["train/timeouts"]
        == sum(r["timed_out"] for r in rows)
        > 0
    )
    assert "ran out of time" in err


def test_grading_starts_while_other_responses_are_still_generated(train, monkeypatch):
    events, start, step = [], Grader.start, Engine.step
    monkeypatch.setattr(Grader, "start", lambda *a: events.append("grade") or start(*a))
    monkeypatch.setattr(Engine, "step", lambda *a: events.append("decode") or step(*a))
    train("--steps", 1, "--eval.every", 0, "--rollout.max-tokens", 200)
    assert "decode" in events[events.index("grade") :]


def test_epochs(train):
    train("--epochs", 1.5)
    assert read_rows(RUN / "metrics.jsonl")[-1]["step"] == 6
    assert ramet.load_config(RUN / "config.toml").epochs == 1.5


def test_a_run_in_which_every_rollout_is_truncated_and_masked(train, llama):
    _, err = train("--rollout.truncated", "mask", "--rollout.max-tokens", 1, "--steps", 1)
    last = read_rows(RUN / "metrics.jsonl")[-1]
    assert (last["train/truncated"], last["train/grad_norm"]) == (1, 0)
    assert "rollout.max_tokens" in err
    before, after = (load_file(Path(p, "model.safetensors")) for p in (llama, RUN / "model"))
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_eval_repeats_the_runs_last_evaluation(train, command):
    train()
    code, out, _ = command("eval", "run", "--out", "again")
    assert code == 0
    assert "pass@4" in out
    saved = read_rows(Path("again/rollouts/eval-0.jsonl"))
    assert saved == read_rows(RUN / "rollouts" / "eval-4.jsonl")


@pytest.mark.parametrize("frame", ["chat", "plain", "raw"])
def test_the_saved_model_renders_the_training_prompt_by_itself(train, frame):
    save_tiny("thinker", template=THINKING_TEMPLATE + "\n")
    flags = [
        "--task.frame",
        frame,
        "--task.system",
        "It's {{ 1 }}\n",
        "--task.reply-prefix",
        "So\\",
    ]
    flags += ["--task.template-args.enable_thinking", "false"] * (frame == "chat")
    train("--model", "thinker", "--steps", 1, *flags)
    row = read_rows(RUN / "rollouts" / "train-1.jsonl")[0]
    question = read_rows(Path("rows.jsonl"))[int(row["problem"].split(":")[1]) - 1]["question"]
    tokenizer = AutoTokenizer.from_pretrained(RUN / "model")
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(inputs["input_ids"][0]) == row["prompt"]
    assert (
        stock_model(RUN / "model").generate(**inputs).shape[1] <= inputs["input_ids"].shape[1] + 6
    )

    train("--model", "run/model", "--out", "next", "--steps", 1, *flags[2:])
    assert read_rows(Path("next/rollouts/train-1.jsonl"))[0]["prompt"] == row["prompt"]


def test_the_python_api_and_the_default_folder(train, llama):
    result = ramet.train(ramet.load_config("my.toml", {"out": "auto", "seed": 3}))
    assert result.out == Path(f"runs/gsm8k-{Path(llama).name}-grpo-3")
    assert result.metrics == RunFolder(result.out).metrics()[-1]
    assert [stage.name for stage in result.stages] == ["base model", "RL step 4"]
    assert ramet.evaluate(result.out).metrics["eval/max@4"] == result.metrics["eval/max@4"]


def test_a_models_text_cannot_steer_the_terminal(train, capsys):
    result = ramet.train("my.toml")
    for row in result.stages[-1].rollouts:
        row["response"] = "\x1b]0;title\x07[/bold] :smile:"
    capsys.readouterr()
    print_summary(result.stages, result.metrics, result.out)
    assert r"\x1b]0;title\x07[/bold] :smile:" in capsys.readouterr().out


def test_the_summary_shows_questions_without_their_frame(train, capsys):
    result = ramet.train(ramet.load_config("my.toml", {"steps": 1}))
    for row in result.stages[-1].rollouts:
        row["prompt"] = f"<|user|>\nIs {row['problem']} <b>?<|end|>\n<|assistant|>"
    print_summary(result.stages, result.metrics, result.out)
    assert f"\n\nIs {row['problem']} <b>?\n" in capsys.readouterr().out


@pytest.mark.parametrize("example", ["gsm8k.toml", "sorting.toml"])
def test_the_examples_run(command, llama, example):
    write_rows(Path("rows.jsonl"), [{"question": f"{i}+1?", "answer": i + 1} for i in range(5)])
    flags = ["--task.train", "rows.jsonl"] * (example == "gsm8k.toml")
    flags += ["--steps", 1, "--rollout.max-tokens", 4, "--eval.problems", 2, "--warmstart.steps", 1]
    code, out, err = command("train", ROOT / "examples" / example, "--model", llama, *flags)
    assert code == 0, err
    assert "RL step 1" in out


def test_eval_on_another_task_leaves_the_runs_reward_behind(train, command):
    Path("reward.py").write_text("score = lambda r, p: 1")
    train("--steps", 1)
    path = write_rows(Path("math.jsonl"), [{"problem": "So?", "answer": "x^2"}])
    _, _, err = command("eval", "run", "--task.name", "math500", "--task.eval", path, "--out", "e")
    assert "graded by the task math500" in err
    assert read_rows(Path("e/metrics.jsonl"))[0]["eval/pass@1"] == 0


def test_long_prompts_can_be_left_out_and_counted(train):
    write_rows(Path("rows.jsonl"), [{"question": "?" * 40 * i, "answer": 1} for i in range(1, 16)])
    assert "rollout.max_prompt_tokens" in train("--task.holdout", 0, "--eval.every", 0, expect=2)[1]
    _, err = train("--task.holdout", 0, "--eval.every", 0, "--rollout.max-prompt-tokens", 150)
    assert "Left out 12 training problems" in err
    assert json.loads((RUN / "run.json").read_text())["problems"] == {"train": 3, "left_out": 12}


def test_prepare_checks_a_run_and_starts_none(train):
    assert "can start" in train("--prepare")[0]
    assert "reads 512 at most" in train("--prepare", "--rollout.max-tokens", 600, expect=2)[1]
    assert not RUN.exists()


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--optim.lr", 1e6], "Did you mean 1e-06?"),
        (["--optim.warmup", 9], "longer than the run"),
        (["--eval.temperature", 0], "pass@k is pass@1"),
        (["--eval.samples", 1000], "The evaluations generate 9,000 responses"),
    ],
)
def test_a_setting_that_is_probably_a_slip_is_pointed_out(train, flags, warning):
    assert warning in train("--prepare", *flags)[1]


def test_a_reward_that_is_never_earned_and_truncated_evaluations_are_pointed_out(train):
    Path("reward.py").write_text("score = lambda r, p: {'accuracy': 0, 'format': sum(r.encode())}")
    _, err = train()
    assert re.search(r"reward [\d.]+ \(accuracy 0.00, format [\d.]+\)", err)
    assert err.count("one reward has been 0") == err.count("Raise eval.max_tokens") == 1


def test_a_model_that_training_has_destroyed_is_not_blamed_on_the_reward(train):
    Path("reward.py").write_text(
        "def score(completions, trainer_state):\n"
        "    return [i * (not trainer_state.global_step) for i in range(len(completions))]"
    )
    _, err = train()
    assert ("lower optim.lr" in err, "Check the reward" in err) == (True, False)


def test_saved_rollouts_have_the_gold_and_the_teachers_gap_and_the_very_text(train):
    Path("reward.py").write_text("score = lambda r, p: {'score': len(r), 'feedback': 'No.'}")
    start = "sk-" + "Ab1" * 10
    write_rows(Path("rows.jsonl"), [{"question": f"{start}{i}", "answer": 7} for i in range(9)])
    train("--algorithm.name", "sdpo", "--steps", 1)
    rows = read_rows(RUN / "rollouts" / "train-1.jsonl")
    assert all(row["ground_truth"] == "7" and start in row["prompt"] for row in rows)
    assert fmean(row["teacher_gap"] for row in rows) == pytest.approx(
        column("train/teacher_gap")[0], rel=1e-4
    )
