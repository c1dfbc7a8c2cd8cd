"""What a release stored opens whole, and resumes."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers.runs import RUN, column
from helpers.tiny import read_rows, thorough, write_rows

import ramet

HERE = Path(__file__).parent


@pytest.mark.parametrize("ranks", [1, thorough(3)])
@pytest.mark.parametrize("stored", sorted(path.name for path in (HERE / "stored").glob("format-*")))
def test_a_run_that_an_earlier_version_stored_opens_whole(command, stored, ranks):
    """These folders are never written again. A new format adds one beside them.

    That of format 2 was saved by two ranks.
    """
    shutil.copytree(HERE / "stored" / stored, ".", dirs_exist_ok=True)
    # A run records absolute paths. They are stored here without the folder that it was made in.
    info = RUN / "run.json"
    info.write_text(info.read_text().replace('"../', f'"{Path.cwd()}/'))
    metrics, ahead = read_rows(RUN / "metrics.jsonl"), read_rows(Path("next-step.jsonl"))[0]
    evaluation = ramet.evaluate(RUN).metrics
    assert evaluation["eval/reward"] == pytest.approx(metrics[-1]["eval/reward"])
    assert (
        ramet.evaluate(RUN / "rollouts" / "eval-2.jsonl").metrics["eval/max@2"]
        == metrics[-1]["eval/max@2"]
    )
    assert (ramet.export(RUN, "exported") / "chat_template.jinja").is_file()
    checkpoint = RUN / "checkpoints" / "step-2"
    assert ramet.evaluate(checkpoint).metrics["eval/reward"] == evaluation["eval/reward"]
    if ranks == 1:
        code, _, err = command("train", "--branch", checkpoint, "--steps", 3, "--out", "branch")
        assert code == 0, err
        branched = {name: column(name, Path("branch"))[-1] for name in ahead}
        assert branched == pytest.approx(ahead, rel=1e-3, abs=1e-6)
    code, _, err = command("train", RUN / "config.toml", "--steps", 3, "--cluster.workers", ranks)
    assert (code, "Resuming after step 2" in err, "Warning: Resuming" in err) == (0, True, False), (
        err
    )
    assert read_rows(RUN / "metrics.jsonl")[:3] == metrics
    # The next step depends on all the state: weights, critic, reference, teacher and both samplers.
    assert {name: column(name)[-1] for name in ahead} == pytest.approx(ahead, rel=1e-3, abs=1e-6)


COMMON = {
    "model": "tiny",
    "task": {"train": "rows.jsonl", "reward": "r.py:score", "workers": 0},
    "rollout": {"prompts": 3, "samples": 4, "max_tokens": 4},
    "eval": {"samples": 2, "every": 1},
}
BEGUN_WITH = {
    "sdpo": {"optim.lr": 1e-3},
    "gdpo": {"curriculum": {"objective": "advantage", "category": "level"}},
    "maxrl": {"lora.rank": 2, "checkpoint.best": True, "task.prompt": "{context} {question}"},
}


@pytest.fixture
def former_defaults(tmp_path, monkeypatch):
    """Runs of format 2 whose data, rewards and defaults would all be treated otherwise today."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "stored" / "former-defaults", ".", dirs_exist_ok=True)
    shutil.copytree(HERE / "stored" / "format-2" / "tiny", "tiny")
    for path in [
        *Path().glob("*/config.toml"),
        *Path().glob("*/*.json"),
        *Path().glob("*/*/*.json"),
    ]:
        path.write_text(path.read_text().replace("FOLDER", str(tmp_path)))


@pytest.mark.parametrize("name", BEGUN_WITH)
def test_the_same_command_goes_on_as_the_earlier_release_did(former_defaults, name):
    settings = {"out": name, "algorithm.name": name, **BEGUN_WITH[name]}
    for steps in (3, 4):
        history = ramet.train(ramet.load_config(COMMON, settings | {"steps": steps})).history
    expected = json.loads(Path("next-steps.json").read_text())[name]
    for row, wanted in zip(history[3:], expected, strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("data_changed", [False, True])
def test_what_an_earlier_release_trained_on_is_not_evaluated_on(former_defaults, data_changed):
    def contexts(rows):
        return {re.search(r"c\d+", row["prompt"])[0] for row in rows}

    rows = read_rows(Path("rows.jsonl"))
    if data_changed:
        write_rows(Path("rows.jsonl"), rows[1:])
    overrides = {"task.eval": write_rows(Path("all.jsonl"), rows), "model": "maxrl/model"}
    evaluated = ramet.evaluate("maxrl/config.toml", overrides=overrides).stages[0].rollouts
    trained = [row for path in Path().glob("maxrl/rollouts/train-*") for row in read_rows(path)]
    held_out = contexts(read_rows(Path("maxrl/rollouts/eval-0.jsonl")))
    assert contexts(evaluated) == held_out or (data_changed and contexts(evaluated) & held_out)
    assert not contexts(evaluated) & contexts(trained)


def test_ppo_on_an_environment_keeps_the_credit_that_it_began_with(command, llama):
    """A run from before algorithm.credit had its whole reward on the last token."""
    Path("game.py").write_text(
        "import ramet\nclass Game(ramet.Environment):\n"
        "    def reset(self, problem, seed): return 'Go.'\n"
        "    def step(self, reply): return ramet.Step('On.', sum(reply.encode()) % 3)\n"
    )
    rollout = {"prompts": 2, "samples": 2, "max_turns": 3, "max_turn_tokens": 2}
    task = {"environment": "game.py:Game", "workers": 0, "limit": 8}
    settings = {"model": llama, "task": task, "rollout": rollout, "steps": 3, "eval.every": 0}
    settings |= {"algorithm.name": "ppo"}
    whole = ramet.train(settings | {"out": "whole", "algorithm.credit": "episode"}).metrics
    ramet.train(settings | {"out": RUN, "algorithm.credit": "episode", "steps": 1})
    info = json.loads((RUN / "run.json").read_text())
    del info["resolved"]["algorithm.credit"], info["settings"]["algorithm"]["credit"]
    (RUN / "run.json").write_text(json.dumps(info))
    ramet.train(settings | {"out": RUN, "steps": 2})
    resumed, today = (ramet.train(settings | {"out": out}).metrics for out in (RUN, "today"))
    assert resumed["train/value_loss"] == whole["train/value_loss"] != today["train/value_loss"]
