"""Whole runs of episodes."""

import asyncio
import io
import threading
from collections import Counter
from pathlib import Path

import pytest
from helpers.episodes import play
from helpers.runs import RUN, column, contents, gain
from helpers.tiny import read_rows, save_tiny, thorough, write_rows

import ramet
from ramet.inference.model_runner import ModelRunner

GAME = """
import os, random, time
import ramet

class Letters(ramet.Environment):
    def __init__(self, fault="", share=1):
        self.fault, self.share = fault, share

    def reset(self, problem, seed):
        self.left = 2 + seed % 2
        if self.fault == "reset" and random.Random(seed).random() < self.share:
            raise KeyError("level")
        return f"Write letters, {self.left} times."

    def step(self, reply):
        self.left -= 1
        if self.fault and random.Random(reply).random() < self.share:
            {"raise": lambda: 1 / 0, "hang": lambda: time.sleep(600), "die": lambda: os._exit(1),
             "reset": lambda: None}[self.fault]()
        reward = sum(c.isascii() and c.isalpha() for c in reply) / 9
        return ramet.Step(f"{reward:.1f}", reward, not self.left)

    def demonstrate(self):
        return "ab"
"""


@pytest.fixture
def game(train):
    Path("game.py").write_text(GAME)
    flags = ["--task.environment", "game.py:Letters", "--task.name", "auto", "--task.reward", "[]"]
    flags += ["--task.prompt", "auto", "--rollout.max-tokens", 10, "--rollout.max-turn-tokens", 3]

    def run(*more, **options):
        return train(*flags, *more, **options)

    run.flags = flags
    return run


def test_it_learns_and_resumes_bit_for_bit_with_the_environment_in_workers(
    game, command, monkeypatch
):
    flags = ["--task.workers", 5, "--curriculum.objective", "advantage", "--eval.every", 10]
    for steps in (7, 20):
        game(*flags, "--steps", steps, "--eval.every", 0)
    game(*flags, "--steps", 20, "--eval.every", 0, "--out", "whole")
    assert contents(RUN) == contents(Path("whole"))
    assert gain(RUN) > 0.2
    assert max(column("train/logprob_gap")) < 1e-4
    rows = read_rows(RUN / "rollouts" / "train-20.jsonl")
    assert all(len(row["messages"]) == 2 * row["turns"] for row in rows)
    assert column("tokens/completion")[-1] == sum(row["tokens"] for row in rows)
    assert column("tokens/observation")[-1] == sum(3 * (row["turns"] - 1) for row in rows)
    assert (
        "  | [user] 0." in command("show", "run")[1] or "  | [user] 1." in command("show", "run")[1]
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("\n"))
    out = command("chat", "run")[1]
    assert ("Write letters" in out, "[assistant]" in out, "turns" in out) == (True, True, True)
    assert command("eval", "run", "--base")[0] == 0


def test_no_turn_is_computed_twice(game, monkeypatch):
    read = []
    monkeypatch.setattr("ramet.inference.build._failure", lambda engine: None)
    for name, method in (("prefill", ModelRunner.prefill), ("extend", ModelRunner.extend)):

        def counted(runner, parts, method=method, name=name):
            if name == "prefill":
                read.extend((name, len(part.tokens)) for part in parts)
            else:
                by_row = Counter(id(row) for row, _, _ in parts)
                read.extend((name, size) for size in by_row.values())
            method(runner, parts)

        monkeypatch.setattr(ModelRunner, name, counted)
    game("--steps", 1, "--eval.every", 0)
    rows = read_rows(RUN / "rollouts" / "train-1.jsonl")
    assert len([size for name, size in read if name == "prefill"]) == len(
        {r["prompt"] for r in rows}
    )
    # These are the 22 tokens of <eos>[user]0.3<eos>[assistant], less one if the reply wrote <eos>.
    assert {size for name, size in read if name == "extend"} <= {21, 22}


@pytest.mark.parametrize(
    "flags",
    [
        ["--algorithm.name", "ppo", "--algorithm.kl", 0.1, "--warmstart.steps", 2],
        [
            *("--algorithm.name", "gdpo", "--task.reward", "reward.py:score"),
            *("--task.correct", "score", "--precision", "bf16"),
        ],
        ["--algorithm.name", "sdpo", "--task.threshold", 0.1, "--lora.rank", 2],
        [
            "--algorithm.name",
            "dapo",
            "--prompting.mode",
            "adaptive",
            "--prompting.families",
            "a=Hi.",
        ],
        ["--rollout.engine", "transformers"],
        ["--rollout.cache-gb", 2e-5, "--rollout.max-rows", 5],
        thorough(["--cluster.workers", 2]),
        thorough(["--cluster.mode", "async", "--cluster.staleness", 0]),
    ],
    ids=lambda flags: f"{flags[0][2:]}={flags[1]}",
)
def test_they_work_with_the_other_settings(game, flags):
    game(*flags, "--steps", 2)
    assert min(column("train/grad_norm")) > 0
    assert max(column("train/logprob_gap")) < (0.1 if "bf16" in flags else 1e-4)
    assert "[user] " in (RUN / "report.html").read_text()


def test_check_shows_an_episode_and_sft_imitates_only_the_replies(game, command):
    code, out, _ = command("check", "my.toml", *game.flags)
    assert (code, "An episode after it" in out) == (0, True)
    game("--algorithm.name", "sft", "--steps", 15, "--eval.every", 15, "--eval.temperature", 0)
    rows = read_rows(RUN / "rollouts" / "train-1.jsonl")
    assert column("tokens/completion")[0] == sum(3 * row["turns"] for row in rows)
    messages = read_rows(RUN / "rollouts" / "eval-15.jsonl")[0]["messages"]
    assert {m["content"] for m in messages[1::2]} == {"ab"}


def test_recorded_episodes_teach_a_call_which_is_then_made(train):
    call = {"function": {"name": "calculator", "arguments": {"expression": "1+1"}}}
    episode = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "#### 2"},
    ]
    rows = [{"question": f"{i}?", "answer": 2} for i in range(10)]
    write_rows(
        Path("rows.jsonl"),
        [
            row | {"episode": [{"role": "user", "content": row["question"]}, *episode]}
            for row in rows
        ],
    )
    flags = [
        "--model",
        save_tiny(Path("long").absolute(), max_position_embeddings=2048, hidden_size=64),
    ]
    flags += ["--task.tools", "calculator", "--task.reward", "[]", "--rollout.max-tokens", 100]
    flags += ["--warmstart.steps", 120, "--warmstart.batch", 1, "--warmstart.lr", 1e-2]
    train(*flags, "--steps", 0, "--eval.temperature", 0, "--eval.samples", 1)
    [metrics] = read_rows(RUN / "metrics.jsonl")
    assert [metrics[f"eval/{name}"] for name in ("tool_calls", "tool_errors", "pass@1")] == [
        1,
        0,
        1,
    ]


@pytest.mark.parametrize("fault", ["raise", "hang", "die", "reset"])
def test_a_fault_costs_only_its_episode(game, fault):
    flags = ["--task.workers", 12, "--task.timeout", 1 if fault == "hang" else 60, "--steps", 1]
    options = ["--task.options", f"fault={fault},share={0.5 if fault == 'reset' else 0.15}"]
    game(*flags, *options, "--eval.every", 0, "--task.max-failures", 0.9)
    rows = read_rows(RUN / "rollouts" / "train-1.jsonl")
    lost = [row for row in rows if row["timed_out"] or "failure" in row]
    assert 0 < len(lost) < len(rows)
    assert column("train/timeouts" if fault == "hang" else "train/failures") == [len(lost)]
    assert not any(row["correct"] or row["advantage"] > 0 for row in lost)
    assert column("train/grad_norm")[0] > 0


def test_too_many_faults_stop_the_run_with_the_first_traceback(game):
    last = game("--task.options", "fault=raise", expect=2)[1].rpartition("ramet:")[2]
    assert ("more than task.max_failures" in last, 'game.py", line' in last) == (True, True)


def test_an_episode_goes_on_while_anothers_environment_waits(llama):
    others_done = threading.Event()

    class Waiting(ramet.Environment):
        def reset(self, problem, seed):
            self.turns = 0
            return "Go."

        async def step(self, reply):
            self.turns += 1
            if reply == "wait":
                assert await asyncio.to_thread(others_done.wait, 30)
            elif self.turns == 5:
                others_done.set()
            return ramet.Step(reward=1, done=self.turns == 5)

    [group], _, _ = play(llama, lambda i, _: "go" if i else "wait", {"task.environment": Waiting})
    assert [rollout.reward for rollout in group.rollouts] == [5, 5]


def test_a_class_written_for_trl_works_unchanged(llama, tmp_path):
    class Counter:
        def reset(self, target, **_):
            self.count, self.target = 0, target
            return f" Reach {target}."

        def increment(self, by: int) -> int:
            self.count += by
            return self.count

        def get_reward(self):
            return float(self.count == self.target)

    def counted(completions, environments, **_):
        assert [m["role"] for m in completions[0]] == ["assistant", "tool", "assistant"]
        assert completions[1][0]["tool_calls"][0]["function"]["arguments"] == {"by": 2}
        return [counter.count for counter in environments]

    def replies(episode, turn):
        call = (
            f'<tool_call>{{"name": "increment", "arguments": {{"by": {episode + 1}}}}}</tool_call>'
        )
        return "Done." if turn else call

    settings = {"task": {"environment": Counter, "reward": counted, "completions": "messages"}}
    path = save_tiny(tmp_path, max_position_embeddings=2048)
    settings["task"]["correct"] = "environment"
    [group], _, _ = play(path, replies, settings, row={"target": 2})
    assert group.prompt.text.endswith("Well? Reach 2.<eos>[assistant]")
    verdicts = [(r.verdict.rewards, r.verdict.correct) for r in group.rollouts]
    assert [rewards for rewards, _ in verdicts] == [
        {"environment": 0, "score": 1},
        {"environment": 1, "score": 2},
    ]
    assert [correct for _, correct in verdicts] == [False, True]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task.environment", "gues"], "Did you mean 'guess'"),
        (["--task.environment", "textarena:TicTacToe-v0"], "cannot be started for one player"),
        (["--task.environment", "textarena:GuessTheNumbr-v0"], "GuessTheNumbr-v0 not found"),
        (["--task.options", "level=3"], "unexpected keyword argument 'level'"),
        (["--rollout.max-prompt-tokens", 50], "known only once it plays"),
        (["--task.prompt", "Say {question}"], "writes the prompt"),
        (["--eval.sets", "gsm8k=rows.jsonl"], "no environment or agent can play"),
        (
            ["--task.environment", "textarena:GuessTheNumber-v0", "--warmstart.steps", 1],
            "demonstra",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(game, flags, message):
    assert message in game(*flags, expect=2)[1]
    assert not RUN.exists()


def test_the_guessing_recipe_runs_from_python(train, llama):
    sizes = {"model": llama, "steps": 1, "warmstart.steps": 1, "eval.problems": 4}
    assert ramet.train(ramet.load_config("guess", sizes)).metrics["train/turns"] > 3


def test_waiting_for_a_worker_is_no_time_out(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ndef nap(): time.sleep(0.3)")
    task = {"tools": f"{tmp_path}/slow.py:nap", "reward": lambda response, problem: 1}
    settings = {"task": task | {"workers": 1, "timeout": 1.5}, "rollout.samples": 8}
    call = '<tool_call>{"name": "nap", "arguments": {}}</tool_call>'
    path = save_tiny(tmp_path / "model", max_position_embeddings=2048)
    [group], _, _ = play(path, lambda _, turn: "Done." if turn else call, settings)
    assert [r.reward for r in group.rollouts] == [1] * 8


def test_a_class_for_trl_is_made_once_for_each_episode_at_a_time(train, llama):
    made = []

    class Costly:
        def __init__(self):
            made.append(self)

        def reset(self, **_):
            pass

        def get_reward(self):
            return 1

    settings = {"model": llama, "steps": 3, "eval.every": 0, "out": "run"}
    settings["rollout"] = {"prompts": 1, "samples": 4, "max_tokens": 2}
    ramet.train(settings, environment=Costly, train_dataset=[{"question": c} for c in "abcde"])
    assert len({id(instance) for instance in made}) == 4


def test_only_messages_in_the_column_episode_are_imitated_and_with_their_thinking(train):
    reply = {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes"}
    episodes = ["S01E01", [{"role": "user", "content": "Well?"}, reply]]
    rows = [{"question": f"{i}?", "answer": "No", "episode": episodes[i % 2]} for i in range(8)]
    write_rows(Path("rows.jsonl"), rows)
    train("--algorithm.name", "sft", "--steps", 2)
    taught = {
        row["response"] for n in (1, 2) for row in read_rows(RUN / f"rollouts/train-{n}.jsonl")
    }
    assert taught == {"#### No", "<think>\nHm.\n</think>\n\nYes"}


def test_episodes_that_wait_for_a_place_start_when_all_the_others_end_together(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("ramet.environments.sessions.MOST_THREADS", 2)
    settings = {"task.tools": ["calculator"], "task.reward": lambda response, problem: 1}
    path = save_tiny(tmp_path, max_position_embeddings=2048)
    groups, _, _ = play(path, lambda *_: "Done.", settings, groups=3)
    assert [rollout.reward for group in groups for rollout in group.rollouts] == [1] * 6


@pytest.mark.parametrize("ranks", [1, thorough(2)])
def test_each_run_shows_only_its_first_failed_episode(game, ranks):
    flags = ["--task.options", "fault=raise,share=0.2", "--task.max-failures", 0.9, "--steps", 2]
    for out in ("first", "second"):
        game(*flags, "--task.workers", 0, "--cluster.workers", ranks, "--out", out)
        assert (
            sum(row.get("train/failures", 0) for row in read_rows(Path(out, "metrics.jsonl"))) > 1
        )
        assert Path(out, "train.log").read_text().count("An episode has failed") == 1
