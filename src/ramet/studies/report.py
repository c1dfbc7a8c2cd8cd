"""A study's report: the comparison of its arms, as a chart and a table."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ramet.report.html import write_report
from ramet.report.plots import Effect, Effects, ReportSection, Table
from ramet.report.sections import StoredRun
from ramet.studies.results import StudyFolder


def write_study_report(
    study: StudyFolder, path: Path, formats: Collection[str] = ()
) -> ReportSection:
    """Writes the study's summary.json and its report. Returns the comparison of its arms."""
    manifest = study.manifest()
    assert manifest is not None
    found = {a: [StoredRun.read(study.run(a, s)) for s in manifest.seeds] for a in manifest.arms}
    arms = {arm: started for arm, runs in found.items() if (started := [r for r in runs if r])}
    comparison = _comparison(study.summarise(manifest))
    write_report(path, study.path.resolve().name, arms, comparison, manifest.metric, formats)
    return comparison


def _comparison(summary: dict[str, Any]) -> ReportSection:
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
