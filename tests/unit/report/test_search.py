"""`ramet show --search` and `--top`."""

import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from helpers import ROOT
from helpers.mixes import train_mix
from helpers.runs import RUN
from helpers.stored import store_run, store_steps
from helpers.tiny import read_rows

from ramet.report.written import passages, written_texts
from ramet.rewards.records import shown_response

TEXTS = ["plain", "two\nlines", "two\\nlines", 'say "é"', "\\u00e9", "É\u2028😀", "half \ud83d", ""]


def table(out):
    """Each row's first and last step, matches, share and two mean rewards."""
    rows = re.findall(r"(?m)^ *(\d+)(?: to (\d+))? +([\d,]+) +([\d.]+)% +(\S+) +(\S+)", out)
    return [(int(first), int(last or first), *cells) for first, last, *cells in rows]


def naive_row(steps, first, last, pattern):
    rows = [row for step in range(first, last + 1) for row in steps[step]]
    matching = [row for row in rows if re.search(pattern, row["response"])]
    others = [row for row in rows if not re.search(pattern, row["response"])]
    rewards = (
        [r["reward"] for r in part if r["reward"] is not None] for part in (matching, others)
    )
    means = (f"{fmean(values):.3f}" if values else "-" for values in rewards)
    return first, last, f"{len(matching):,}", f"{100 * len(matching) / len(rows):.1f}", *means


def texts_by_step(num_steps):
    """A further text joins at each step, and every seventh response has no reward."""
    return {
        step: [
            {"response": TEXTS[n % min(step, 8)], "reward": (n * step % 5) / 4 if n % 7 else None}
            for n in range(8 + step % 3)
        ]
        for step in range(1, num_steps + 1)
    }


@pytest.mark.parametrize(
    ("pattern", "first"),
    [
        ("o\nl", 2),
        (r"\\n", 3),
        ('"é', 4),
        ("u00e9", 5),
        (r"(?i)^é\s\W$", 6),
        ("half", 7),
        ("^$", 8),
    ],
)
def test_a_search_agrees_with_a_plain_loop(command, pattern, first):
    store_steps("a", steps := texts_by_step(12))
    out = command("show", "a", "--search", pattern)[1]
    assert f"It first appears at step {first}, " in out
    spans = [(1, first - 1), *((step, step) for step in range(first, 13))]
    assert table(out) == [naive_row(steps, *span, pattern) for span in spans]


def test_a_long_run_fits_a_screen_and_several_processes_find_the_same(command, monkeypatch):
    store_steps("a", steps := texts_by_step(1000))
    alone = command("show", "a", "--search", "é", "--top", 3)
    rows = table(alone[1])
    assert len(rows) == 21
    assert [step for first, last, *_ in rows for step in range(first, last + 1)] == [*steps]
    assert rows == [naive_row(steps, first, last, "é") for first, last, *_ in rows]
    monkeypatch.setattr("ramet.report.search.ROLLOUTS_PER_PROCESS", 1)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    assert command("show", "a", "--search", "é", "--top", 3) == alone


def test_only_what_the_model_wrote_is_searched(command):
    call = {"function": {"name": "run", "arguments": {"code": "CALLED"}}}
    messages = [
        {"role": "user", "content": "ASKED"},
        {"role": "assistant", "content": "EXAMPLE"},
        {"role": "user", "content": "ASKED"},
        {"role": "assistant", "content": "", "reasoning_content": "THOUGHT", "tool_calls": [call]},
        {"role": "tool", "content": "OBSERVED"},
        {"role": "assistant", "content": "EARLIER"},
        {"role": "user", "content": "ASKED", "new_sequence": True},
        {"role": "assistant", "content": "EXAMPLE"},
        {"role": "user", "content": "ASKED"},
        {"role": "user", "content": "SUMMARY"},
        {"role": "assistant", "content": "LAST"},
    ]
    episode = {"prompt": "ASKED EXAMPLE ASKED", "messages": messages, "turns": 3}
    plain = {"prompt": "ASKED", "prefill": "PREFIX ", "response": "PREFIX REPLY", "feedback": "NO"}
    store_steps("a", {1: [episode | {"response": "LAST"}, plain]})
    one_sequence = episode | {"messages": messages[:6], "turns": 2}
    assert written_texts(one_sequence) == written_texts(episode)[:2]
    for pattern in ("CALLED", "THOUGHT", "^EARLIER$", "LAST", "^REPLY"):
        assert "is in 1 of the 2 responses" in command("show", "a", "--search", pattern)[1]
    for pattern in ("ASKED|EXAMPLE|OBSERVED|SUMMARY|PREFIX|NO|assistant", "(?s)EARLIER.*LAST"):
        out = command("show", "a", "--search", pattern, "--top", 1)[1]
        assert out == "The pattern is in 0 of the 2 responses of step 1.\n"


def test_a_real_mix_is_searched_by_task_and_turn(command, llama):
    train_mix(llama)
    rows = [row for step in (1, 2) for row in read_rows(RUN / f"rollouts/train-{step}.jsonl")]
    episodes = [row for row in rows if row["task"] == "turns"]
    for row in episodes:
        assert "".join(passage.text for passage in passages(row)) == shown_response(row)
        assert written_texts(row) == [m["content"].strip() for m in row["messages"][1::2]]
    assert f"is in 0 of the {len(rows)} responses" in command("show", RUN, "--search", "More")[1]
    count = sum(
        any(re.search("[a-z]", m["content"]) for m in r["messages"][1::2]) for r in episodes
    )
    out = command("show", RUN, "--search", "[a-z]", "--task", "turns")[1]
    assert f"is in {count} of the {len(episodes)} responses in the task turns" in out
    assert "It first appears at step 1, task turns, " in out
    assert "of the 12 responses of step 0" in command("show", RUN, "--search", "", "--step", 0)[1]


def test_top_lists_the_highest_rewards_and_of_equal_ones_the_latest(command):
    rewards = {1: [9, 2, None, -1], 2: [2, 5, 0, 1]}
    steps = {
        step: [{"response": f"s{step}n{n}\x1b", "reward": r} for n, r in enumerate(values)]
        for step, values in rewards.items()
    }
    store_steps("a", steps)

    def listed(*flags):
        return re.findall(r"(?m)^\d\. At step .*\n  \| (\w+)\\x1b", command("show", "a", *flags)[1])

    assert listed("--top", 4) == ["s1n0", "s2n1", "s2n0", "s1n1"]
    assert listed("--top", 9, "--step", 1) == ["s1n0", "s1n1", "s1n3"]
    assert listed("--top", 2, "--search", "n[23]") == ["s2n3", "s2n2"]
    assert listed("--top", 1, "--search", "n[23]", "--wrong") == ["s2n2"]
    assert listed("--top", 9, "--problem", "rows:1") == ["s2n3", "s2n2", "s1n3"]


def test_the_checkpoint_that_is_named_has_not_learnt_from_a_match(command):
    steps = {step: [{"response": "x" * step}] for step in range(1, 10)}
    store_steps("source", steps, checkpoints=[2, 4, 6, 7])
    info = {"branch": {"run": str(Path("source").resolve()), "step": 6}}
    store_steps("branch", steps, checkpoints=[8], info=info)

    def advice(run, step):
        return command("show", run, "--search", "x" * step)[1].splitlines()[-1]

    assert advice("source", 5).endswith(" source/checkpoints/step-4.")
    assert advice("source", 4).endswith(" source/checkpoints/step-2.")
    assert "No checkpoint from before it is kept. The oldest is of step 2." in advice("source", 2)
    assert advice("branch", 9).endswith(" branch/checkpoints/step-8.")
    assert advice("branch", 8).endswith("/source/checkpoints/step-6.")
    for name, other in ("ab", "ba"):  # Each was made again from the other.
        store_steps(name, steps, info={"branch": {"run": str(Path(other).resolve()), "step": 6}})
    assert "No checkpoint" in advice("a", 5)


@pytest.mark.parametrize("stored", ["format-1", "format-2", "format-3"])
def test_a_run_of_an_earlier_format_is_searched_up_to_an_unfinished_line(command, stored):
    shutil.copytree(ROOT / "tests/compat/stored" / stored / "run", RUN)
    rows = [row for path in RUN.glob("rollouts/train-*.jsonl") for row in read_rows(path)]
    with (RUN / "rollouts/train-2.jsonl").open("a") as file:
        file.write('{"response": "\\ufffd')
    count = sum("\ufffd" in row["response"] for row in rows)
    out = command("show", RUN, "--search", "\ufffd", "--top", 1)[1]
    assert f"is in {count} of the {len(rows)} responses" in out
    assert f"reward {max(r['reward'] for r in rows if chr(0xFFFD) in r['response']):.3g}" in out
    assert command("report", RUN)[0] == 0
    assert f"These are all {len(rows)} responses" in (RUN / "report.html").read_text()


def test_mistakes(command):
    store_steps("a", {1: [{"task": "sums"}]})
    store_run("untrained", {0: [[1]]})
    for flags, words in [
        (["a", "--search", "exit("], r"write it as 'exit\('"),
        (["a", "--top", 0], "--top cannot be 0"),
        (["a", "--top", 1, "--task", "sum"], "It has: sums."),
        (["a", "--top", 1, "--problem", "rows:9"], "has no problem 'rows:9'"),
        (["a", "--top", 1, "--step", 5], "The run is at step 1."),
        (["untrained", "--search", "x"], "The run is at step 0."),
    ]:
        code, _, err = command("show", *flags)
        assert (code, words in err) == (2, True), err
