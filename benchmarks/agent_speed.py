"""What it costs to play through the endpoint. docs/benchmarks.md gives the figures.

`guess` times steps of the recipe guess, as the built-in environment and as an agent, and
compares their tokens. `growth` plays more and more episodes at once on a tiny model.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "examples" / "agents")]
FILE = f"{ROOT}/examples/agents/guess.py:run"
BARE = f"{ROOT}/benchmarks/bare_agent.py:run"
USUAL = {"eval.every": 0, "checkpoint.keep": 0, "warmstart.steps": 0, "rollout.compile": False}


def train(player: str, settings: dict) -> None:
    from guess import run

    import ramet

    settings = USUAL | settings | ({} if player == "environment" else {"task.environment": ""})
    agent = {"environment": None, "object": run, "file": FILE, "bare": BARE}[player]
    ramet.train(ramet.load_config("guess", settings), agent=agent)


def measure(player: str, settings: dict) -> tuple[list[dict], float]:
    """The metrics of the steps after the first, and the peak GB of all the run's processes."""
    peak = 0
    with psutil.Popen(
        [sys.executable, __file__, "train", player, json.dumps(settings)], stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            if settings.get("model", "").endswith("tiny"):  # Looking takes time.
                with suppress(psutil.NoSuchProcess):
                    members = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_full_info().pss for member in members))
            time.sleep(1)
    assert process.returncode == 0
    lines = Path(settings["out"], "metrics.jsonl").read_text().splitlines()
    return [*map(json.loads, lines[2:])], peak / 1e9


def replies(run: Path) -> list[list[str]]:
    lines = (run / "rollouts" / "train-1.jsonl").read_text().splitlines()
    return [[m["content"] for m in json.loads(line)["messages"][1::2]] for line in lines]


def guess(scratch: Path, steps: int) -> None:
    import ramet

    warm = ramet.load_config("guess", {"steps": 0, "eval.every": 0, "out": "runs/guess-warm"})
    model, built_in = str(ramet.train(warm).out / "model"), 0.0
    for player in ("environment", "object", "file", "bare"):
        out = scratch / player
        settings = {"model": model, "steps": steps, "task.workers": 128, "out": str(out)}
        seconds = [row["time/step"] for row in measure(player, settings)[0]]
        built_in = built_in or fmean(seconds)
        pairs = zip(replies(out), replies(scratch / "environment"), strict=True)
        print(
            f"{player:12} {', '.join(f'{s:.2f}' for s in seconds)} s a step, "
            f"{fmean(seconds) / built_in:.2f} times the environment's; "
            f"{sum(ours == theirs for ours, theirs in pairs)} of 128 episodes are the same",
            flush=True,
        )


def growth(scratch: Path) -> None:
    from helpers.tiny import save_tiny

    model = str(save_tiny(scratch / "tiny", max_position_embeddings=1024))
    for player in ("object", "file"):
        for episodes in (64, 128, 256):
            settings = {"model": model, "steps": 2, "out": str(scratch / f"{player}-{episodes}")}
            settings |= {"rollout.prompts": episodes // 8, "task.workers": episodes}
            [row], gigabytes = measure(player, settings)
            print(
                f"{player:7} {episodes:4} episodes of {row['train/turns']:.1f} calls: "
                f"{row['time/rollout']:.1f} s, {gigabytes:.2f} GB, {row['train/ungraded']} lost",
                flush=True,
            )


if __name__ == "__main__" and sys.argv[1:2] == ["train"]:
    train(sys.argv[2], json.loads(sys.argv[3]))
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["guess", "growth"])
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        guess(Path(folder), options.steps) if options.what == "guess" else growth(Path(folder))
