"""A grid's arms, from a study's file and from flags."""

import re
from pathlib import Path

import pytest

from ramet.cli.study import parse_grid
from ramet.config.load import load_config
from ramet.errors import UsageError
from ramet.studies.spec import read_study


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_file(text, flags=None, grid=()):
    Path("study.toml").write_text(f'base = "quickstart"\n{text}')
    return read_study("study.toml", flags or {}, grid=parse_grid(list(grid)))


def test_a_grid_is_crossed_with_the_arms():
    study = from_file(
        "[arms.a]\n[arms.b]\nsteps = 7\noptim.lr = 1\n"
        '[grid]\n"optim.lr" = [1e-6, 3e-6]\nalgorithm.kl = [0, 0.1]'
    )
    seen = {name: (c.steps == 7, c.algorithm.kl, c.optim.lr) for name, c in study.arms.items()}
    assert seen == {
        f"{arm},kl={kl},lr={text}": (arm == "b", kl, float(text))
        for arm in "ab"
        for kl in (0, 0.1)
        for text in ("1e-6", "3e-6")
    }
    assert (study.out, study.seeds) == (Path("runs/study"), [1, 2, 3])


def test_flags_sweep_a_recipe_as_ramet_train_would_run_it():
    texts = ["lora.rank=4,8", "algorithm.name=grpo,maxrl"]
    study = read_study("quickstart", {"steps": 3}, grid=parse_grid(texts))
    flags = {"steps": 3, "lora.rank": 8, "algorithm.name": "maxrl"}
    assert study.arms["algorithm=maxrl,lora.rank=8"] == load_config("quickstart", flags)
    assert study.out == Path("runs/quickstart-sweep")
    reordered = read_study("quickstart", {"steps": 3}, grid=parse_grid(texts[::-1]))
    assert reordered.arms == study.arms


def test_a_sweep_of_a_runs_file_leaves_that_runs_folder_and_seed_alone():
    Path("mine.toml").write_text('model = "a/b"\nout = "mine"\nseed = 9\ntask.name = "countdown"')
    study = read_study("mine.toml", {}, [4], grid=parse_grid(["optim.lr=0.1,0.2"]))
    jobs = [(job.config.out, job.config.seed) for job in study.jobs()[1]]
    assert jobs == [(f"runs/mine-sweep/lr={lr}/seed-4", 4) for lr in (0.1, 0.2)]


def test_values_from_flags_keep_their_inner_commas():
    texts = ["optim.betas=[0.9,0.99],[0.8,0.9]", 'task.system="One, two.",Three']
    assert parse_grid(texts) == {
        "optim.betas": [[0.9, 0.99], [0.8, 0.9]],
        "task.system": ["One, two.", "Three"],
    }


def test_any_text_makes_a_safe_name_of_its_own():
    texts = ["../../up", "../..//up", "", "..", "x" * 300, "y" + "x" * 300, "<b>\\u001b[2J", "é"]
    study = from_file(f"[grid]\ntask.system = {texts}".replace("'", '"').replace("\\\\", "\\"))
    assert len(study.arms) == len(texts)
    for name in study.arms:
        assert re.fullmatch(r"task\.system=[A-Za-z0-9_.-]{1,32}", name)
    Path("sent.toml").write_text(study.to_toml())
    assert read_study("sent.toml", {}).arms == study.arms


@pytest.mark.parametrize(
    ("text", "flags", "grid", "message"),
    [
        ("grid = 3", {}, [], "must be a table"),
        ("[grid]\noptim.lr = 0.1", {}, [], "List its values"),
        ("[grid]\noptim.lr = [0.1]", {}, [], "two arms or more"),
        ("[grid]\noptim.lr = [0.1, 1e-1]", {}, [], "a value of optim.lr twice"),
        ("[grid]\nlr = [0.1, 0.2]", {}, [], "Did you mean 'optim.lr'"),
        ("[grid]\nseed = [1, 2]", {}, [], "the study does itself"),
        ("[grid]\noptim.lr = [0.1, -1]", {}, [], "Arm lr=-1: optim.lr cannot be"),
        (f"[grid]\nsteps = {[*range(1, 66)]}", {}, [], "65 arms, and the limit is 64"),
        ("[grid]\noptim.lr = [0.1, 0.2]", {"optim.lr": 1}, [], "undo what the grid varies"),
        ("[arms.a]\n[arms.b]\noptim.lr = 1", {}, ["optim.lr=2,3"], "arm a apart from b"),
        ("confirm = 1\n[grid]\nsteps = [1, 2]", {}, [], "number of fresh seeds"),
        ("stop_early = 1\n[grid]\nsteps = [1, 2]", {}, [], "true or false"),
        ("seeds = [1]\nstop_early = true\n[grid]\nsteps = [1, 2]", {}, [], "has only one"),
        ("seeds = [1]\nconfirm = 5\n[arms.a]\n[arms.b]", {}, [], "Only a sweep"),
        ("", {}, ["optim.lr=,"], "Give a setting's values"),
    ],
)
def test_a_mistake_in_a_grid_is_explained(text, flags, grid, message):
    with pytest.raises(UsageError, match=message):
        from_file(text, flags, grid)
