"""`ramet report`: for a run, several runs or a study."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ramet.errors import UsageError
from ramet.report.html import write_page
from ramet.report.plots import FORMATS, Effect, Effects, ReportSection, Table, export
from ramet.report.sections import Arms, StoredRun
from ramet.runs.folder import RunFolder
from ramet.studies.results import StudyFolder


def write_report(
    folders: Sequence[Path], out: Path | None = None, formats: Collection[str] = ()
) -> tuple[Path, ReportSection | None]:
    """Returns where it is, and a study's comparison."""
    if unknown := set(formats) - set(FORMATS):
        raise UsageError(f"--save cannot be {min(unknown)!r}. It takes: {', '.join(FORMATS)}.")
    out = out or (folders[0] if len(folders) == 1 else Path())
    path = out if out.suffix == ".html" else out / "report.html"
    study, comparison, metric = StudyFolder(folders[0]), None, ""
    if len(folders) == 1 and (manifest := study.manifest()):
        found = {
            a: [StoredRun.read(study.run(a, s)) for s in manifest.seeds] for a in manifest.arms
        }
        arms = {arm: started for arm, runs in found.items() if (started := [r for r in runs if r])}
        comparison, metric = verdicts(study.summarise(manifest)), manifest.metric
    else:
        arms = _runs(folders)
    title = folders[0].resolve().name if len(folders) == 1 else f"{len(arms)} runs"
    shown = write_page(path, title, arms, comparison, metric)
    if formats:
        export(shown, path.with_suffix(""), formats)
    return path, comparison


def _runs(folders: Sequence[Path]) -> Arms:
    """Each is named by what its path does not share with the others."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    root, arms = os.path.commonpath([path.parent for path in paths]), {}
    for path in paths:
        if (run := StoredRun.read(RunFolder(path))) is None:
            alone = StudyFolder(path).manifest() is not None
            why = "a study, which has a report to itself" if alone else "not a run's folder"
            raise UsageError(f"{path} is {why}. Give run folders, or the folder of one study.")
        arms[path.relative_to(root).as_posix()] = [run]
    return arms


def verdicts(summary: dict[str, Any]) -> ReportSection:
    chart = _effects(summary)
    if not chart.rows:
        return ReportSection("Did it help?", tables=[_table(summary)])
    note = "A dot is the mean difference, its bar the 95% interval, and a tick one seed."
    return ReportSection("Did it help?", [chart], [_table(summary)], note)


def _effects(summary: dict[str, Any]) -> Effects:
    first, rows = summary["arms"][summary["baseline"]]["seeds"], []
    for colour, (name, arm) in enumerate(summary["arms"].items()):
        if name != summary["baseline"] and arm["difference"] is not None:
            low, high = arm["difference_low"], arm["difference_high"]
            seeds = [value - first[seed] for seed, value in arm["seeds"].items() if seed in first]
            interval = None if low is None else (low, high)
            rows.append(Effect(name, arm["difference"], interval, seeds, colour))
    return Effects(f"{summary['metric']}: difference from {summary['baseline']}", rows)


def _table(summary: dict[str, Any]) -> Table:
    def ranged(value: float | None, low: float | None, high: float | None, sign: str = "") -> str:
        span = "" if low is None else f" ({low:{sign}.3f} to {high:{sign}.3f})"
        return "" if value is None else f"{value:{sign}.3f}{span}"

    rows = []
    for name, arm in summary["arms"].items():
        change, low, high = (arm[f"difference{end}"] for end in ("", "_low", "_high"))
        costs = ["" if arm[key] is None else f"{arm[key]:,.0f}" for key in ("tokens", "seconds")]
        level = ranged(arm["mean"], arm["low"], arm["high"])
        shown = "" if name == summary["baseline"] else ranged(change, low, high, "+")
        rows.append([name, arm["words"], shown, level, str(len(arm["seeds"])), *costs])
    note = (
        "Intervals are 95%, over seeds and problems. Differences are paired by both, and their "
        "intervals hold for all the arms together. The tokens generated and the seconds are those "
        "of one run's RL steps."
    )
    if unfinished := summary["unfinished"]:
        note += f" Left out as unfinished: {', '.join(unfinished)}."
    note = " ".join([note, *summary["caveats"]])
    header = ["Arm", "Verdict", "Difference", summary["metric"], "Seeds", "Tokens", "Seconds"]
    return Table("Comparison", header, rows, note)
