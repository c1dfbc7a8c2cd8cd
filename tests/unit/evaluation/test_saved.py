"""Signatures, the figures that count them, and evaluation from a file of responses."""

import csv
from pathlib import Path

import pytest
from helpers.runs import RUN, column
from helpers.tiny import read_rows, write_rows

import ramet


def saved_metrics(command, *arguments):
    code, out, err = command("eval", *arguments, "--out", "saved")
    assert code == 0, err
    [metrics] = read_rows(Path("saved/metrics.jsonl"))
    Path("saved").rename(f"saved-{len(list(Path().iterdir()))}")
    return metrics, out, err


def test_a_runs_own_rollouts_give_its_metrics_again_with_no_model(train, command):
    train("--steps", 1, "--eval.problems", 2)
    logged = read_rows(RUN / "metrics.jsonl")[-1]
    assert (logged["eval/skipped"], logged["train/clusters@4"] > 1) == (1, True)
    for flags in ([], ["--task.name", "gsm8k"]):
        scores, out, _ = saved_metrics(command, RUN / "rollouts" / "eval-1.jsonl", *flags)
        wanted = {key: value for key, value in logged.items() if key.startswith("eval/")}
        for name in ("entropy", "greedy", "greedy_low", "greedy_high"):
            del wanted[f"eval/{name}"]
        assert scores == wanted | {"step": 0, "eval/skipped": 0}
        assert "clusters@4" in out
    code, _, err = command("grade", "gsm8k", RUN / "rollouts" / "eval-1.jsonl")
    assert (code, "is the model's and not the right one" in err) == (2, True)


@pytest.mark.parametrize("style", ["think", "direct"])
@pytest.mark.parametrize("form", ["rows", "lists", "csv"])
def test_responses_are_graded_and_grouped(command, style, form):
    answers = {6: ["1+2+3", "3+2+1", "1*2*3", "1+2"], 7: ["2*3+1", "1+2+3", "1+2+3", "x"]}
    rows = [
        {
            "nums": [1, 2, 3],
            "target": target,
            "responses": [f"<think>So {a}</think><answer>{a}</answer>" for a in own],
        }
        for target, own in answers.items()
    ]
    if form != "lists":
        rows = [
            {"nums": [1, 2, 3], "target": r["target"], "response": r["responses"][i]}
            for i in range(4)
            for r in rows
        ]
    file = write_rows(Path("r.jsonl"), rows)
    if form == "csv":
        with open(file := "r.csv", "w", newline="") as table:
            csv.writer(table).writerows([rows[0], *(row.values() for row in rows)])
    scores, _, _ = saved_metrics(command, file, "--task.style", style)
    names = ["problems", "pass@1", "pass_gain@4", "valid", "solutions@4", "correct_clusters@4"]
    assert [scores[f"eval/{name}"] for name in names] == [2, 0.5, 0.5, 0.75, 1.5, 1.5]
    assert scores["eval/clusters@4"] == 2


def test_two_problems_with_one_text_stay_two_and_uneven_counts_are_said(command):
    rows = [
        {"id": i // 3, "question": "1+1?", "answer": 2, "response": f"#### {i}"} for i in range(5)
    ]
    file = write_rows(Path("r.jsonl"), rows)
    scores, _, err = saved_metrics(command, file, "--task.name", "gsm8k")
    assert (scores["eval/problems"], scores["eval/pass@2"]) == (2, pytest.approx(1 / 3))
    assert "from 2 to 3 responses" in err
    assert "has only 2" in command("eval", file, "--task.name", "gsm8k", "--eval.k", 3)[2]
    assert (
        ramet.evaluate(
            write_rows(
                Path("own.jsonl"),
                [
                    {"problem": "a", "response": "Yes", "correct": "TRUE"},
                    {"problem": "a", "response": "No", "correct": 0},
                ],
            )
        ).metrics["eval/max@1"]
        == 0.5
    )


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"response": "a", "correct": True}, [], "Give every row a `problem_id`"),
        ({"response": "a", "answer": 1}, ["--task.name", "gsm8k"], "Give every row a `problem_id`"),
        ({"id": 1, "responses": ["a", "b"], "correct": True}, [], "one value for each response"),
        ({"id": 1, "response": [{"role": "assistant"}], "correct": 1}, [], "should be text"),
        ({"id": 1, "response": "a", "correct": 1, "reward": "0,5"}, [], "`reward` is '0,5'"),
        ({"id": 1, "response": "a", "correct": 1}, ["--eval.families", "verify"], "other families"),
        ({"n": None, "response": "a", "correct": 1}, ["--task.columns.id", "n"], "has no `id`"),
        ({"problem": 1, "response": "a", "correct": "maybe"}, [], "line 1: `correct` is 'maybe'"),
        ({"problem": 1, "correct": True}, [], "no column 'response'"),
        ({"problem": 1, "response": "a", "answer": 1}, [], "--task.name"),
        (
            {"problem": 1, "response": "a", "correct": 1},
            ["--curriculum.category", "x"],
            "columns are",
        ),
    ],
)
def test_a_file_that_cannot_be_evaluated_is_explained(command, row, flags, message):
    code, _, err = command("eval", write_rows(Path("r.jsonl"), [row]), *flags)
    assert (code, message in err) == (2, True), err


@pytest.mark.parametrize("graded", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        lambda problem, sample: None,
        lambda problem, sample: sample,
        lambda problem, sample: problem % 2,
        lambda problem, sample: "" if sample else problem,
        lambda problem, sample: 3 * problem + sample,
        lambda problem, sample: float(problem) if sample else problem,
    ],
)
def test_an_id_column_that_does_not_name_problems_is_not_believed(command, graded, name):
    rows = [
        {
            "id": name(p, s),
            "Question": f"{p}?",
            "Answer": 0,
            "Completion": f"#### {p + s}",
            "Correct": p + s == 0,
        }
        for p in range(4)
        for s in range(3)
    ]
    code, _, err = command(
        "eval",
        write_rows(Path("r.jsonl"), rows),
        "--out",
        "once",
        *["--task.name", "gsm8k"] * graded,
    )
    assert code == 0, err
    for scores in (
        read_rows(Path("once/metrics.jsonl"))[0],
        saved_metrics(command, "once/rollouts/eval-0.jsonl")[0],
    ):
        assert (scores["eval/problems"], scores["eval/pass@3"]) == (4, 0.25)


def test_a_response_that_breaks_the_reward_is_left_out_and_counted(command):
    Path("r.py").write_text("def score(response, problem):\n    return float(int(response) == 1)")
    rows = [{"question": "So?", "response": response} for response in "1x0"]
    flags = [write_rows(Path("a.jsonl"), rows), "--task.reward", "r.py:score"]
    metrics, _, err = saved_metrics(command, *flags)
    assert (metrics["eval/pass@1"], metrics["eval/ungraded"]) == (0.5, 1)
    assert "ValueError" in err
    assert "failed on 1 of 3" in command("eval", *flags, "--task.max_failures", 0.2)[2]


def test_one_text_with_two_answers_is_two_problems(command):
    rows = [{"problem": "Which?", "answer": i // 2, "response": "#### 0"} for i in range(4)]
    scores, _, _ = saved_metrics(command, write_rows(Path("r.jsonl"), rows), "--task.name", "gsm8k")
    assert (scores["eval/problems"], scores["eval/pass@2"]) == (2, 0.5)


def test_lists_of_responses_join_by_their_id(command):
    shard = {"uid": "a", "responses": ["x", "y"], "acc": [0, 0], "tokens": [12.0, "1,200"]}
    rows = [shard, shard | {"acc": [1, 0]}]
    flags = ["--task.columns.correct", "acc"]
    scores, out, _ = saved_metrics(command, write_rows(Path("r.jsonl"), rows), *flags)
    assert [scores[f"eval/{n}"] for n in ("problems", "skipped", "pass@4", "length")] == [
        1,
        0,
        1,
        606,
    ]
    assert "held-out" not in out


def test_rollouts_are_neither_pooled_nor_silently_left_ungraded(train, command):
    train("--steps", 1)
    assert "several steps" in command("eval", "--eval.responses", RUN / "rollouts")[2]
    _, _, err = command(
        "eval", RUN / "rollouts" / "eval-1.jsonl", "--task.reward", "reward.py:score"
    )
    assert "cannot be graded anew" in err


def test_a_run_is_evaluated_though_only_its_training_problems_have_the_category(train, command):
    write_rows(Path("rows.jsonl"), [{"question": f"{i}?", "n": i % 2} for i in range(4)])
    held = write_rows(Path("held.jsonl"), [{"question": "Why?"}])
    train("--curriculum.category", "n", "--task.eval", held, "--steps", 1)
    assert command("eval", "run")[0] == 0


def test_no_solution_at_all_is_counted_as_none(command):
    file = write_rows(Path("r.jsonl"), [{"nums": [1, 2], "target": 3, "response": "Hm"}])
    assert saved_metrics(command, file)[0]["eval/solutions@1"] == 0


def test_a_signature_of_ones_own(train, command):
    Path("own.py").write_text(
        "same = lambda r, p: {'b', 'a'}\nnone = lambda r, p: ()\nodd = lambda r, p: print"
    )
    train("--eval.signature", "own.py:same", "--steps", 1)
    assert column("eval/clusters@4") == column("train/clusters@4") == [1]
    file = RUN / "rollouts" / "eval-1.jsonl"
    assert (
        saved_metrics(command, file, "--eval.signature", "own.py:none")[0]["eval/clusters@4"] == 0
    )
    assert "Return text" in command("eval", file, "--eval.signature", "own.py:odd")[2]
