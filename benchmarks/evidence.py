"""Runs a method's study and its control on the test bed, keeps their summaries and draws them.

python benchmarks/evidence.py gdpo            # the final seeds, and docs/images/gdpo.png
python benchmarks/evidence.py gdpo --tune     # each arm's settings, on other seeds and words
python benchmarks/evidence.py gdpo --draw     # only the picture, from the kept summaries
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import ramet
from ramet.studies.report import write_study_report
from ramet.studies.results import StudyFolder
from ramet.studies.runner import run_study
from ramet.studies.spec import Study, read_study

ROOT = Path(__file__).parents[1]
KEPT, IMAGES = ROOT / "benchmarks" / "evidence", ROOT / "docs" / "images"
TITLES = {
    "curriculum": ("Most categories are trivial or hopeless", "Control: all categories are alike"),
    "difficulty": ("Most problems are always solved", "Control: all problems are alike"),
    "bandit": ("The families differ much", "Control: all families are alike"),
    "gdpo": ("A larger, easy reward competes", "Control: there is one reward"),
    "sdpo": ("The model can use a hint", "Control: it cannot"),
    "distill": ("The teacher knows more", "Control: it does not"),
    "ppo": ("One token in 27 decides", "Control: one in 7 does"),
    "turns": ("Each of six turns is rewarded", "Control: the reward comes at the end"),
    "partial": ("The short problems", "The long problems, one in eight"),
}
MIXES = ("partial",)
"""These have no control, and are judged on each of their two tasks."""
METRICS = {"pass@1": "Held-out pass@1", "reward": "Held-out reward"}
Settings = dict[str, float]


def each(key: str, *values: float) -> list[Settings]:
    return [{key: value} for value in values]


RATES = [each("optim.lr", 2.5e-4, 5e-4, 1e-3)]
MANY_RATES = [
    each("optim.lr", *(n / 1e5 for n in (20, 25, 30, 35, 40, 50, 60, 70, 80, 100, 120, 150)))
]
HORIZONS = [(1.0, 1.0), (1.0, 0.8), (1.0, 0.5), (1.0, 0.0), (0.5, 1.0), (0.0, 1.0)]
PPO_START = {"optim.lr": 5e-4, "critic.lr": 1e-4}
PPO_STAGES = [
    [PPO_START | {"critic.gamma": gamma, "critic.gae_lambda": lam} for gamma, lam in HORIZONS],
    each("critic.lr", 3e-5, 5e-4),
    each("optim.lr", 2.5e-4, 3.5e-4, 7e-4, 1e-3),
]
STAGES = {"turns": {"grpo": MANY_RATES, "by_turn": MANY_RATES, "ppo": PPO_STAGES}}
"""What each arm tries, if not RATES. All the arms of a study try equally many settings."""
TUNING_SEEDS, TUNING_WORDS = [101, 102], 100
GREY, BLUE = "#6b7280", "#2563eb"


def summarise(study: Study) -> dict[str, Any]:
    if failed := run_study(study):
        sys.exit(f"These runs failed: {', '.join(failed)}")
    write_study_report(StudyFolder(study.out), study.out / "report.html")
    return json.loads((study.out / "summary.json").read_text())


def by_task(summary: dict[str, Any]) -> list[dict[str, Any]]:
    return [*summary["tasks"].values()] if "tasks" in summary else [summary]


def keep(name: str, value: dict[str, Any]) -> None:
    KEPT.mkdir(exist_ok=True)
    (KEPT / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


def label(settings: Settings) -> str:
    """The learning rate, and then any other settings as KEY=VALUE."""
    others = (f"{key}={value:g}" for key, value in settings.items() if key != "optim.lr")
    return " ".join([f"{settings['optim.lr']:g}", *others])


def tune(name: str, arm: str, stages: list[list[Settings]]) -> dict[str, float]:
    """Each stage varies the best settings so far. The best go into the study's file by hand."""
    study = read_study(name, {"task.seed": TUNING_WORDS}, TUNING_SEEDS)
    scores: dict[str, float] = {}
    tried: list[Settings] = []
    for number, stage in enumerate(stages):
        best = max(tried, key=lambda settings: scores[label(settings)], default={})
        trials = {f"{arm}-{i}": best | change for i, change in enumerate(stage)}
        arms = {key: ramet.load_config(study.arms[arm], trial) for key, trial in trials.items()}
        out = Path("runs", "tuning", name, f"{arm}-{number}")
        tasks = by_task(summarise(replace(study, arms=arms, out=out)))
        for key, trial in trials.items():
            scores[label(trial)] = round(fmean(task["arms"][key]["mean"] for task in tasks), 4)
        tried += trials.values()
    return scores


def tune_arms(method: str, name: str) -> dict[str, dict[str, float]]:
    stages = STAGES.get(method, {})
    return {arm: tune(name, arm, stages.get(arm, RATES)) for arm in read_study(name, {}).arms}


def is_rival_first(summary: dict[str, Any]) -> bool:
    """A study of one method has it first. One of several has their rival first."""
    return summary["baseline"] in ("grpo", "waiting")


def draw_arms(axes: Axes, summary: dict[str, Any]) -> None:
    for row, arm in enumerate(summary["arms"].values()):
        colour = BLUE if bool(row) == is_rival_first(summary) else GREY
        seeds = list(arm["seeds"].values())
        axes.plot(seeds, [row + 0.22] * len(seeds), "|", color=colour, alpha=0.6)
        axes.plot([arm["low"], arm["high"]], [row, row], color=colour, linewidth=2)
        axes.plot(arm["mean"], row, "o", color=colour)
        axes.text(arm["mean"], row - 0.15, f"{arm['mean']:.2f}", ha="center", fontsize=9)
    axes.set_yticks(range(len(summary["arms"])), list(summary["arms"]))
    axes.set(xlim=(-0.05, 1.05), ylim=(len(summary["arms"]) - 0.5, -0.6))
    axes.set_xlabel(METRICS[summary["metric"].rpartition("/")[2]])
    axes.spines[["top", "right"]].set_visible(False)


def draw(method: str, names: list[str]) -> None:
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    summaries = (json.loads((KEPT / f"{name}.json").read_text()) for name in names)
    panels = [task for summary in summaries for task in by_task(summary)]
    for axes, summary, title in zip(figure.subplots(1, 2), panels, TITLES[method], strict=True):
        draw_arms(axes, summary)
        axes.set_title(title, fontsize=11)
        for arm, result in list(summary["arms"].items())[1:]:
            method_arm, rival = arm, summary["baseline"]
            ends = [result[f"difference{end}"] for end in ("", "_low", "_high")]
            if not is_rival_first(summary):
                method_arm, rival = rival, method_arm
                ends = [-ends[0], -ends[2], -ends[1]]
            change = "{:+.2f} ({:+.2f} to {:+.2f})".format(*ends)
            print(f"{title:42} {method_arm:12} minus {rival:13} {change}")
    figure.savefig(IMAGES / f"{method}.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("methods", nargs="+", choices=TITLES)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--draw", action="store_true")
    options = parser.parse_args()
    for method in options.methods:
        names = [f"testbed_{method}", *([] if method in MIXES else [f"testbed_{method}_control"])]
        if options.tune:
            keep(f"tuning_{method}", {name: tune_arms(method, name) for name in names})
            continue
        for name in [] if options.draw else names:
            keep(name, summarise(read_study(name, {})))
        draw(method, names)


if __name__ == "__main__":
    main()
