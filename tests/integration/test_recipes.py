"""Every recipe, and every algorithm on every task, runs on a tiny model and real problems."""

from pathlib import Path

import pytest
from helpers.runs import column
from helpers.tiny import save_tiny, thorough, write_rows

from ramet.config.load import RECIPES, recipe_names

DATA = {
    "countdown": "countdown/train.jsonl",
    "gsm8k": "gsm8k/test.jsonl",
    "math": "math500/test.jsonl",
    "choice": "sciknoweval/physics/test.jsonl",
}
TASKS = {"tinyzero": "countdown", "gdpo": "gsm8k", "sdpo": "choice", "sdpo_classic": "choice"}
LARGE = sorted(set(recipe_names()) - {"quickstart", "countdown_small"})


@pytest.fixture
def small(command, real_data, tmp_path):
    """Trains for two steps on a few rows of a task's public data."""
    model = save_tiny(tmp_path / "model", max_position_embeddings=4096)

    def run(task, *flags):
        lines = (real_data / DATA[task]).read_text().splitlines(keepends=True)
        (tmp_path / "rows.jsonl").write_text("".join(lines[:10]))
        sizes = ["--steps", 2, "--rollout.prompts", 4, "--rollout.max-tokens", 4]
        sizes += ["--eval.problems", 1, "--task.train", "rows.jsonl", "--task.split", "seeded"]
        code, _, err = command("train", *flags, "--model", model, "--out", "run", *sizes)
        assert code == 0, err
        assert "has no effect" not in err
        assert max(column("train/logprob_gap")) < 1e-4

    return run


@pytest.mark.parametrize("name", LARGE)
def test_a_recipe_runs_and_says_what_it_needs(small, name):
    other = write_rows(Path("other.jsonl"), [{"problem": "1?", "answer": "1"}])
    sets = ["--eval.sets.math500", other, "--eval.sets.aime24", other]
    small(TASKS.get(name, name), name, *sets * (name == "math"))
    assert "Meant for one" in (RECIPES / f"{name}.toml").read_text()


@pytest.mark.parametrize("task", ["choice", *map(thorough, ["countdown", "gsm8k", "math"])])
@pytest.mark.parametrize("name", ["ppo", "gdpo", "sdpo"])
def test_only_the_name_changes_between_algorithms(small, task, name):
    small(task, "--task.name", task, "--algorithm.name", name, "--rollout.samples", 2)
    assert name != "sdpo" or column("train/hinted") == [1, 1]
