"""A row's content reaches the model whole, or the row is refused."""

import json
import shlex
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from helpers.runs import RUN
from helpers.tiny import make_tokenizer, naive_logprobs, read_rows, stock_model, write_rows

import ramet
from ramet.cli.overrides import parse_config
from ramet.data.keys import History
from ramet.data.mix import load_mix
from ramet.rollout.mix import open_tasks
from ramet.tasks.prompts import build_messages
from ramet.trl import GRPOConfig, GRPOTrainer

PLAIN = {"question": "So?", "answer": "1"}
OWN_REWARD = ["--task.name", "auto", "--task.reward", "r.py:score"]


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    """Each row's task and the text of its prompt. Text stands for a CSV file."""
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text("score = lambda r, p: 1")

    def read(rows, *flags):
        path = Path("a.csv" if isinstance(rows, str) else "a.jsonl")
        path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        name = [] if "--task.name" in flags else ["--task.name", "gsm8k"]
        config = parse_config([*name, "--task.train", str(path), "--task.holdout", "0", *flags])
        with open_tasks(config) as tasks:
            problems = load_mix(
                config.task, {"": tasks}, {}, "auto", History(), training=True
            ).train
            texts = [[m["content"] for m in build_messages(tasks[p.kind], p)] for p in problems]
        return [(p.kind, "\n".join(text)) for p, text in zip(problems, texts, strict=True)]

    return read


@pytest.mark.parametrize("flags", [[], OWN_REWARD])
@pytest.mark.parametrize(
    ("blank", "name", "cell", "text"),
    [
        ({"Body": "", "Question": "So?", "Answer": 1}, "Body", "Ann has 3.", "Ann has 3."),
        ({"instruction": "Add.", "input": "", "answer": 1}, "input", "2 and 5", "2 and 5"),
        (PLAIN | {"context": None}, "context", "It\nrains.", "It\nrains."),
        (PLAIN | {"passages": []}, "passages", ["Up.", "Down."], "Up. Down."),
        (PLAIN | {"choices": float("nan")}, "choices", ["red", "blue"], "red blue"),
        (PLAIN, "text", "Ann beat Bob.", "Ann beat Bob."),
        (PLAIN, "schema", "t(a int)", "t(a int)"),
        (PLAIN, "opa", "Ulna", "Ulna"),
        (PLAIN, "sol2", "Use a fork.", "Use a fork."),
        (PLAIN, "answer_choices", ["red", "blue"], "red blue"),
        (PLAIN, "system_prompt", "Be brief.", "Be brief."),
    ],
)
def test_content_in_any_row_is_refused_until_it_is_shown_or_hidden(
    prompts, flags, blank, name, cell, text
):
    rows = [blank, blank | {name: cell}]
    with pytest.raises(ramet.UsageError, match=f"line 2: .* not see the column '{name}'") as error:
        prompts(rows, *flags)
    [(_, bare)] = prompts(rows[:1], *flags)
    for lifted in (["--task.hidden", name], ["--task.strict", "false"]):
        assert [prompt for _, prompt in prompts(rows, *flags, *lifted)] == [bare, bare]
    advised = shlex.split(str(error.value).partition("such as ")[2].partition(". If it is")[0])
    shown = prompts([{name: None} | blank, rows[1]], *flags, "--task.prompt", *advised)
    wording = bare.replace("\n", " ")
    assert [prompt for _, prompt in shown] == [f" {wording}", f"{text} {wording}"]


def test_a_prompt_of_ones_own_does_not_excuse_what_it_leaves_out(prompts):
    with pytest.raises(ramet.UsageError, match="'Body'"):
        prompts([PLAIN | {"Body": "Ann has 3."}], "--task.prompt", "Think. {question}")


def test_options_reach_the_model_under_ones_own_reward(prompts):
    row = {"question": "Which?", "A": "red", "B": "blue", "answer": "B"}
    with pytest.raises(ramet.UsageError, match=r"--task\.name choice"):
        prompts([row], *OWN_REWARD)
    [(_, prompt)] = prompts([row], "--task.name", "choice", *OWN_REWARD[2:])
    assert prompt.startswith("Which?\n\nA: red\nB: blue\n")
    statements = {"question": "True?\nA. Up\nB. Down", "choices": ["Both", "None"], "answer": 0}
    with pytest.raises(ramet.UsageError, match="'choices'"):
        prompts([statements], "--task.name", "choice")


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Ann has  3.\nSo?", "context": "Ann has 3.", "answer": 1},
        {"input": [{"role": "user", "content": "So?"}], "answer": 1},
        PLAIN | {"tests": ["assert 1"], "rationale": "Because.", "image": None, "images": "[]"},
        PLAIN | {"solution": "x = 1\neq = Eq(x, 1)\n\text = 2"},
        {"question": "Fix <image>a</image>.", "answer": 1},
    ],
)
def test_what_is_shown_already_or_is_no_part_of_the_problem_passes(prompts, row):
    assert len(prompts([row], *OWN_REWARD)) == 1


def chat(content, **more):
    return [{"role": "user", "content": content, **more}]


NOT_TEXT = [
    ({"prompt": chat("So?"), "image": "a.png"}, "`image`"),
    ({"prompt": chat("So?"), "images": [{"path": "a.png"}]}, "`images`"),
    ({"prompt": chat("<image>\nSo?")}, "`image`"),
    ({"prompt": chat("See <image 1>.")}, "`image`"),
    ({"prompt": chat("So?", images=["a.png"])}, "no file"),
    ({"prompt": chat([{"type": "image", "text": ""}, {"type": "text", "text": "So?"}])}, "image"),
]


@pytest.mark.parametrize(("row", "named"), NOT_TEXT)
def test_what_is_not_text_is_refused(prompts, llama, row, named):
    verl = {"data_source": "gsm8k", "reward_model": {"ground_truth": "1"}}
    for rows in ([PLAIN, row | {"answer": 1}], [row | verl]):
        with pytest.raises(ramet.UsageError, match=f"line {len(rows)}: .*{named}"):
            prompts(rows)
    arguments = GRPOConfig("out", max_steps=1, num_generations=2)
    rows = [{"prompt": chat("Well?")}] * 7 + [row]
    with pytest.raises(ramet.UsageError, match=f"row 8: .*{named}"):
        GRPOTrainer(llama, lambda completions, **_: [0] * 2, arguments, rows).train()


def test_a_picture_that_is_not_needed_can_be_hidden(prompts):
    row = {"question": "<image> So?", "answer": 1, "Image": "a.png"}
    assert len(prompts([row], "--task.hidden", "image")) == 1


@pytest.mark.parametrize(
    "row",
    [
        PLAIN | {"answer": "\frac{1}{2}"},
        PLAIN | {"question": "\frac{1}{2} of 2?"},
        PLAIN | {"answer": ["2\times 3"]},
        PLAIN | {"question": "Find $\tan x$."},
        PLAIN | {"question": "If $a$ is 1 and $x \ne 2$, what is $x$?"},
        PLAIN | {"question": "Find $\nu$."},
        {"prompt": chat("Put it in \boxed{}."), "answer": 1},
        {"prompt": "So?", "reward_model": {"ground_truth": "\beta"}},
    ],
)
def test_a_lost_backslash_is_refused(prompts, command, row):
    with pytest.raises(ramet.UsageError, match=r"line 2: .* LaTeX command with one backslash"):
        prompts([PLAIN, row], "--task.name", "math")
    code, _, err = command("grade", "math", write_rows(Path("b.jsonl"), [row | {"response": "1"}]))
    assert (code, "one backslash" in err) == (2, True)


@pytest.mark.parametrize("flags", [[], OWN_REWARD])
@pytest.mark.parametrize(
    "text",
    [
        "```csv\nquestion,answer\nSo?,1\n```\n",
        "Here it is:\n\n```\nquestion\n```",
        "| question | answer |\n|---|---|\n| So? | 1 |\n",
    ],
)
def test_markdown_around_a_table_is_refused(prompts, text, flags):
    with pytest.raises(ramet.UsageError, match="is Markdown"):
        prompts(text, *flags)


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"nums": [1, 2], "target": 3}, "countdown"),
        ({"question": "Which two sum to 3?", "numbers": [1, 2, 7], "target": 3}, "custom"),
        *(
            ({"data_source": source, "prompt": "So?", "reward_model": {"ground_truth": 1}}, task)
            for source, task in [("lighteval/MATH", "math"), ("claimed_gsm8k_math", "custom")]
        ),
    ],
)
def test_a_task_is_not_guessed_from_part_of_a_name(prompts, row, task):
    assert prompts([row], *OWN_REWARD)[0][0] == task
    if task == "custom":
        with pytest.raises(ramet.UsageError, match=r"--task\.name"):
            prompts([row], "--task.name", "auto")


def test_sft_on_saved_rollouts_teaches_their_correct_responses(train, command, llama):
    train("--steps", 1, "--eval.every", 0, "--task.reply-prefix", "Well,")
    saved = read_rows(RUN / "rollouts" / "train-1.jsonl")[:6]
    for i, row in enumerate(saved):
        row |= {"response": f"Well, it is {i}", "correct": [True, False, None][i % 3]}
    flags = ["--model", llama, "--task.train", write_rows(Path("saved.jsonl"), saved)]
    assert "--algorithm.name sft" in command("data", *flags)[2]
    RUN.rename("first")
    flags += ["--algorithm.name", "sft", "--steps", 1, "--rollout.prompts", 2, "--out", RUN]
    code, _, err = command("train", *flags)
    assert (code, "left out 4 rows that are not marked correct" in err) == (0, True), err
    texts = [[saved[i]["prompt"], f" it is {i}<eos>"] for i in (0, 3)]
    pairs = [make_tokenizer()(pair, add_special_tokens=False)["input_ids"] for pair in texts]
    logprobs = [p for row in naive_logprobs(stock_model(llama), pairs) for p in row.tolist()]
    losses = [row["train/loss"] for row in read_rows(RUN / "metrics.jsonl") if "train/loss" in row]
    assert losses == pytest.approx([-sum(logprobs) / len(logprobs)], rel=1e-5)


def test_sft_refuses_a_response_that_is_marked_wrong(command, llama):
    rows = [{"question": "So?", "response": "No", "is_correct": mark} for mark in (True, False)]
    flags = ["--model", llama, "--task.train", write_rows(Path("a.jsonl"), rows)]
    assert "a:2, which is marked as wrong" in command("train", *flags, "--algorithm.name", "sft")[2]


def test_a_column_of_any_name_that_alone_tells_problems_apart_is_content(command):
    rows = [
        {"id": n, "scenario": f"Ann has {n} pears.", "question": "How many?", "answer": n}
        for n in range(6)
    ]
    flags = ["--task.name", "gsm8k", "--task.train", write_rows(Path("a.jsonl"), rows)]
    flags += ["--task.holdout", 0]
    code, _, err = command("data", *flags)
    assert (code, "would not see the column 'scenario'" in err) == (2, True)
    assert command("data", *flags, "--task.prompt", "{scenario} {question}")[0] == 0
    assert command("data", *flags, "--task.hidden", "scenario")[0] == 0


def test_other_text_that_the_model_does_not_see_is_pointed_out(command):
    row = PLAIN | {"code": "print(1 + 0)", "meta": {"scene": "It is raining."}, "level": "hard"}
    flags = ["data", "--task.name", "gsm8k", "--task.train", write_rows(Path("a.jsonl"), [row])]
    flags += ["--task.holdout", 0]
    assert "does not see the text in 'code', 'meta'." in command(*flags)[2]
    flags += ["--task.prompt", "{code} {question}", "--task.hidden", "meta"]
    assert "does not see" not in command(*flags)[2]


def test_questions_that_differ_only_in_case_are_all_kept(prompts):
    rows = [{"question": f"Swap the case: {t}", "answer": t.swapcase()} for t in ("ab", "AB", "Ab")]
    assert len({text for _, text in prompts(rows, *OWN_REWARD)}) == 3


@pytest.mark.parametrize(
    "question", ["Pick:\nd) $5\ne) $6", "$$\nu = 3$$", "Take $x$\nu is $y$", "It is $5\nnot $6"]
)
def test_a_new_line_near_a_dollar_sign_is_no_lost_backslash(prompts, question):
    assert question in prompts([PLAIN | {"question": question}])[0][1]


def test_a_further_set_that_was_exported_is_not_read_as_a_part_of_the_test_split(command):
    rows = [{"question": f"{n}?", "answer": n} for n in range(12)]
    flags = ["--task.name", "gsm8k", "--task.train", write_rows(Path("a.jsonl"), rows[:10])]
    more = write_rows(Path("b.jsonl"), rows[10:])
    assert command("data", *flags, "--eval.sets.more", more, "--out", "verl")[0] == 0
    assert command("data", "--task.train", "verl", "--out", "again")[0] == 0
    assert pq.read_table("again/test.parquet").num_rows == 2
