"""Whole runs of the user's own agents, and `ramet serve`."""

import json
import re
import shlex
import sys
import time
from pathlib import Path

import openai
import pytest
from helpers import ROOT
from helpers.runs import RUN, assert_loopback_only, column, contents, gain, running
from helpers.tiny import read_rows, thorough, write_rows

import ramet

AGENT = """
import json, os, sys, time, urllib.request

def ask(url, key, *texts):
    messages = [{"role": ["user", "assistant"][i % 2], "content": t} for i, t in enumerate(texts)]
    body = json.dumps({"messages": messages, "max_tokens": 3}).encode()
    headers = {"Authorization": "Bearer " + key}
    request = urllib.request.Request(url + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

def play(question, url, key):
    first = ask(url, key, question)
    second = ask(url, key, question, first, "More.")
    third = ask(url, key, "In sum")
    letters = sum(c.isascii() and c.isalpha() for c in first + second + third) / 9
    return {"letters": letters, "correct": letters > 0.3, "feedback": "Write letters."}

def run(problem, endpoint):
    return play(problem["question"], endpoint.base_url, endpoint.api_key)

def silent(problem, endpoint):
    run(problem, endpoint)

def faulty(problem, endpoint):
    fault = problem["question"]
    if fault == "no call":
        return 1
    reward = run(problem, endpoint)
    acts = {"raise": lambda: 1 / 0, "hang": lambda: time.sleep(600), "die": lambda: os._exit(1)}
    acts.get(fault, int)()
    return "text" if fault == "text" else reward

if __name__ == "__main__":
    question = json.load(sys.stdin)["question"]
    reward = play(question, os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])
    print(18)
    assert question != "raise", "it went wrong"
    json.dump(reward, open(os.environ["RAMET_REWARD_FILE"], "w"))
"""
COMMAND = f"command:{shlex.quote(sys.executable)} -S agent.py"


@pytest.fixture
def agent(train):
    Path("agent.py").write_text(AGENT)
    flags = ["--task.agent", "agent.py:run", "--task.name", "auto", "--task.reward", "[]"]
    flags += ["--task.prompt", "auto", "--task.threshold", "auto", "--rollout.max-tokens", 9]

    def run(*more, **options):
        return train(*flags, *more, **options)

    run.flags = flags
    return run


def test_it_learns_in_workers_and_resumes_as_it_would_have_gone_on(agent, command):
    flags = ["--task.workers", 4, "--eval.every", 10, "--curriculum.objective", "advantage"]
    agent(*flags, "--steps", 8)
    assert gain(RUN) > 0.1
    assert max(column("train/logprob_gap")) < 1e-4
    assert set(column("train/turns")) == {3}
    assert min(column("train/sequences")) >= 2
    rows = read_rows(RUN / "rollouts/train-1.jsonl")
    assert len(rows) == 12
    assert sum(row["advantage"] for row in rows[:4]) == pytest.approx(0, abs=1e-5)
    assert "[new sequence]\n  | [user] In sum" in command("show", RUN)[1]
    assert command("eval", RUN)[0] == 0
    assert "[user] More." in command("check", "my.toml", *agent.flags, "--out", "other")[1]
    agent("--out", "whole", "--steps", 2, "--eval.every", 0)
    agent("--out", "parts", "--steps", 1, "--eval.every", 0)
    agent("--out", "parts", "--steps", 2, "--eval.every", 0)
    assert contents(Path("parts")) == contents(Path("whole"))


@pytest.mark.parametrize(
    "flags",
    [
        ["--algorithm.name", "sdpo"],
        ["--algorithm.name", "sdpo", "--teacher.demonstration", "own"],
        ["--algorithm.name", "ppo"],
        ["--algorithm.name", "gdpo", "--task.reward", "reward.py:score"],
        ["--rollout.partial", "true", "--task.workers", 24],
        [
            "--tasks.a.weight",
            1,
            "--tasks.b.agent",
            "auto",
            "--tasks.b.name",
            "cipher",
            "--tasks.b.train",
            "auto",
        ],
        thorough(["--cluster.workers", 2]),
        thorough(["--cluster.mode", "async"]),
    ],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_it_goes_with_the_other_features(agent, flags):
    agent(*flags, "--steps", 2, "--eval.every", 0)
    assert column("train/failures") == [0, 0]
    assert max(column("train/grad_norm")) > 0
    if "sdpo" in flags:
        rows = read_rows(RUN / "rollouts/train-1.jsonl")
        assert all(row["messages"][0]["content"] in row["teacher_prompt"] for row in rows)
        assert max(column("train/hinted")) > 0


def test_with_none_the_tasks_grader_gets_the_last_reply(agent):
    flags = ["--task.agent", "agent.py:silent", "--steps", 0]
    agent(*flags, "--task.name", "gsm8k")
    assert read_rows(RUN / "rollouts/eval-0.jsonl")[0]["rewards"].keys() == {"accuracy", "format"}
    assert "The reward was None" in agent(*flags, "--out", "other", expect=2)[1]


def test_a_fault_ends_only_its_episode(agent):
    faults = ["raise", "hang", "die", "no call", "text"]
    write_rows(Path("rows.jsonl"), [{"question": q} for q in [*faults, "a", "b", "c"]])
    flags = ["--task.agent", "agent.py:faulty", "--task.workers", 16, "--task.timeout", 5]
    flags += ["--task.holdout", 0, "--eval.every", 0, "--task.max-failures", 1, "--steps", 1]
    agent(*flags, "--rollout.prompts", 8, "--rollout.samples", 2)
    rows = {
        faults[i - 1] if (i := int(r["problem"][5:])) < 6 else "": r
        for r in read_rows(RUN / "rollouts/train-1.jsonl")
    }
    assert "ZeroDivisionError" in rows["raise"]["failure"]
    assert "died" in rows["die"]["failure"]
    assert "made no call" in rows["no call"]["failure"]
    assert "no number" in rows["text"]["failure"]
    assert rows["hang"]["timed_out"]
    assert column("train/ungraded") == [10]


def test_a_command_is_given_the_url_and_the_key(agent):
    write_rows(Path("rows.jsonl"), [{"question": q} for q in ("raise", "a", "b")])
    flags = ["--task.agent", COMMAND, "--task.workers", 6, "--task.holdout", 0, "--eval.every", 0]
    agent(*flags, "--steps", 1, "--rollout.samples", 2)
    rows = read_rows(RUN / "rollouts/train-1.jsonl")
    assert sum("it went wrong" in row.get("failure", "") for row in rows) == 2
    assert all(row["rewards"].keys() == {"letters"} for row in rows)
    Path("agent.py").write_text(AGENT.replace("/ 9", "/ -9"))
    _, err = agent(*flags, "--steps", 2, "--rollout.samples", 2, expect=2)
    assert "the contents of task.agent have changed" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task.agent", "command:no-such-program x"], "no such program"),
        (["--task.agent", "agent.py:play"], "is no agent"),
        (["--task.agent", "agent.py"], "my.py:name"),
        (["--task.tools", "calculator"], "does not go with"),
    ],
)
def test_a_mistake_is_refused(agent, flags, message):
    assert message in agent(*flags, "--task.name", "gsm8k", expect=2)[1]


def test_the_guessing_game_as_an_agent_samples_what_the_environment_does(llama, tmp_path):
    settings = {"model": llama, "steps": 1, "warmstart.steps": 0, "eval.every": 0}
    settings |= {"rollout.prompts": 2, "rollout.samples": 3, "task.workers": 0}
    as_agent = {"task.environment": "", "task.agent": f"{ROOT}/examples/agents/guess.py:run"}
    played = []
    for name, changes in (("environment", {}), ("agent", as_agent)):
        ramet.train(ramet.load_config("guess", settings | changes | {"out": tmp_path / name}))
        rows = read_rows(tmp_path / name / "rollouts/train-1.jsonl")
        played.append([(row["messages"], row["tokens"], row["reward"]) for row in rows])
    assert played[0] == played[1]
    assert len({json.dumps(episode) for episode in played[0]}) == 6


def test_a_served_run_answers_its_agent(agent, command, monkeypatch):
    agent("--steps", 1, "--eval.every", 0)
    code, _, err = command("serve", RUN, "--host", "0.0.0.0")
    assert (code, "RAMET_API_KEY" in err) == (2, True)
    with running("serve", RUN, "--port", 0) as process:
        while not (url := re.search(r"http://\S+/v1", Path("output").read_text())):
            assert process.poll() is None, Path("output").read_text()
            time.sleep(0.05)
        assert_loopback_only([process])
        scope = {"__name__": "agent"}
        exec(AGENT, scope)
        assert (
            0
            <= scope["run"]({"question": "?"}, ramet.Endpoint(url[0], "any", "run"))["letters"]
            <= 1
        )
        client = openai.OpenAI(base_url=url[0], api_key="any")

        def ask(**options):
            messages = [{"role": "user", "content": "?"}]
            completion = client.chat.completions.create(model="run", messages=messages, **options)
            return completion.choices[0].message.content

        assert ask(temperature=0) == ask(temperature=1e-40) == ask(top_p=0)
        assert ask(temperature=0) == ask(extra_body={"min_p": 1})
        assert ask(seed=1) == ask(seed=1, extra_body={"top_k": 10**30})
        assert ask(seed=1) == ask(seed=1) != ask(seed=2)
        for headers in ({"Origin": "http://page.test"}, {"Host": "page.test"}):
            with pytest.raises(openai.AuthenticationError):
                ask(extra_headers=headers)
