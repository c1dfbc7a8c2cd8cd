"""A study of a mix: a verdict for each task."""

import json
from pathlib import Path
from statistics import fmean

import pytest
from helpers.tiny import read_rows, write_rows
from scipy import stats

from ramet.studies.spec import read_study

STUDY = """
base = "my.toml"
seeds = [1]
steps = 1
out = "study"
tasks.sums = { weight = 3 }
tasks.gsm8k = { train = "more.jsonl", prompt = "More: {question}" }
[arms.both]
[arms.other]
"""
SEEDS = range(6)


@pytest.fixture
def study(train, command, study_runs):
    write_rows(Path("more.jsonl"), [{"question": f"{i}*2?", "answer": 2 * i} for i in range(25)])

    def run(arm, *flags, expect=0):
        Path("study.toml").write_text(STUDY + arm)
        code, out, err = command("study", "study.toml", *flags)
        assert code == expect, err
        return out + err

    return run


def summary():
    return json.loads(Path("study/summary.json").read_text())


def store_study(solved, sizes=(("a", 40), ("b", 10))):
    """`solved(arm, task, seed)` is how many problems are. The arms weigh a and b 3:1 and 1:3."""
    for arm, weights in {"old": (3, 1), "new": (1, 3)}.items():
        for seed in SEEDS:
            run, metrics = Path(f"study/{arm}/seed-{seed}"), {"step": 1}
            for task, size in sizes:
                (run / "rollouts" / task).mkdir(parents=True)
                rights = [i < solved(arm, task, seed) for i in range(size)]
                rows = [
                    {"problem": f"{task}/{i}", "group": i, "prompt": "", "response": ""}
                    | {"task": task, "correct": right, "reward": float(right)}
                    for i, right in enumerate(rights)
                ]
                write_rows(run / "rollouts" / task / "eval-1.jsonl", rows)
                metrics |= {f"eval/{task}/{name}": fmean(rights) for name in ("pass@1", "reward")}
            write_rows(run / "metrics.jsonl", [metrics])
            settings = "tasks.a.weight = {}\ntasks.b.weight = {}".format(*weights)
            (run / "config.toml").write_text(settings)
            info = {"format": 3, "hashes": {}, "finished": True, "resolved": {"steps": 1}}
            (run / "run.json").write_text(json.dumps(info))
    manifest = {"format": 3, "arms": ["old", "new"], "seeds": [*SEEDS], "metric": "auto"}
    manifest |= {"steps": {"old": 1, "new": 1}, "caveats": []}
    Path("study/study.json").write_text(json.dumps(manifest))


def trade_off(arm, task, seed):
    return {"old": {"a": 37, "b": 0}, "new": {"a": 2, "b": 9}}[arm][task] + seed % 2


def test_arms_that_weigh_the_tasks_differently_get_a_verdict_for_each(study):
    output = study("tasks.gsm8k.weight = 0", "--metric", "reward")
    assert list(summary()["tasks"]) == ["sums", "gsm8k"]
    for task, judged in summary()["tasks"].items():
        assert f"other against both in eval/{task}/reward: " in output
        for arm, scores in judged["arms"].items():
            rows = read_rows(Path(f"study/{arm}/seed-1/rollouts/{task}/eval-1.jsonl"))
            assert scores["mean"] == pytest.approx(fmean(row["reward"] for row in rows))
            assert scores["words"] in (
                "the baseline",
                "no verdict, as a study cannot tell from one seed",
            )
    page = Path("study/report.html").read_text()
    assert "eval/gsm8k/reward: difference from both" in page
    assert "eval/mean/" not in page
    study("tasks.gsm8k.weight = 0", "--metric", "sums/pass@2")
    assert summary()["metric"] == "eval/sums/pass@2"


@pytest.mark.parametrize(
    ("arm", "flags", "message"),
    [
        ("tasks.gsm8k.seed = 5", [], "other problems than arm both"),
        ('tasks.third.train = "more.jsonl"', [], "the weight 0 is only evaluated"),
        ("", ["--metric", "mean/pass@1"], "set metric to eval/sums/pass@1 or eval/gsm8k/pass@1"),
    ],
)
def test_arms_need_the_same_tasks_and_problems(study, arm, flags, message):
    assert message in study(arm, *flags, expect=2)
    assert not Path("study").exists()


@pytest.mark.parametrize(
    ("arm", "metric", "keys"),
    [
        ("tasks.gsm8k.threshold = 0.1", None, ["tasks.gsm8k.threshold"]),
        ("tasks.gsm8k.threshold = 0.1", "sums/pass@1", []),
        ("tasks.gsm8k.timeout = 9", "reward", ["tasks.gsm8k.timeout"]),
        ("task.threshold = 0.1", None, ["tasks.sums.threshold", "tasks.gsm8k.threshold"]),
        ("tasks.sums.weight = 9", None, []),
    ],
)
def test_a_task_that_is_graded_differently_is_pointed_out(train, arm, metric, keys):
    Path("study.toml").write_text(STUDY + arm)
    caveats = read_study("study.toml", {}, metric=metric).caveats()
    assert [caveat.split()[6].rstrip(",") for caveat in caveats] == keys


def test_a_gain_in_one_task_does_not_hide_a_loss_in_another(command):
    store_study(trade_off)
    assert command("report", "study")[0] == 0
    a, b = (judged["arms"]["new"] for judged in summary()["tasks"].values())
    assert (a["verdict"], b["verdict"]) == ("worse", "better")
    assert (a["difference"], b["difference"]) == pytest.approx((-35 / 40, 9 / 10))


def test_the_tasks_share_the_chance_of_a_false_verdict(command):
    lead = [0, 1, 0, 0, 0, 0]
    store_study(lambda arm, task, seed: lead[seed] * (arm == "new"), sizes=[("a", 1), ("b", 1)])
    command("report", "study")
    high = summary()["tasks"]["a"]["arms"]["new"]["difference_high"]
    wanted = stats.ttest_1samp(lead, 0).confidence_interval(1 - 0.05 / 2).high
    assert high == pytest.approx(wanted)


def test_a_tasks_reward_that_was_edited_between_runs_costs_only_its_verdict(command):
    store_study(trade_off)
    for run in Path("study").glob("*/seed-*"):
        with (run / "config.toml").open("a") as file:
            file.write('\ntasks.b.reward = "my.py:score"')
        info = json.loads((run / "run.json").read_text())
        info["hashes"]["tasks.b.reward"] = [run.parent.name]
        (run / "run.json").write_text(json.dumps(info))
    command("report", "study")
    a, b = (judged["arms"]["new"] for judged in summary()["tasks"].values())
    assert a["verdict"] == "worse"
    assert b["words"] == "no verdict, as the runs are graded with different tasks.b.reward"
