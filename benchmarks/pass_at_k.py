"""Runs the study pass_at_k, keeps its summary for every k, and draws docs/images/pass-at-k.png.

python benchmarks/pass_at_k.py           # about an hour on one core
python benchmarks/pass_at_k.py --draw    # only the picture, from the kept summary
"""

import argparse
import json
from dataclasses import replace
from statistics import fmean
from typing import Any

from evidence import GREY, IMAGES, KEPT, keep, summarise
from matplotlib.figure import Figure

from ramet.studies.results import StudyFolder
from ramet.studies.spec import read_study
from ramet.studies.summary import summarise_study

NAME = "pass_at_k"
KS = (1, 2, 4, 8, 16)
WARM = "warm start"


def measure() -> dict[str, Any]:
    """By k: each arm's part of the study's summary, and the warm start's score under each seed."""
    study = read_study(NAME, {})
    summarise(study)
    folder = StudyFolder(study.out)
    manifest, by_k = folder.manifest(), {}
    for k in KS:
        metric = f"eval/pass@{k}"
        warm = {str(seed): folder.run("grpo", seed).metrics()[0][metric] for seed in study.seeds}
        arms = summarise_study(folder, replace(manifest, metric=metric))["arms"]
        by_k[str(k)] = {WARM: {"mean": fmean(warm.values()), "seeds": warm}, **arms}
    return by_k


def draw(by_k: dict[str, Any]) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color=GREY, linewidth=1)
    for arm in by_k["1"]:
        print(f"{arm:11}", *(f"{arms[arm]['mean']:.3f}" for arms in by_k.values()))
        if arm == WARM:
            continue
        gains = [
            [value - arms[WARM]["seeds"][seed] for seed, value in arms[arm]["seeds"].items()]
            for arms in by_k.values()
        ]
        [line] = axes.plot(KS, list(map(fmean, gains)), "o-", label=arm)
        band = list(map(min, gains)), list(map(max, gains))
        axes.fill_between(KS, *band, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.set_xscale("log", base=2)
    axes.set_xticks(KS, list(map(str, KS)))
    axes.set(xlabel="k", ylabel="Held-out pass@k, less the warm start's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(IMAGES / "pass-at-k.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--draw", action="store_true")
    if not parser.parse_args().draw:
        keep(NAME, measure())
    draw(json.loads((KEPT / f"{NAME}.json").read_text()))
