"""Runs the study sdpo_mbpp_small on a local copy of MBPP, and keeps its scores.

python benchmarks/mbpp.py DATA           # about an hour and a half on two cores; it resumes
python benchmarks/mbpp.py DATA --tune    # two learning rates, on the training problems alone
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from evidence import keep, summarise

import ramet
from ramet.studies.results import StudyFolder
from ramet.studies.spec import read_study

NAME = "sdpo_mbpp_small"
TEST_IDS = range(11, 511)
SCORES = ("pass@1", "pass@8", "greedy", "truncated", "length", "reward/visible", "reward/hidden")
RATES, TUNING_SEED, TUNING_PROBLEMS = (3e-5, 1e-4), 11, 50


def write_splits(data: Path, folder: Path) -> dict[str, str]:
    lines = (data / "mbpp" / "sanitized.jsonl").read_text().splitlines(keepends=True)
    folder.mkdir(parents=True, exist_ok=True)
    for name, is_test in (("train", False), ("test", True)):
        rows = (line for line in lines if (json.loads(line)["task_id"] in TEST_IDS) == is_test)
        (folder / f"{name}.jsonl").write_text("".join(rows))
    return {"task.train": str(folder / "train.jsonl"), "task.eval": str(folder / "test.jsonl")}


def scores(metrics: dict[str, float]) -> dict[str, float]:
    return {name: metrics[f"eval/{name}"] for name in SCORES}


def measure(files: dict[str, str]) -> dict[str, Any]:
    study = read_study(NAME, files)
    summary, folder = summarise(study), StudyFolder(study.out)
    runs = {arm: [folder.run(arm, seed) for seed in study.seeds] for arm in study.arms}
    by_arm = {"before": [scores(run.metrics()[0]) for run in runs["grpo"]]}
    for arm, members in runs.items():
        by_arm[arm] = [scores(run.metrics()[-1]) for run in members]
    for arm, seeds in by_arm.items():
        print(f"{arm:7}", *(f"{n} {fmean(seed[n] for seed in seeds):.3f}" for n in seeds[0]))
    return {"seeds": by_arm, "summary": summary}


def tune(files: dict[str, str]) -> None:
    held_out = {**files, "task.eval": "auto", "task.holdout": TUNING_PROBLEMS}
    study = read_study(NAME, held_out, [TUNING_SEED])
    arms = {
        f"{arm}_{rate:g}": ramet.load_config(config, {"optim.lr": rate})
        for arm, config in study.arms.items()
        for rate in RATES
    }
    summary = summarise(replace(study, arms=arms, out=Path("runs", "tuning", NAME)))
    for arm, result in summary["arms"].items():
        print(f"{arm:12} pass@1 {result['mean']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    splits = write_splits(arguments.data, Path("runs", "mbpp_data"))
    if arguments.tune:
        tune(splits)
    else:
        keep(NAME, measure(splits))
