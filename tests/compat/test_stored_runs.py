"""What a release stored opens whole, and resumes."""

import shutil
from pathlib import Path

import pytest
from helpers.runs import RUN, column
from helpers.tiny import read_rows, thorough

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
    code, _, err = command("train", RUN / "config.toml", "--steps", 3, "--cluster.workers", ranks)
    assert (code, "Resuming after step 2" in err, "Warning: Resuming" in err) == (0, True, False), (
        err
    )
    assert read_rows(RUN / "metrics.jsonl")[:3] == metrics
    # The next step depends on all the state: weights, critic, reference, teacher and both samplers.
    assert {name: column(name)[-1] for name in ahead} == pytest.approx(ahead, rel=1e-3, abs=1e-6)
