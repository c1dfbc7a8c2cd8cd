"""A tool or an environment runs where it was made, and a tool that cannot work stops the run."""

import asyncio
import json
import os
import re
import runpy
import signal
import sqlite3
import time
from contextlib import closing, suppress

import pytest
from helpers.episodes import play
from helpers.tiny import save_tiny

import ramet
from ramet.environments.tools import ToolCall, ToolRecord, call_tool

CODE = """
import sqlite3, ramet

class Ours(ramet.Environment):
    def __init__(self):
        self.db = sqlite3.connect(":memory:")

    def reset(self, problem, seed):
        return self.db.execute("select 'Go.'").fetchone()[0]

    def step(self, reply):
        return ramet.Step(reward=self.db.execute("select 3").fetchone()[0], done=True)

    def close(self):
        self.db.close()

class Async(Ours):
    async def step(self, reply):
        return super().step(reply)

class Trls:
    def __init__(self):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table items (name)")

    def reset(self, **_):
        self.db.execute("delete from items")

    def use(self, item: str) -> str:
        self.db.execute("insert into items values (?)", [item])
        return "Done."

    def get_reward(self):
        return 3 * self.db.execute("select count(*) from items").fetchone()[0]

def counted(environments, **_):
    return [e.db.execute("select count(*) from items").fetchone()[0] for e in environments]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


def call(name, item):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'item': item}})}</tool_call>"


def results(model, tool, items=("bolt", "bolt"), **task):
    """Each episode calls the tool once. Returns what it answered, or None for a time-out."""
    settings = {"task": {"tools": [tool], "reward": lambda response: 1, **task}}
    [group], _, _ = play(
        model,
        lambda i, turn: "Done." if turn else call(tool.__name__, items[i]),
        settings | {"rollout.samples": len(items)},
    )
    return [None if r.timed_out else r.trajectory.replies()[1]["content"] for r in group.rollouts]


def test_a_tool_uses_the_callers_connection_and_its_own_alarm(model):
    def ring(*_):
        raise LookupError("too slow")

    def stock(item: str) -> int:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        time.sleep(30 * (item == "nut"))
        signal.alarm(0)
        return db.execute("select 41").fetchone()[0]

    earlier = signal.signal(signal.SIGALRM, ring)
    with closing(sqlite3.connect(":memory:")) as db:
        answers = results(model, stock, ["bolt", "nut"])
    assert signal.signal(signal.SIGALRM, earlier) is ring
    assert answers == ["41", "Error: LookupError: too slow"]


def test_a_hang_costs_only_its_episode(model):
    def plain(item: str) -> str:
        return item if item == "bolt" else re.match("(a+)+b", "a" * 80)

    async def waiting(item: str) -> str:
        return await asyncio.sleep(600 * (item != "bolt"), item)

    for tool in (plain, waiting):
        assert results(model, tool, ["hang", "bolt"], timeout=1) == [None, "bolt"]


def test_a_tool_that_catches_its_interruption_has_still_run_out_of_time(model, monkeypatch, caplog):
    monkeypatch.setattr("ramet.execution.awaiting.RING_SECONDS", 0.05)
    monkeypatch.setattr("ramet.execution.awaiting.STUCK_SECONDS", 0.1)

    def stubborn(item: str) -> str:
        while item == "hang" and "name it as my.py:name" not in caplog.text:
            with suppress(BaseException):
                time.sleep(600)
        return item

    assert results(model, stubborn, ["hang", "bolt"], timeout=0.5) == [None, "bolt"]


def test_code_that_starts_a_loop_inside_another_is_told_to_be_async(model):
    def fetch(item: str) -> str:
        with closing(asyncio.sleep(0, item)) as coroutine:
            return asyncio.run(coroutine)

    async def cell():
        return results(model, fetch, ["bolt"] * 8)

    with pytest.raises(ramet.UsageError, match="Make the function async"):
        asyncio.run(cell())


def test_async_tools_wait_together(model):
    everyone = asyncio.Barrier(4)

    async def meet(item: str) -> str:
        await everyone.wait()  # One at a time, the first call would run out of time.
        return item

    assert results(model, meet, "abcd", timeout=20) == [*"abcd"]


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    ("name", "reward"), [("Ours", ""), ("Async", ""), ("Trls", ""), ("Trls", "counted")]
)
def test_an_environment_opens_a_database_when_it_is_made(model, tmp_path, name, reward, from_file):
    (path := tmp_path / "my.py").write_text(CODE)
    code = (lambda name: f"{path}:{name}") if from_file else runpy.run_path(path).get
    task = {"environment": code(name), "reward": [code(reward)] if reward else [], "workers": 1}
    groups, _, _ = play(
        model,
        lambda _, turn: call("use", "bolt") if name == "Trls" and not turn else "Done.",
        {"task": task},
        groups=2,
    )
    assert [r.reward for group in groups for r in group.rollouts] == [4 if reward else 3] * 4


def down(item: str) -> str:
    raise ConnectionError(f"GET /?q={item} was refused")


def unfinished(item: str) -> str:
    raise ValueError("to do")


def keyless(item: str) -> str:
    return item + os.environ["A_KEY_THAT_IS_NOT_SET"]


async def misspelt(item: str) -> str:
    return item.stirp()


def unconnected(item: str) -> str:
    return globals().get("database").get(item)


def unparsed(item: str) -> str:
    return json.loads("<html>")


@pytest.mark.parametrize("tool", [down, unfinished, keyless, misspelt, unconnected, unparsed])
def test_a_tool_that_always_fails_stops_the_run_with_its_traceback(model, tool, caplog):
    items = [f"thing{letter}" for letter in "abcdefgh"]
    with pytest.raises(ramet.UsageError, match=rf"(?s)never worked.*line \d+, in {tool.__name__}"):
        results(model, tool, items)
    assert all(text.startswith("Error") for text in results(model, tool, items, max_failures=1))
    assert f"No call of {tool.__name__} has worked yet" in caplog.text


def evaluate(item: str) -> str:
    return eval(item, {})


def look_up(item: str) -> int:
    return {"bolt": 41}[item]


def query(item: str) -> list:
    with closing(sqlite3.connect(":memory:")) as db:
        return db.execute(f"select * from {item}").fetchall()


def doubled(item: int) -> int:
    return item + 1


def other_name(name: str) -> str:
    raise RuntimeError


@pytest.mark.parametrize("tool", [evaluate, look_up, query, doubled, other_name])
def test_a_model_that_calls_badly_does_not(model, tool):
    assert all(text.startswith("Error") for text in results(model, tool, ["nonsense"] * 8))


def test_any_error_stops_the_run_once_the_model_has_had_three_batches_to_call_well():
    def fail(record, num_calls):
        record.add([call_tool({"f": look_up}, ToolCall("f", {"item": "nut"}))] * num_calls)
        record.end_batch(may_stop=True)

    for batches in ([64, 64, 1], [20, 20, 23, 1]):
        record = ToolRecord()
        for num_calls in batches[:-1]:
            fail(record, num_calls)
        with pytest.raises(ramet.UsageError, match=rf"(?s)in {sum(batches)} calls.*KeyError"):
            fail(record, batches[-1])


def test_a_run_goes_on_if_the_model_calls_an_environment_too_early(model):
    class Door:
        is_unlocked = False

        def reset(self, **_):
            pass

        def enter(self, item: str) -> str:
            if not self.is_unlocked:
                raise RuntimeError("Unlock it first.")
            return item

    task = {"environment": Door, "reward": lambda response: 1}
    [group], _, _ = play(model, lambda *_: call("enter", "hall"), {"task": task})
    assert sum(r.trajectory.counts["tool_errors"] for r in group.rollouts) >= 8


def test_nor_does_a_tool_that_has_worked_or_nonsense_for_the_calculator(model):
    def flaky(item: str) -> str:
        return item if item == "bolt" else down(item)

    assert results(model, flaky, ["nut"] * 8 + ["bolt"])[-1] == "bolt"
    text = '<tool_call>{"name": "calculator", "arguments": {"expression": "the"}}</tool_call>'
    task = {"tools": ["calculator"], "reward": lambda response: 1}
    [group], _, _ = play(model, lambda *_: text, {"task": task})
    assert sum(r.trajectory.counts["tool_errors"] for r in group.rollouts) >= 8


def test_a_broken_tool_from_a_file_stops_it_too(model, tmp_path):
    (tmp_path / "tool.py").write_text("def stock(item: str) -> int:\n    return stok[item]")
    task = {"tools": [f"{tmp_path}/tool.py:stock"], "reward": lambda response: 1, "workers": 1}
    with pytest.raises(ramet.UsageError, match=r"(?s)tool.py\", line 2.*NameError"):
        play(model, lambda *_: call("stock", "bolt"), {"task": task})
