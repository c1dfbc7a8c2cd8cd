"""Every recipe, and every algorithm on every task, runs on a tiny model."""

from pathlib import Path

import pytest
from helpers.runs import column
from helpers.tiny import save_tiny, thorough, write_rows

from ramet.config.load import recipe_names

ROWS = {
    "countdown": lambda i: {"nums": [i, 2, 30], "target": 32 + i},
    "gsm8k": lambda i: {"question": f"Ann has {i} and gets 2.", "answer": f"Add.\n#### {i + 2}"},
    "math": lambda i: {"problem": f"Halve ${i}$.", "answer": rf"\frac{{{i}}}{{2}}", "level": i % 2},
    "code": lambda i: {"text": f"Add {i}.", "test_list": [f"assert f(1) == {i + 1}"] * 2},
    "choice": lambda i: {"prompt": f"Is {i} even?\n\nA: yes\nB: no", "answer": "AB"[i % 2]},
}
"""In the columns of each task's public data."""
TASKS = {
    "tinyzero": "countdown",
    "tinyzero_3b": "countdown",
    "lora_7b_24gb": "math",
    "lora_7b_80gb": "math",
    "mbpp": "code",
    "mbpp_small": "code",
    "gdpo": "gsm8k",
    "gsm8k_ppo": "gsm8k",
    "sdpo": "choice",
    "sdpo_trinity": "choice",
}
TEST_BED = {name for name in recipe_names() if name.startswith("testbed")}
SMALL = {"quickstart", "mix", "countdown_small", "guess", "shapes", *TEST_BED}
LARGE = sorted(set(recipe_names()) - SMALL)


@pytest.fixture
def small(command, tmp_path):
    """Trains for two steps on a few rows for a task."""
    model = save_tiny(tmp_path / "model", max_position_embeddings=4096)

    def run(task, *flags):
        write_rows(tmp_path / "rows.jsonl", map(ROWS[task], range(1, 11)))
        sizes = ["--steps", 2, "--rollout.prompts", 4, "--rollout.max-tokens", 4]
        sizes += ["--cluster.workers", 1, "--rollout.max-prompt-tokens", 0]
        sizes += ["--eval.problems", 1, "--task.train", "rows.jsonl", "--task.split", "seeded"]
        sizes += ["--task.eval", "auto"]
        code, _, err = command("train", *flags, "--model", model, "--out", "run", *sizes)
        assert code == 0, err
        assert "has no effect" not in err
        assert max(column("train/logprob_gap")) < 1e-4

    return run


@pytest.mark.parametrize("name", LARGE)
def test_a_recipe_runs(small, name):
    other = write_rows(Path("other.jsonl"), [{"problem": "1?", "answer": "1"}])
    sets = ["--eval.sets.math500", other, "--eval.sets.aime24", other]
    small(TASKS.get(name, name), name, *(sets if name == "math" else []))


@pytest.mark.parametrize("task", ["choice", *map(thorough, ["countdown", "gsm8k", "math"])])
@pytest.mark.parametrize("name", ["ppo", "gdpo", "sdpo"])
def test_only_the_name_changes_between_algorithms(small, task, name):
    small(task, "--task.name", task, "--algorithm.name", name, "--rollout.samples", 2)
    assert name != "sdpo" or column("train/hinted") == [1, 1]
