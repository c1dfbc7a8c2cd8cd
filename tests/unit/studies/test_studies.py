"""Studies, and the statistics that they rest on."""

import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import psutil
import pytest
from helpers.runs import assert_all_end, column, contents, running, wait_for
from helpers.stored import store_run
from scipy import stats

from ramet.config import Config
from ramet.config.load import STUDIES, load_config, recipe_names
from ramet.metrics.console import duration
from ramet.runs.folder import RunFolder
from ramet.runs.migrate import with_former_defaults
from ramet.studies.results import StudyFolder, StudyManifest
from ramet.studies.spec import read_study
from ramet.studies.verdicts import compare_arms
from ramet.studies.workers import Need, Slot, Workers, plan_slots

STUDY = """
base = "my.toml"
seeds = [1, 2, 3]
metric = "reward"
out = "study"
steps = 6
eval.every = 6
warmstart = { steps = 2, lr = 1e-4 }
[arms.still]
optim.lr = 0.0
[arms.moving]
algorithm.kl = 0.001
"""


@pytest.fixture
def study(train, command, study_runs):
    """Its runs are done in this process, and listed in `done`."""
    Path("study.toml").write_text(STUDY)

    def run(*flags, expect=0):
        code, out, err = command("study", "study.toml", *flags)
        assert code == expect, err
        return out + err

    run.done = study_runs
    return run


def summary():
    return json.loads(Path("study/summary.json").read_text())


def test_a_study_shares_warm_starts_compares_its_arms_and_resumes(study, train, command):
    assert "cannot tell from one seed" in study("--seeds", 1, "--checkpoint.keep", 0)
    assert study.done == ["_warm/still/seed-1", "still/seed-1", "moving/seed-1"]
    assert summary()["arms"]["moving"]["low"] is None
    output = study("--checkpoint.keep", 0)
    assert len(study.done) == 9
    still, moving = summary()["arms"].values()
    finals = [column("eval/reward", Path(f"study/moving/seed-{s}"))[-1] for s in (1, 2, 3)]
    assert moving["mean"] == pytest.approx(fmean(finals))
    assert moving["difference"] == pytest.approx(moving["mean"] - still["mean"])
    assert moving["low"] < moving["mean"] < moving["high"]
    assert moving["tokens"] > 0
    assert moving["words"] in output
    assert "eval/reward: difference from still" in Path("study/report.html").read_text()
    assert command("report", "study", "--save", "csv")[0] == 0
    drawn = Path("study/report/eval-reward-difference-from-still.csv").read_text().splitlines()[1]
    assert drawn == "moving,{difference},{difference_low},{difference_high}".format(**moving)
    assert not Path("study/moving/seed-2/checkpoints").exists()

    flags = ["--steps", 6, "--eval.every", 6, "--warmstart.steps", 2, "--warmstart.lr", 1e-4]
    train(*flags, "--algorithm.kl", 0.001, "--seed", 2)
    assert contents(Path("run")) == contents(Path("study/moving/seed-2"))
    assert (
        "another warm start"
        in train(*flags, "--out", "new", "--warmstart.reuse", "study/_warm/still/seed-2", expect=2)[
            1
        ]
    )
    assert "Delete that folder" in study(
        "--checkpoint.keep", 0, "--rollout.max-tokens", 5, expect=2
    )
    assert len(study.done) == 9


def test_no_run_outlives_a_study_that_is_killed(train):
    endless = STUDY.replace("steps = 6", "steps = 100_000")
    Path("study.toml").write_text(f'requires = ["my.toml"]\nmodel = "run/model"\n{endless}')
    flags = ["--jobs", 2, "--seeds", 1, "--warmstart.steps", 0]
    with running("study", "study.toml", *flags) as process:
        wait_for(process, "study/moving/seed-1/metrics.jsonl")
        children = process.children(recursive=True)
        try:
            process.kill()
            assert_all_end(children)
        finally:
            for child in filter(psutil.Process.is_running, children):
                child.kill()


def test_what_is_true_of_every_arm_is_said_once(study):
    output = study("--prepare")
    assert (output.count("Checking arm"), output.count("training problems.")) == (2, 1)


def test_runs_side_by_side_survive_a_stop_and_a_death_and_equal_those_done_alone(train):
    dying = "import os\ndef loss(new, old, advantages, mask):\n    return -new * advantages"
    Path("own.py").write_text(f"{dying} if len(new) < 4 else os._exit(9)")
    Path("torch.py").write_text("raise SystemExit('A file of the user stood in for a package.')")
    Path("study.toml").write_text(STUDY.replace("optim.lr = 0.0", 'algorithm.loss = "own.py:loss"'))
    with Path("reward.py").open("a") as file:
        file.write("import os\nassert not os.environ.get('PYTHONSAFEPATH')")
    command = ["study", "study.toml", "--jobs", 2, "--seeds", "1,2"]
    with running(*command, safe_path=True) as process:
        wait_for(process, "study/moving/seed-1/metrics.jsonl")
        children = process.children(recursive=True)
        process.terminate()
        assert process.wait(60) == 143
        assert_all_end(children)
    with running(*command, safe_path=True) as process:
        assert process.wait(240) == 1
    output = Path("output").read_text()
    assert "2 runs go at a time" in output
    assert re.search("tries them again: still/seed-., still/seed-.", output)
    assert summary()["unfinished"] == ["still/seed-1", "still/seed-2"]
    flags = ["--steps", 6, "--eval.every", 6, "--warmstart.steps", 2, "--warmstart.lr", 1e-4]
    train(*flags, "--algorithm.kl", 0.001)
    assert contents(Path("run")) == contents(Path("study/moving/seed-1"))


@pytest.mark.parametrize(
    ("need", "gpus", "jobs", "slots"),
    [
        (Need(1, 1e9, "cpu"), [], None, [Slot(1)] * 8),
        (Need(1, 7e9, "cpu"), [], None, [Slot(4)] * 2),
        (Need(1, 99e9, "cpu"), [], None, [Slot(8)]),
        (Need(2, 1e9, "cpu"), ["0"], None, [Slot(1)] * 4),
        (Need(1, 1e9, "cpu"), [], 3, [Slot(2)] * 3),
        (Need(1, 99e9, "cuda"), ["4", "7"], None, [Slot(4, ("4",)), Slot(4, ("7",))]),
        (Need(2, 1e9, "cuda"), list("01234"), None, [Slot(2, ("0", "1")), Slot(2, ("2", "3"))]),
        (Need(1, 1e9, "cuda"), ["0"], 2, [Slot(4, ("0",))] * 2),
        (Need(1, 1e9, "cuda:1"), ["0", "1"], None, [Slot(8)]),
    ],
)
def test_eight_cores_and_the_gpus_are_shared_out_as_far_as_memory_allows(need, gpus, jobs, slots):
    assert plan_slots(need, 8, gpus, 16e9, jobs) == slots


def test_a_failed_warm_start_costs_only_the_runs_that_need_it(study, monkeypatch):
    collect = Workers.collect

    def failing(workers, seconds):
        return [(job, job.name != "_warm/still/seed-1") for job, _ in collect(workers, seconds)]

    monkeypatch.setattr(Workers, "collect", failing)
    assert "again: still/seed-1, moving/seed-1" in study("--seeds", "1,2", "--steps", 1, expect=1)
    assert study.done[1:] == ["_warm/still/seed-2", "still/seed-2", "moving/seed-2"]


def test_arms_with_a_token_budget_are_compared_where_each_ended(study):
    Path("study.toml").write_text(STUDY.replace("algorithm.kl = 0.001", "rollout.samples = 8"))
    study("--seeds", 1, "--rollout.token-budget", 200, "--warmstart.steps", 0)
    for arm, scores in summary()["arms"].items():
        tokens = column("tokens/completion", Path(f"study/{arm}/seed-1"))
        assert sum(tokens[:-1]) < 200 <= sum(tokens) == scores["tokens"]
        assert scores["mean"] == pytest.approx(
            column("eval/reward", Path(f"study/{arm}/seed-1"))[-1]
        )


def test_what_a_study_requires_is_trained_first_and_once(study, command):
    Path("first.toml").write_text(Path("my.toml").read_text().replace('"run"', '"first"'))
    Path("study.toml").write_text(f'requires = ["first.toml"]\nmodel = "first/model"\n{STUDY}')
    assert "Run: ramet train first.toml" in study("--prepare", expect=2)
    assert "cannot require other runs" in command("modal", "study", "study.toml", "--dry-run")[2]
    assert "Arm still: " in study("--task.train", "none.jsonl", expect=2)
    assert not Path("first").exists()
    assert "trained first" in study("--seeds", 1, "--steps", 1)
    assert str(Path("first/model").absolute()) in Path("study/still/seed-1/config.toml").read_text()
    assert "trained first" not in study("--seeds", 1, "--steps", 1)
    assert study.done.count("first.toml") == 1
    Path("first.toml").write_text(f"seed = 2\n{Path('first.toml').read_text()}")
    assert "Delete or move it" in study(expect=2)


ADDED = "[arms.twin]\noptim.lr = 0.0\n"
QUICK = ["--seeds", 1, "--steps", 1, "--warmstart.steps", 0]
TEACHERS = {"teacher": [], "teacher's adapter": ["--lora.rank", 2]}


def test_an_arm_is_not_added_once_the_required_model_is_trained_further(study, command):
    first = Path("my.toml").read_text().replace('"run"', '"first"')
    Path("first.toml").write_text(first)
    Path("study.toml").write_text(f'requires = ["first.toml"]\nmodel = "first/model"\n{STUDY}')
    study(*QUICK)
    Path("study.toml").write_text(Path("study.toml").read_text() + ADDED)
    Path("first.toml").write_text(first.replace("steps = 4", "steps = 6"))
    before = contents(Path("first"))
    assert "Put its steps back" in study(*QUICK, expect=2)
    assert contents(Path("first")) == before
    assert command("train", "first.toml")[0] == 0
    assert "starting model has changed" in study(*QUICK, expect=2)
    assert not Path("study/twin").exists()


@pytest.mark.parametrize("changed", ["rows.jsonl", "reward.py", "scale.txt", *TEACHERS])
def test_an_arm_is_not_added_once_what_the_others_read_has_changed(study, train, changed):
    Path("scale.txt").write_text("1")
    reward = "score = lambda response, problem: len(response) * int(open('scale.txt').read())\n"
    Path("reward.py").write_text(reward)
    if changed in TEACHERS:
        train("--steps", 1, *TEACHERS[changed])
        taught = 'algorithm.name = "distill"\nteacher.model = "run/model"'
        Path("study.toml").write_text(STUDY.replace("algorithm.kl = 0.001", taught))
    study(*QUICK)
    Path("study.toml").write_text(Path("study.toml").read_text() + ADDED)
    if changed in TEACHERS:
        train("--steps", 2, *TEACHERS[changed])
    else:
        more = '{"question": "2+2?", "answer": 4}\n' if changed == "rows.jsonl" else "0"
        Path(changed).write_text(Path(changed).read_text() + more)
    assert "changed" in study(*QUICK, expect=2)
    assert not Path("study/twin").exists()


def test_a_study_without_correctness_compares_the_reward_and_says_so(study, command):
    Path("study.toml").write_text(STUDY.replace('metric = "reward"', 'task.threshold = "auto"'))
    assert "declares no correctness" in study(*QUICK)
    assert summary()["metric"] == "eval/reward"
    wanted = column("eval/reward", Path("study/moving/seed-1"))[-1]
    assert summary()["arms"]["moving"]["mean"] == pytest.approx(wanted)
    assert "use --metric reward" in study(*QUICK, "--metric", "pass@1")
    assert summary()["unfinished"] == []
    assert "failed" not in summary()["arms"]["moving"]["words"]
    assert command("report", "study/still/seed-1", "study/moving/seed-1")[0] == 0
    assert "The mean reward on" in Path("report.html").read_text()


def test_what_is_added_to_a_study_of_an_earlier_release_has_its_defaults(study):
    flags = ["--steps", 1, "--task.strict", "false", "--rollout.truncated", "grade"]
    study("--seeds", 1, *flags)
    for path in Path("study").rglob("run.json"):
        edit_info(path.parent, format=2)
    Path("study.toml").write_text(STUDY + ADDED)
    for _ in range(2):
        study("--seeds", "1,2", "--steps", 1)
    assert len(study.done) == len(set(study.done)) == 8
    for run in ("still/seed-2", "twin/seed-1"):
        assert RunFolder(Path("study", run)).config().rollout.truncated == "grade"


def test_a_method_that_an_earlier_study_lacks_has_todays_defaults():
    grpo, sdpo = Config(), load_config({"algorithm.name": "sdpo"})
    assert with_former_defaults(sdpo, [grpo]).teacher == sdpo.teacher
    assert with_former_defaults(sdpo, [grpo]).algorithm == sdpo.algorithm
    assert with_former_defaults(sdpo, [grpo]).optim.lr == "auto"
    assert with_former_defaults(sdpo, [grpo, sdpo]).algorithm.policy_weight == 0


@pytest.mark.parametrize("level", [0.0, 0.5])
def test_the_planned_seeds_give_a_verdict_in_about_four_studies_of_five(study, level):
    rng = np.random.default_rng(0)
    pilot = {(arm, seed): level + rng.normal(0, 0.05) for arm in "ab" for seed in (1, 2, 3, 4)}
    runs = {key: [[0] * 4, [value] * 4] for key, value in pilot.items()}
    stored_study("eval/reward", [1, 2, 3, 4], runs, {"tokens/completion": 1000, "time/step": 30})
    output = study("--plan", 0.04)
    deviation, needed, safe = re.search(r" b +4 +([\d.]+) +(\d+) +(\d+)", output).groups()
    gaps = [pilot["b", seed] - pilot["a", seed] for seed in (1, 2, 3, 4)]
    assert float(deviation) == pytest.approx(np.std(gaps, ddof=1), abs=1e-3)

    def power(seeds):
        draws = rng.normal(0.04, np.std(gaps, ddof=1), (500, seeds, 1))
        pairs = ({"a": 0 * draw + level, "b": draw + level} for draw in draws)
        return fmean(compare_arms(pair, is_rate=False)["b"].verdict == "better" for pair in pairs)

    assert power(int(needed) - 3) < 0.75 < power(int(needed))
    assert int(safe) > int(needed)
    words = " ".join(output.split())
    assert f"{2 * int(needed)} runs, which generate {4000 * int(needed):,} tokens" in words
    assert f"take {duration(120 * int(needed))} " in words
    assert not study.done


def test_a_plan_asks_for_more_problems_where_no_seeds_would_do(study):
    runs = {("a", seed): [[0] * 4] * 2 for seed in (1, 2)}
    runs |= {("b", seed): [[0] * 4, [1 + seed / 50, -1, 1, -1]] for seed in (1, 2)}
    stored_study("eval/reward", [1, 2], runs)
    problems = int(re.search(r"([\d,]+) \(has 4\)", study("--plan", 0.1))[1].replace(",", ""))
    least = (2.8 * math.sqrt(4 / 3) / 0.1) ** 2
    assert least < problems < 4.2 * least


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plan", 0.1], "needs a pilot"),
        (["--plan", "3%"], "such as --plan 0.03"),
        (["--plan", 0], "such as --plan 0.03"),
        (["--jobs", 0], "runs at a time"),
    ],
)
def test_a_plan_or_jobs_that_cannot_be_are_refused(study, flags, message):
    assert message in study(*flags, expect=2)
    assert not study.done


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("algorithm.kl", "algorithm.kll", "Arm moving: There is no setting"),
        ("algorithm.kl = 0.001", "rollout.samples = 1", "Arm moving: grpo compares"),
        ("algorithm.kl = 0.001", "rollout.max_tokens = 600", "Arm moving: The prompt"),
        ("algorithm.kl = 0.001", "task.seed = 5", "other problems than arm still"),
        ("algorithm.kl = 0.001", "seed = 5", "sets seed"),
        ("algorithm.kl = 0.001", 'warmstart.reuse = "nowhere"', "not a finished run of 0 steps"),
        ("[arms.moving]", "", "two arms or more"),
        ("[arms.moving]", '[arms."../up"]', "plain word"),
        ("[1, 2, 3]", "[1, 1]", "different whole numbers"),
        ('"reward"', '"pass@8"', "does not measure eval/pass@8"),
        ('"reward"', '"train/reward2"', "A study compares"),
    ],
)
def test_every_arm_is_checked_before_the_first_starts(study, old, new, message):
    Path("study.toml").write_text(STUDY.replace(old, new))
    assert message in study(expect=2)
    assert not study.done
    assert not Path("study").exists()


def test_runs_of_another_length_are_left_out_and_unlike_evaluations_pointed_out(study, command):
    Path("study.toml").write_text(STUDY.replace("algorithm.kl = 0.001", "eval.top_p = 0.9"))
    assert "evaluated with different eval.top_p" in study(
        "--seeds", 1, "--steps", 1, "--warmstart.steps", 0
    )
    study("--seeds", 1, "--steps", 2, "--warmstart.steps", 0, "--prepare")
    command("report", "study")
    assert summary()["unfinished"] == ["still/seed-1", "moving/seed-1"]
    assert summary()["caveats"]


def test_a_falling_learning_rate_is_not_stretched(study):
    flags = ["--seeds", 1, "--warmstart.steps", 0, "--optim.schedule", "linear"]
    study(*flags, "--steps", 1)
    assert "begun for another number of steps" in study(*flags, "--steps", 2, expect=2)


@pytest.mark.parametrize("setting", ['name = "math"', "timeout = 9", "options.strict = true"])
def test_arms_that_are_graded_differently_are_pointed_out(tmp_path, setting):
    path = tmp_path / "study.toml"
    path.write_text(
        f'seeds = [1]\ntask.name = "gsm8k"\n[arms.first]\n[arms.second]\ntask.{setting}'
    )
    [caveat] = read_study(str(path), {}).caveats()
    assert f"different task.{setting.split()[0].split('.')[0]}," in caveat


def stored_study(metric, seeds, runs, costs=()):
    """Each of `runs` is the reward of one response to each problem, at steps 0 and 1."""
    folder = StudyFolder(Path("study"))
    folder.path.mkdir()
    folder.write_manifest(StudyManifest(["a", "b"], seeds, metric, {"a": 1, "b": 1}, []))
    for (arm, seed), stages in runs.items():
        store_run(
            folder.run(arm, seed).path,
            {step: [[reward] for reward in rewards] for step, rewards in enumerate(stages)},
            seed=seed,
            info={"finished": len(stages) == 2, "resolved": {"steps": 1}},
            trained={step: dict(costs) for step in range(len(stages))},
        )


def test_problems_without_a_reward_and_unlisted_runs_are_not_left_out_silently(command):
    runs = {("a", seed): [[0] * 5, [1, 0, 0, 0, 0]] for seed in (1, 2, 3)}
    runs |= {("b", 1): [[0] * 5, [1, None, None, 0, 0]], ("b", 2): [[0] * 5, [1, 1, 1, None, 0]]}
    stored_study("eval/reward", [1, 2], runs)
    assert command("report", "study", "--save", "csv")[0] == 0
    gaps, unlisted = summary()["caveats"]
    assert unlisted.endswith(": a/seed-3.")
    assert "2 in b/seed-1, 1 in b/seed-2" in gaps
    assert summary()["arms"]["a"]["seeds"] == {"1": 0.5, "2": 0.5}
    assert summary()["arms"]["b"]["seeds"] == {"1": 0.5, "2": 0.5}
    assert summary()["arms"]["b"]["difference_high"] is None
    assert Path("study/report/eval-reward.csv").exists()


def clear_win(winner):
    """Six seeds in which one arm solves nearly all of 40 problems, and the other nearly none."""
    return {
        (arm, seed): [[0] * 40, [int((i < 2 + seed % 2) != (arm == winner)) for i in range(40)]]
        for arm in "ab"
        for seed in range(6)
    }


def verdict(command):
    code, out, err = command("report", "study")
    assert code == 0, err
    assert summary()["arms"]["b"]["words"] in out
    return summary()["arms"]["b"]["verdict"], out


@pytest.mark.parametrize(
    ("group", "word"), [([1, None, None, 0], "provisional"), ([1, 1, 1, None], "better")]
)
def test_breaking_the_grader_buys_no_verdict(command, group, word):
    Path("study").mkdir()
    manifest = StudyManifest(["a", "b"], [*range(8)], "eval/pass@1", {"a": 1, "b": 1}, [])
    StudyFolder(Path("study")).write_manifest(manifest)
    for seed in manifest.seeds:
        for arm, usual in {"a": [1, 0, 0, 0], "b": group}.items():
            lucky = [[1] * 4] * ((seed + (arm == "a")) % 3)
            store_run(f"study/{arm}/seed-{seed}", {1: [*lucky, *[usual] * 60][:60]})
    given, out = verdict(command)
    assert given == word
    assert "If they count as wrong" in out
    assert command("report", "study/a/seed-0", "study/b/seed-0")[0] == 0
    assert ("is better on these" in Path("report.html").read_text()) == (word == "better")


def edit_info(run, **changes):
    path = Path(run, "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("winner", "loser", "word"), [("a", "b", "worse"), ("b", "a", "better")])
def test_the_winner_is_named_though_it_is_the_baseline(command, winner, loser, word):
    stored_study("auto", [*range(6)], clear_win(winner))
    assert verdict(command)[0] == word
    assert f"{winner} is better than {loser}" in Path("study/report.html").read_text()
    assert summary()["metric"] == "eval/pass@1"


@pytest.mark.parametrize(
    "spoil",
    [
        shutil.rmtree,
        lambda run: shutil.rmtree(f"{run}/rollouts"),
        lambda run: edit_info(run, finished=False),
        lambda run: edit_info(run, resolved={"steps": 0}),
    ],
)
def test_there_is_no_verdict_from_the_survivors(command, spoil):
    stored_study("eval/pass@1", [*range(6)], clear_win("b"))
    spoil("study/b/seed-5")
    word, out = verdict(command)
    assert (word, summary()["unfinished"]) == ("no verdict", ["b/seed-5"])
    assert summary()["arms"]["b"]["difference_low"] is None
    assert re.search(r"b +no verdict .* 5 of 6 ", out)


@pytest.mark.parametrize(("finished", "word"), [(False, "no verdict"), (True, "provisional")])
def test_dropping_a_seed_from_the_list_buys_no_verdict(command, finished, word):
    stored_study("eval/pass@1", [*range(5)], clear_win("b"))
    edit_info("study/b/seed-5", finished=finished)
    assert verdict(command)[0] == word
    for arm in "ab":
        Path(f"study/{arm}/seed-5").rename(f"moved-{arm}")
    assert verdict(command)[0] == "better"


def test_one_finished_pair_is_not_said_to_be_two_seeds(command):
    runs = {(arm, seed): [[0, 0], [1, 0]] for arm in "ab" for seed in (1, 2)}
    stored_study("eval/pass@1", [1, 2], runs | {("a", 2): [[0, 0]]})
    out = verdict(command)[1]
    assert "1 of the 4 runs" in out
    assert "one seed" not in out


def test_a_reward_that_was_edited_between_two_runs_gives_no_verdict(command):
    stored_study("eval/pass@1", [*range(6)], clear_win("b"))
    for run in Path("study").glob("*/seed-*"):
        (run / "config.toml").write_text('task.reward = "my.py:score"')
        edit_info(run, hashes={"task.reward": [run.parent.name]})
    assert "no verdict, as the runs are graded with different task.reward" in verdict(command)[1]


def test_a_model_that_was_replaced_while_the_study_ran_gives_no_verdict(command):
    stored_study("eval/pass@1", [*range(6)], clear_win("b"))
    for run in Path("study").glob("*/seed-*"):
        edit_info(run, starting_model=run.parent.name)
    assert "changed between one run and another" in verdict(command)[1]


def test_runs_on_other_problems_give_no_verdict(command):
    stored_study("eval/pass@1", [*range(6)], clear_win("b") | {("b", 0): [[0], [1] * 39]})
    assert "no verdict, as the runs were evaluated on different problems" in verdict(command)[1]


def test_arms_that_solve_nothing_are_not_said_to_be_equal(command):
    runs = {(arm, seed): [[0] * 30] * 2 for arm in "ab" for seed in (1, 2)}
    stored_study("eval/pass@1", [1, 2], runs)
    assert "tie on every problem" in command("report", "study")[1]
    wilson = stats.binomtest(0, 30).proportion_ci(method="wilson").high
    b = summary()["arms"]["b"]
    assert (b["difference_low"], b["difference_high"]) == pytest.approx((-wilson, wilson))


def test_an_unfinished_seed_does_not_bend_its_arms_curve(command):
    rising = [[0, 0, 0, 0], [1, 0, 0, 0]]
    runs = {("a", 1): rising, ("a", 2): rising, ("b", 1): rising, ("b", 2): [[1, 1, 1, 1]]}
    stored_study("eval/pass@1", [1, 2], runs)
    command("report", "study", "--save", "csv")
    assert Path("study/report/eval-pass-1.csv").read_text().split()[-2:] == [
        "b,0.0,0.0,,",
        "b,1.0,0.25,,",
    ]
    assert "behind the others of its arm" in Path("study/report.html").read_text()


def test_seeds_that_ended_early_at_different_steps_are_all_in_the_report(command):
    runs = {(arm, seed): [[0, 0], [1, seed - 1]] for arm in "ab" for seed in (1, 2)}
    stored_study("eval/pass@1", [1, 2], runs)
    for seed, step in ((1, 3), (2, 5)):
        path = Path(f"study/b/seed-{seed}")
        info = json.loads((path / "run.json").read_text())
        (path / "run.json").write_text(json.dumps(info | {"stopped_at": step}))
        (path / "rollouts/eval-1.jsonl").rename(path / f"rollouts/eval-{step}.jsonl")
        metrics = path / "metrics.jsonl"
        metrics.write_text(metrics.read_text().replace('"step": 1', f'"step": {step}'))
    assert command("report", "study")[0] == 0
    assert summary()["arms"]["b"]["mean"] == 0.75
    page = Path("study/report.html").read_text()
    assert "behind the others" not in page
    assert "ended early, at step 3" in page


def test_a_flag_may_not_undo_an_arm_and_train_points_to_study(study, command):
    assert "would undo what arm still sets" in study("--optim.lr", 0.1, expect=2)
    assert "ramet study" in command("train", "study.toml")[2]


@pytest.mark.parametrize(
    ("setting", "starts"),
    [
        ('prompting = { mode = "mixed", families.new = "Think." }', 1),
        ('prompting.families.default = "Think."', 2),
        ('eval.families = ["new"]\nprompting.families.new = "Think."', 2),
    ],
)
def test_a_family_splits_the_warm_start_only_if_that_reads_it(tmp_path, setting, starts):
    path = tmp_path / "study.toml"
    path.write_text(f'base = "quickstart"\nseeds = [1]\n[arms.first]\n[arms.second]\n{setting}')
    assert len(read_study(str(path), {}).jobs()[0]) == starts


@pytest.mark.parametrize("name", recipe_names(STUDIES))
def test_a_recipe_has_distinct_arms_and_survives_being_sent(name, tmp_path):
    recipe = read_study(name, {})
    assert len({config.model_dump_json() for config in recipe.arms.values()}) == len(recipe.arms)
    (tmp_path / f"{name}.toml").write_text(recipe.to_toml())
    assert read_study(str(tmp_path / f"{name}.toml"), {}) == replace(recipe, requires={})


def test_a_study_without_seeds_says_so(study):
    Path("study.toml").write_text(STUDY.replace("seeds = [1, 2, 3]", ""))
    assert "has no seeds" in study(expect=2)
