"""Every view of a run shows its tasks, or its data sources, apart."""

import html
import re
from pathlib import Path
from statistics import fmean

import pytest
from helpers.mixes import WEIGHTS, train_mix
from helpers.runs import RUN
from helpers.tiny import read_rows, write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ramet.metrics.summary import print_summary


def held_out(task, step=2, run=RUN):
    return read_rows(run / f"rollouts/{task}/eval-{step}.jsonl")


def mean_reward(rows):
    return fmean(row["reward"] for row in rows)


def test_a_mix_in_the_terminal_the_result_and_a_logger(command, llama, capsys):
    result = train_mix(llama, log={"to": "tensorboard"})
    mean = fmean([mean_reward(held_out(task)) for task in WEIGHTS], WEIGHTS.values())
    assert f"The weighted mean of the tasks: reward {mean:.3f}" in capsys.readouterr().err
    assert result.stages[-1].rollouts == held_out("sums") + held_out("turns")

    print_summary(result.stages, result.metrics, None)
    out = capsys.readouterr().out
    assert re.search(rf"weighted mean of the tasks:\n.*\n.*\n reward +\S+ +{mean:.3f}", out)
    for task in WEIGHTS:
        assert f"On 3 {task} problems" in out
        assert f"On 3 {task} problems" in result._repr_html_()

    trained, evaluated = (
        {o.get_label(): o.get_ydata() for o in a.lines} for a in result.plot().axes
    )
    rows = read_rows(RUN / "rollouts/train-2.jsonl")
    for task in WEIGHTS:
        wanted = mean_reward(row for row in rows if row["task"] == task)
        assert trained[f"train/{task}/reward"][-1] == pytest.approx(wanted)
    assert list(evaluated) == ["eval/sums/pass@1", "eval/turns/reward", "eval/mean/reward"]

    assert "train/correct" not in result.metrics
    is_dead = len({row["reward"] for row in rows if row["task"] == "sums"}) == 1
    assert [result.metrics[f"train/{task}/dead_groups"] for task in WEIGHTS] == [is_dead, 1]
    events = EventAccumulator(str(RUN / "tensorboard")).Reload()
    samples = events.Tensors("samples/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert re.findall(r"task: (\w+)", samples) == ["sums"] * 3 + ["turns"] * 3


def test_show_takes_a_task_and_gives_each_turn_its_reward_and_advantage(command, llama):
    train_mix(llama, steps=1)
    path = RUN / "rollouts/train-1.jsonl"
    rows = read_rows(path)
    first = next(row for row in rows if row["task"] == "turns")
    first |= {"advantage": 1.0, "turn_advantages": [0.25, -0.5]}
    write_rows(path, rows)
    out = command("show", RUN, "--task", "turns")[1]
    assert out.startswith(f"Step 1, task turns, problem {first['problem']}\n")
    assert "rewards by turn (1, 2), advantages by turn (0.25, -0.5)" in out
    out = command("show", RUN, "--task", "sums", "--step", 0)[1]
    assert out.startswith(
        f"The evaluation at step 0, task sums, problem {held_out('sums', 0)[0]['problem']}"
    )
    assert "It has: sums, turns." in command("show", RUN, "--task", "sum")[2]


def test_two_mixes_are_compared_task_by_task(command, llama):
    train_mix(llama, optim={"lr": 1e-2})
    assert command("eval", RUN, "--model", llama, "--out", "base")[0] == 0
    assert command("report", "base", RUN)[0] == 0
    page = html.unescape(Path("report.html").read_text())
    before, after = held_out("sums", 0, Path("base")), held_out("sums")
    gain = fmean(new["correct"] - old["correct"] for old, new in zip(before, after, strict=True))
    assert re.findall(r"Its difference from base is (\S+)", page) == [f"{gain:+.3f}", "+0.000"]


def test_one_tasks_data_sources_are_shown_apart(train, command):
    rows = [{"question": f"{i}?", "answer": i, "data_source": "ab"[i % 2]} for i in range(60)]
    write_rows(Path("rows.jsonl"), rows)
    Path("reward.py").write_text("score = lambda r, p: float(p['data_source'] == 'a')")
    out, _ = train("--steps", 1)
    tasks = [row["task"] for row in read_rows(RUN / "rollouts/eval-1.jsonl")[::4]]
    page = html.unescape((RUN / "report.html").read_text())
    for source, rate in {"a": "1.000", "b": "0.000"}.items():
        assert f"On {tasks.count(source)} {source} problems" in out
        assert re.search(
            rf"on {tasks.count(source)} {source} problems is {rate} .* change is \+0", page
        )
        assert f", task {source}, " in command("show", RUN, "--task", source, "--step", 0)[1]
