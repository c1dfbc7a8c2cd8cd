"""Whole runs with code in the sandbox, and with a judge."""

import json
from pathlib import Path

import pytest
from helpers.episodes import play, save_with_template
from helpers.judge import PROMPT_TOKENS, fairly, tagged
from helpers.runs import ROWS, RUN, column, gain, letters
from helpers.tiny import read_rows, thorough, write_rows

import ramet

RUBRIC = ["--judge.rubric", "Letters are good.", "--task.threshold", "auto"]
CODE = [
    {
        "text": f"+{n}",
        "code": f"f=lambda x:x+{n}",
        "test_list": [f"assert f({i})=={i + n}" for i in (1, 2, 3)],
    }
    for n in range(8)
]


def asked(server):
    return [json.dumps(request["messages"]) for request in server.requests]


def test_a_judged_run_learns_and_a_resume_pays_nothing_twice(train, judge_server, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "k3y-0f-the-judg3")
    flags = [*judge_server.flags, *RUBRIC, "--checkpoint.every", 8, "--eval.every", 8]
    train(*flags, "--steps", 12)
    assert gain(RUN) > 0.1
    paid, rewards = len(judge_server.requests), column("train/reward")
    assert len(set(asked(judge_server))) == paid
    assert column("judge/prompt_tokens")[-1] == paid * PROMPT_TOKENS
    assert "eval/pass@1" not in read_rows(RUN / "metrics.jsonl")[-1]
    assert read_rows(RUN / "rollouts/train-1.jsonl")[0]["feedback"].startswith("Because")
    (RUN / "checkpoints/step-12").rename("lost")  # As if it had been killed before that save.
    _, err = train(*flags, "--steps", 12)
    assert "Resuming after step 8" in err
    assert len(judge_server.requests) == paid
    assert column("train/reward") == rewards
    assert column("judge/calls")[-1] == paid
    assert not [p for p in RUN.rglob("*") if p.is_file() and b"k3y-0f" in p.read_bytes()]


def test_ranks_train_and_scores_evaluate(train, judge_server):
    flags = [*judge_server.flags, *RUBRIC, "--judge.mode", "rank", "--eval.every", 10]
    train(*flags, "--steps", 10)
    rows = read_rows(RUN / "metrics.jsonl")
    assert column("train/reward") == pytest.approx([0.5] * 10)
    assert rows[-1]["eval/reward"] > rows[0]["eval/reward"] + 0.1
    paid = len(judge_server.requests)
    train(*flags, "--steps", 10)
    assert len(judge_server.requests) == paid


def test_a_judge_goes_beside_a_function(train_objects, judge_server):
    judge = {"judge": {"model": "j", "base_url": judge_server.url}, "steps": 1}
    result = train_objects(judge, reward_funcs=["judge", letters])
    assert {"eval/reward/judge", "eval/reward/letters"} <= result.metrics.keys()


def test_mistakes_are_refused_before_the_model_loads(train, judge_server):
    judge_server.answer = lambda body: "Hm."
    _, err = train(*judge_server.flags, expect=2)
    assert "gives no verdict" in err
    write_rows(Path("rows.jsonl"), [*ROWS, {"question": "Well?"}])
    _, err = train(*judge_server.flags, expect=2)
    assert "cannot grade rows:16: it has no answer" in err
    assert not RUN.exists()


def test_a_judge_that_goes_down_stops_the_run(train, judge_server):
    judge_server.answer = lambda body: fairly(body) if "2" in tagged(body, "response")[0] else 429
    _, err = train(*judge_server.flags, *RUBRIC, "--judge.retries", 0, expect=2)
    assert "RateLimitError" in err
    assert "task.max_failures" in err


@pytest.mark.parametrize(
    "cluster", [["--cluster.workers", 2], thorough(["--cluster.mode", "async"])], ids=str
)
def test_other_processes_share_the_runs_cache(train, judge_server, cluster):
    train(*judge_server.flags, *RUBRIC, *cluster, "--steps", 2, "--eval.every", 0)
    assert len(read_rows(RUN / "judge.jsonl")) == len(judge_server.requests) > 12


def test_sdpo_is_taught_by_the_tests(train, command):
    write_rows(Path("rows.jsonl"), CODE)
    flags = ["--task.name", "code", "--task.reward", "[]", "--task.threshold", "auto"]
    train(*flags, "--algorithm.name", "sdpo", "--steps", 1, "--rollout.truncated", "grade")
    rollouts = read_rows(RUN / "rollouts/train-1.jsonl")
    assert all(row["feedback"].strip() in row["teacher_prompt"] for row in rollouts)
    assert any("Error" in row["feedback"] for row in rollouts)
    write_rows(Path("rows.jsonl"), [*CODE, {**CODE[0], "text": "?", "code": "f=lambda x:0"}])
    code, out, err = command("check", "my.toml", *flags, "--out", "other")
    assert code != 0
    assert "8 of 9 are graded correct" in out + err
    assert "f(1) returned 0" in out + err


def test_the_tool_python_answers_from_the_sandbox(tmp_path):
    (tmp_path / "private").write_text("secret")
    programs = ["print(6 * 7)", f"print(open('{tmp_path}/private').read())", "6 * 7"]

    def reply(episode, turn):
        if turn == len(programs):
            return "Done."
        call = {"name": "python", "arguments": {"code": programs[turn]}}
        return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"

    settings = {"task.tools": "python", "task.reward": letters, "rollout.max_tokens": 1500}
    [group], _, _ = play(save_with_template(tmp_path / "model", "qwen2_5"), reply, settings)
    messages = group.rollouts[0].trajectory.messages
    right, refused, silent = (m["content"] for m in messages if m["role"] == "tool")
    assert right == "42"
    assert "Error" in refused
    assert "secret" not in refused
    assert "printed nothing" in silent


def test_a_reward_in_workers_can_run_python(train):
    Path("reward.py").write_text(
        "import ramet\n"
        "ramet.run_python('')\n"
        "def score(response, problem):\n"
        "    return float(ramet.run_python('print(len(open(0).read()))', response).stdout)\n"
    )
    train("--task.workers", 3, "--steps", 1, "--eval.every", 0)
    rows = read_rows(RUN / "rollouts/train-1.jsonl")
    assert all(row["reward"] == len(row["response"]) for row in rows if "\r" not in row["response"])
    assert ramet.load_run(RUN).history[-1]["train/failures"] == 0
