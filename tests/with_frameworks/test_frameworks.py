"""Two agent frameworks and OpenEnv, from an environment of their own: `make test-frameworks`."""

import shlex
import socket
import subprocess
import time
from pathlib import Path

import pytest
from helpers import ROOT
from helpers.episodes import play, save_with_template
from helpers.runs import RUN, column, letters
from helpers.tiny import read_rows

import ramet
from ramet.tasks.parsing import after_thinking

PYTHON = ROOT / ".venv-agents" / "bin" / "python"
CALL = '<tool_call>\n{"name": "multiply", "arguments": {"b": 7, "a": %d}}\n</tool_call>'


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.mark.parametrize("file", ["with_agents_sdk.py", "with_pydantic_ai.py"])
def test_a_frameworks_agent_calls_its_tool_and_is_trained(file, tmp_path):
    agent = "command:" + shlex.join(map(str, [PYTHON, ROOT / "examples" / "agents" / file]))
    model = save_with_template(tmp_path / "model", "qwen2_5")
    replies = [f"{CALL % 6}\n{CALL % 2}", "It is 42."]
    settings = {"task.agent": agent, "rollout.samples": 1}
    [group], _, _ = play(model, lambda _, turn: replies[turn], settings, row={"answer": 42})
    [rollout] = group.rollouts
    assert (rollout.failure, rollout.reward) == (None, 1)
    assert [m["content"] for m in rollout.trajectory.messages if m["role"] == "tool"] == [
        "42",
        "14",
    ]
    assert rollout.trajectory.counts == {"sequences": 1, "out_of_turns": 0, "tool_calls": 2}

    settings = {"model": model, "steps": 1, "task.holdout": 0, "eval.every": 0}
    settings |= {"out": tmp_path / "run", "rollout": {"prompts": 1, "samples": 3, "max_tokens": 16}}
    rows = [{"question": "6 times 7?", "answer": 42}]
    [_, step] = ramet.train(settings, train_dataset=rows, agent=agent, reward_funcs=letters).history
    assert step["train/failures"] == 0
    assert step["train/grad_norm"] > 0
    assert step["train/logprob_gap"] < 0.05


def test_a_real_openenv_server_is_played(train):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = Path(__file__).with_name("counting_server.py")
    with subprocess.Popen([PYTHON, script, str(port)]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            flags = ["--task.environment", f"openenv:http://127.0.0.1:{port}", "--task.workers", 8]
            flags += ["--task.name", "auto", "--task.reward", "[]", "--task.prompt", "auto"]
            train(*flags, "--rollout.max-tokens", 7, "--rollout.max-turn-tokens", 3, "--steps", 2)
        finally:
            server.kill()
    assert (column("train/turns"), column("train/ungraded")) == ([2, 2], [0, 0])
    for row in read_rows(RUN / "rollouts/train-1.jsonl"):
        opening, first, observation, second = (m["content"] for m in row["messages"])
        assert (opening[:-1], observation) == ("Game ", "1 left")
        sent = after_thinking(first) + after_thinking(second)
        assert row["reward"] == sum(c.isascii() and c.isalpha() for c in sent)
