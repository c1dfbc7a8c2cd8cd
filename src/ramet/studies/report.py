"""A study's summary as tables, charts and sentences, for the terminal and its report."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ramet.metrics.rollouts import trained_origins
from ramet.report.html import write_report
from ramet.report.plots import Effect, Effects, ReportSection, Table
from ramet.report.stored import StoredRun
from ramet.runs.folder import write_versioned
from ramet.runs.scores import split_metric
from ramet.studies.results import StudyFolder
from ramet.studies.sharpening import ArmGains, measure_gains
from ramet.studies.summary import Summary, summarise_study
from ramet.studies.sweep import summarise_sweep
from ramet.types import GREEDY

COSTS_NOTE = "The tokens generated and the seconds are those of one run's RL steps."
COMPARISON_NOTE = (
    "Intervals are 95%, over seeds and problems. Differences are paired by both, and their "
    "intervals hold for all the {} together. " + COSTS_NOTE
)
RANKING_NOTE = (
    "Intervals are 95%, over seeds and problems. The scores at the top are too high on average, "
    "because luck helped to put them there. " + COSTS_NOTE
)
GAINS_NOTE = (
    "The best start is the model before RL at the best of the temperatures tried, which needs no "
    "training. Left is the trained model's pass@1 minus that. The last column has both models "
    "decode greedily."
)
CHART_NOTE = "A dot is the mean{}, its bar the 95% interval, and a tick one seed."
LONGEST_LABEL = 52


def write_study_report(
    study: StudyFolder, path: Path, formats: Collection[str] = ()
) -> ReportSection:
    """Writes the study's summary.json and its report. Returns the comparison of its arms."""
    manifest = study.manifest()
    assert manifest is not None
    summary = (summarise_sweep if manifest.ranked else summarise_study)(study, manifest)
    gains = measure_gains(study, manifest)
    stored_gains = {m: {arm: asdict(g) for arm, g in by_arm.items()} for m, by_arm in gains.items()}
    write_versioned(study.path / "summary.json", summary | {"sharpening": stored_gains})
    summaries = [*summary["tasks"].values()] if "tasks" in summary else [summary]
    stored = {
        arm: [StoredRun.read(study.run(arm, seed)) for seed in manifest.seeds]
        for arm in summaries[0]["arms"]
    }
    arms = {arm: started for arm, runs in stored.items() if (started := [r for r in runs if r])}
    sources = next((trained_origins(run.columns) for run, *_ in arms.values()), [])
    together = ""
    if sources and not split_metric(summaries[0]["metric"])[0]:
        together = f"It judges {', '.join(sources)} together. For one, use --metric NAME/pass@1."
    if manifest.ranked:
        section = _ranking(summary, len(manifest.seeds), [*arms], together)
    else:
        section = _comparison(summaries, len(manifest.seeds), [*arms], together)
    section = _with_gains(section, gains, [*arms])
    metrics = [each["metric"] for each in summaries]
    write_report(path, study.path.resolve().name, arms, section, metrics, formats)
    return section


def _comparison(
    summaries: Sequence[Summary], num_seeds: int, drawn: Sequence[str], remark: str
) -> ReportSection:
    charts = [chart for each in summaries if (chart := _differences(each, drawn)).rows]
    tables = [_comparison_table(each, num_seeds) for each in summaries]
    is_mix = len(summaries) > 1
    general = COMPARISON_NOTE.format("arms and tasks" if is_mix else "arms")
    tables[-1] = replace(tables[-1], note=_sentences(tables[-1].note, general, remark))
    lead = [sentence for each in summaries for sentence in _verdicts(each)]
    note = CHART_NOTE.format(" difference") if charts else ""
    return ReportSection("Did it help?", charts, tables, note, lead)


def _ranking(summary: Summary, num_seeds: int, drawn: Sequence[str], remark: str) -> ReportSection:
    rows, levels = [], []
    for name, arm in summary["arms"].items():
        seeds = [*arm["seeds"].values()]
        count = str(num_seeds) if len(seeds) == num_seeds else f"{len(seeds)} of {num_seeds}"
        level = _ranged(arm["mean"], arm["low"], arm["high"])
        rows.append([str(arm["rank"] or ""), name, arm["standing"], level, count, *_costs(arm)])
        if seeds:
            interval = None if arm["low"] is None else (arm["low"], arm["high"])
            levels.append(Effect(_label(name), arm["mean"], interval, seeds, drawn.index(name)))
    header = ["Rank", "Arm", "Standing", summary["metric"], "Seeds", "Tokens", "Seconds"]
    stops = (f"{arm} was stopped: {reason}." for arm, reason in summary["stopped"].items())
    note = _sentences(*stops, _omissions(summary), RANKING_NOTE, remark)
    tables = [Table("Ranking", header, rows, note)]
    charts = [Effects(f"{summary['metric']} of each arm", levels)]
    lead = [summary["words"]]
    if final := summary["confirmation"]:
        table = _comparison_table(final, len(final["seeds"]))
        fresh = "These seeds had no part in the ranking. Their runs are in the folder confirmation."
        header = ["On fresh seeds", *table.header[1:]]
        tables.append(Table("Confirmation", header, table.rows, _sentences(table.note, fresh)))
        chart = _differences(final, drawn)
        charts.append(replace(chart, title=f"{chart.title} on fresh seeds"))
        lead += _verdicts(final)
    charts = [chart for chart in charts if chart.rows]
    note = CHART_NOTE.format("") if charts else ""
    return ReportSection("Which is best?", charts, tables, note, lead)


def _with_gains(
    section: ReportSection, gains: Mapping[str, Mapping[str, ArmGains]], order: Sequence[str]
) -> ReportSection:
    """Adds a table for each set, and names the arms that may only have grown surer."""
    tables, lead = [*section.tables], [*section.lead]
    for number, (metric, by_arm) in enumerate(gains.items(), 1):
        arms = {arm: by_arm[arm] for arm in order if arm in by_arm}
        rows = []
        for arm, each in arms.items():
            is_greedy = each.best_temperature == GREEDY
            how = "greedy" if is_greedy else f"at {each.best_temperature:g}"
            gain, left, greedy = (
                _ranged(g.mean, g.low, g.high, "+") for g in (each.gain, each.left, each.greedy)
            )
            rows.append([arm, gain, f"{each.best_score:.3f} {how}", left, greedy])
        header = ["Against its start", f"Gain in {metric}", "Best start", "Left", "Gain if greedy"]
        note = GAINS_NOTE if number == len(gains) else ""
        tables.append(Table(f"Gains {split_metric(metric)[0]}".strip(), header, rows, note))
        if doubtful := [arm for arm, each in arms.items() if each.may_be_sharpening()]:
            names = " and ".join(doubtful) if len(doubtful) < 4 else f"{len(doubtful)} arms"
            lead.append(f"A lower temperature may explain the whole gain in {metric} of {names}.")
    return replace(section, tables=tables, lead=lead)


def _verdicts(summary: Summary) -> list[str]:
    sentences = []
    for name, arm in summary["arms"].items():
        if name != summary["baseline"]:
            outcome = ", ".join(filter(None, [_difference(arm), arm["words"]]))
            sentences.append(
                f"{name} against {summary['baseline']} in {summary['metric']}: {outcome}."
            )
    return sentences


def _differences(summary: Summary, drawn: Sequence[str]) -> Effects:
    """An arm has the colour of its curves, by its place among those that are `drawn`."""
    first = summary["arms"][summary["baseline"]]["seeds"]
    rows = []
    for name, arm in summary["arms"].items():
        if arm["difference"] is not None:
            low, high = arm["difference_low"], arm["difference_high"]
            seeds = [value - first[seed] for seed, value in arm["seeds"].items() if seed in first]
            interval = None if low is None else (low, high)
            rows.append(Effect(_label(name), arm["difference"], interval, seeds, drawn.index(name)))
    return Effects(f"{summary['metric']}: difference from {summary['baseline']}", rows)


def _comparison_table(summary: Summary, num_seeds: int) -> Table:
    rows = []
    for name, arm in summary["arms"].items():
        level = _ranged(arm["mean"], arm["low"], arm["high"])
        seeds = f"{len(arm['seeds'])} of {num_seeds}" if summary["unfinished"] else str(num_seeds)
        verdict = arm["verdict"] or arm["words"]
        rows.append([name, verdict, _difference(arm), level, seeds, *_costs(arm)])
    header = ["Arm", "Verdict", "Difference", summary["metric"], "Seeds", "Tokens", "Seconds"]
    title = f"Comparison {split_metric(summary['metric'])[0]}".strip()
    return Table(title, header, rows, _omissions(summary))


def _omissions(summary: Summary) -> str:
    unfinished = ", ".join(summary["unfinished"])
    missing = f"These runs have no result: {unfinished}." if unfinished else ""
    return _sentences(missing, *summary["caveats"])


def _label(arm: str) -> str:
    """A chart has little room for a name, so a long one loses its middle."""
    half = LONGEST_LABEL // 2
    return arm if len(arm) <= LONGEST_LABEL else f"{arm[: half - 1]}…{arm[-half:]}"


def _difference(arm: dict[str, Any]) -> str:
    return _ranged(arm["difference"], arm["difference_low"], arm["difference_high"], "+")


def _ranged(value: float | None, low: float | None, high: float | None, sign: str = "") -> str:
    span = "" if low is None else f" ({low:{sign}.3f} to {high:{sign}.3f})"
    return "" if value is None else f"{value:{sign}.3f}{span}"


def _costs(arm: dict[str, Any]) -> list[str]:
    return ["" if arm[key] is None else f"{arm[key]:,.0f}" for key in ("tokens", "seconds")]


def _sentences(*texts: str) -> str:
    return " ".join(filter(None, texts))
