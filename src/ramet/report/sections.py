"""Which charts and tables a report has, from whatever metrics its runs logged."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

from ramet.config.task import MEAN
from ramet.metrics.console import duration
from ramet.metrics.rollouts import group_by, interval_names
from ramet.report.plots import COLOURS, Chart, Line, ReportSection, Table
from ramet.report.stored import Arms, StoredRun, arm_colours, has_seeds
from ramet.runs.scores import join_metric, split_metric
from ramet.types import ONLY_TASK

MAX_POINTS = 300
MAX_ROWS = 100
TRAINING = {
    "train/problems": "Prompts in a step",
    "train/length": "Response length, in tokens",
    "train/turns": "Turns in an episode",
    "train/tool_calls": "Calls of tools in an episode",
    "train/tool_errors": "Failed calls in an episode",
    "train/entropy": "Entropy, in nats a token",
    "train/kl": "KL from the starting policy",
    "train/dead_groups": "Share of groups that teach nothing",
    "train/grad_norm": "Gradient norm",
    "train/explained_variance": "Variance that the critic explains",
}
SAMPLERS = {"prompting/(.+)/prob": "Prompt families", "curriculum/(.+)/weight": "Category weights"}
PASS_AT_K = "pass@k is the chance that at least one of k responses to a problem is correct."
DIVERSITY = {
    "clusters": "clusters@k is how many different lines of reasoning there are among k responses "
    "to a problem, going by their first words.",
    "correct_clusters": "correct_clusters@k counts only correct responses.",
    "solutions": "solutions@k counts their different answers.",
}
CATEGORIES = (
    "A category is the label in the column that curriculum.category names. By default it is how "
    "many numbers a Countdown puzzle has, a GSM8K solution's steps, MATH's level, or the domain."
)
PHASES = {
    "warmstart": "Warm start",
    "rollout": "Generating",
    "update": "Updating",
    "eval": "Evaluating",
}


class Curves:
    """Charts of the metrics that any of the runs has logged, with a line for each arm."""

    def __init__(self, arms: Arms) -> None:
        self.arms = arms
        self.firsts = [run for run, *_ in arms.values()]
        self.names = [*dict.fromkeys(n for runs in arms.values() for r in runs for n in r.columns)]
        self.tasks = [*dict.fromkeys(t for r in self.firsts for t in r.config.tasks or [ONLY_TASK])]
        self.origins = [*dict.fromkeys(name for run in self.firsts for name in run.origins)]
        self._colours = arm_colours(arms)

    def matching(self, pattern: str) -> list[Chart]:
        return [self._chart(name) for name in self.names if re.fullmatch(pattern, name)]

    def ks(self, kind: str) -> list[int]:
        """Every k that a score such as pass was measured at, in any set."""
        matches = (re.fullmatch(rf"eval/([^/]+/)?{kind}@(\d+)", name) for name in self.names)
        return sorted({int(match[2]) for match in matches if match})

    def _chart(self, name: str) -> Chart:
        title = TRAINING.get(name, name)
        if any(run.is_mean(split_metric(name)[0]) for run in self.firsts):
            title += ", the weighted mean of the tasks"
        lines = (
            _line(label, runs, name, self._colours[label], interval=not has_seeds(self.arms))
            for label, runs in self.arms.items()
        )
        return Chart(title, [line for line in lines if line.x])


def build_sections(started: Arms, metrics: Collection[str] = ()) -> list[ReportSection]:
    """`metrics` are those that a study is judged by."""
    arms = {label: _furthest(runs) for label, runs in started.items()}
    curves = Curves(arms)
    learning = _learning(curves, metrics)
    if any(len(arms[label]) < len(runs) for label, runs in started.items()):
        behind = " From here on, a run that is behind the others of its arm is left out."
        learning = replace(learning, note=learning.note + behind)
    origins = "|".join(curves.origins)
    by_task = {n.replace("/", f"/({origins})/"): f"{t}, by task" for n, t in TRAINING.items()}
    pooled = f"These are of {', '.join(curves.origins)} together." if origins else ""
    sections = [
        learning,
        _diversity(curves),
        ReportSection("Rewards", _named_rewards(curves)),
        ReportSection("By task", _charts_by_arm(arms, by_task)),
        ReportSection("Training", curves.matching("|".join(TRAINING)), note=pooled),
        ReportSection("Prompts and curriculum", _charts_by_arm(arms, SAMPLERS)),
        ReportSection("By category", [], _scores(curves, "category", ".+"), CATEGORIES),
        ReportSection("By prompt family", tables=_scores(curves, "family", "[^/]+")),
        ReportSection("Where the time went", tables=_times(arms)),
    ]
    return [section for section in sections if section.charts or section.tables]


def _learning(curves: Curves, metrics: Collection[str]) -> ReportSection:
    """Each set's held-out scores, and each task's training reward."""
    leading = {*metrics, *(name for run in curves.firsts for name in run.sets.values())}
    ks = curves.ks("pass") if any("pass@" in name for name in leading) else []
    patterns = [*map(re.escape, leading), *(f"eval/([^/]+/)?pass@{k}" for k in ks[:1] + ks[-1:])]
    charts = curves.matching("|".join(patterns))
    is_study = has_seeds(curves.arms)
    band = "the range of the seeds" if is_study else "a 95% interval over the problems"
    note = f"{PASS_AT_K if ks else ''} A band is {band}." if ks or is_study else ""
    weights = [run.config.task_weights() for run in curves.firsts]
    if any(each != weights[0] for each in weights):
        charts = [chart for chart in charts if not chart.title.startswith(f"eval/{MEAN}/")]
        note += " The runs weigh their tasks differently, so their weighted means are not drawn."
    charts += [chart for task in curves.tasks for chart in _by_k(curves.arms, task, ks)]
    ungraded = curves.matching("eval/([^/]+/)?ungraded")
    charts += [chart for chart in ungraded if any(any(line.y) for line in chart.lines)]
    charts += [] if all(weights) else curves.matching("train/reward")
    charts += curves.matching(f"train/({'|'.join(curves.origins)})/reward")
    return ReportSection("Learning", charts, note=note)


def _diversity(curves: Curves) -> ReportSection:
    """Charts with the same lines are drawn once, under all their titles."""
    prefixes = "|".join(join_metric(task, "") for task in curves.tasks)
    most = max(curves.ks("clusters"), default=0)
    by_kind = {kind: curves.matching(f"({prefixes}){kind}@{most}") for kind in DIVERSITY}
    twins = group_by((c for charts in by_kind.values() for c in charts), lambda c: repr(c.lines))
    charts = [replace(same[0], title=" = ".join(c.title for c in same)) for same in twins.values()]
    note = " ".join(text for kind, text in DIVERSITY.items() if by_kind[kind])
    return ReportSection("Diversity", charts, note=note)


def _named_rewards(curves: Curves) -> list[Chart]:
    """A task's only reward is drawn already, as its training reward."""
    prefixes = [f"train/{task}".rstrip("/") for task in curves.tasks]
    by_task = (curves.matching(f"{prefix}/reward/.+") for prefix in prefixes)
    return [chart for charts in by_task if len(charts) > 1 for chart in charts]


def _furthest(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """A mean over other seeds at its end than at its start would move though no run had."""
    furthest = max((run.step for run in runs), default=0)
    return [run for run in runs if run.step == furthest or run.ended_early]


def _line(
    label: str, runs: Sequence[StoredRun], name: str, colour: int, *, interval: bool = False
) -> Line:
    """A long curve's points are means over spans of steps, but for the two outer evaluations."""
    columns = [run.columns[name] for run in runs if name in run.columns]
    steps = sorted({step for column in columns for step in column})
    size = max(1, math.ceil(len(steps) / MAX_POINTS))
    ends = (1, len(steps) - 1) if name.startswith("eval/") and steps else ()
    cuts = sorted({*range(0, len(steps), size), *ends, len(steps)})
    spans = [steps[start:stop] for start, stop in pairwise(cuts)]

    def means(tables: Sequence[dict[int, float]]) -> list[list[float]]:
        values = ([[t[step] for step in span if step in t] for t in tables] for span in spans)
        return [[fmean(run) for run in each if run] for each in values]

    points = means(columns)
    bounds = [runs[0].columns.get(end, {}) for end in interval_names(name)]
    limits = means(bounds) if interval else points
    band = [(min(each), max(each)) for each in limits] if any(each[1:] for each in limits) else []
    x, starts = [float(span[-1]) for span in spans], [span[0] for span in spans if size > 1]
    return Line(label, x, [*map(fmean, points)], band, colour, starts=starts)


def _before_and_after(runs: Sequence[StoredRun], name: str) -> list[float]:
    """The mean over the seeds in their first evaluation and, if there is one, in their latest."""
    by_run = [run.columns[name] for run in runs if name in run.columns]
    ends = (min, max) if any(len(values) > 1 for values in by_run) else (min,)
    return [fmean(values[end(values)] for values in by_run) for end in ends if by_run]


def _by_k(arms: Arms, task: str, ks: Sequence[int]) -> list[Chart]:
    lines: list[Line] = []
    for (label, runs), colour in zip(arms.items(), arm_colours(arms).values(), strict=True):
        names = {k: join_metric(task, f"pass@{k}") for k in ks}
        by_k = {k: means for k in ks if (means := _before_and_after(runs, names[k]))}
        for when, y in zip(("before", "after"), zip(*by_k.values(), strict=False), strict=False):
            name = f"{label}, {when}" if len(arms) > 1 else when
            line = Line(name, [*by_k], [*y], [], colour, dashed=when == "before")
            twins = [i for i, other in enumerate(lines) if other.dashed and other.y == line.y]
            if twins and line.dashed:  # Arms that share a warm start share this line.
                lines[twins[0]] = replace(line, label=when, colour=len(COLOURS) - 1)
            else:
                lines.append(line)
    title = "pass@k against k, before and after RL" + (f": {task}" if task else "")
    return [Chart(title, lines, "k")] if len(ks) > 1 and lines else []


def _charts_by_arm(arms: Arms, kinds: Mapping[str, str]) -> list[Chart]:
    """For each arm and pattern, a chart with a line for each metric that matches it."""
    charts = []
    for label, runs in arms.items():
        for pattern, title in kinds.items():
            matches = [m for name in runs[0].columns if (m := re.fullmatch(pattern, name))]
            if len(matches) > len(COLOURS):
                matches.sort(key=lambda match: -max(runs[0].columns[match[0]].values()))
                title += f", the {len(COLOURS)} highest of {len(matches)}"
            lines = [_line(m[1], runs, m[0], i) for i, m in enumerate(matches[: len(COLOURS)])]
            if lines:
                charts.append(Chart(f"{title}: {label}" if len(arms) > 1 else title, lines))
    return charts


def _scores(curves: Curves, kind: str, pattern: str) -> list[Table]:
    """A table for each task. Arms that had different numbers of problems each have their count."""
    tables = []
    for task in curves.tasks:
        by_reward = any(run.sets.get(task, "").endswith("/reward") for run in curves.firsts)
        score = "reward" if by_reward else "pass@1"
        wanted = f"({join_metric(task, kind)}/({pattern}))/{score}"
        matches = [match for name in curves.names if (match := re.fullmatch(wanted, name))]
        rows = [_score_row(curves.arms, *match.group(0, 1, 2)) for match in matches[:MAX_ROWS]]
        note = f"{score.replace('reward', 'The mean reward')}, in the first and latest evaluation."
        if len(matches) > len(rows):
            note += f" These are the first {len(rows)} of {len(matches)}; metrics.jsonl has all."
        where = f" in {task}" if task else ""
        header = [kind.title() + where, "Problems", *curves.arms]
        tables += [Table(f"By {kind}{where}", header, rows, note)] if rows else []
    return tables


def _score_row(arms: Arms, metric: str, prefix: str, label: str) -> list[str]:
    counts = [max(_before_and_after(runs, f"{prefix}/problems") or [0]) for runs in arms.values()]
    problems = " / ".join(f"{n:.0f}" for n in (counts if len({*counts}) > 1 else counts[:1]))
    scores = ([f"{v:.3f}" for v in _before_and_after(runs, metric)] for runs in arms.values())
    return [label, problems, *map(" → ".join, scores)]


def _times(arms: Arms) -> list[Table]:
    rows = []
    for label, runs in arms.items():
        spent = [fmean(sum(r.columns.get(f"time/{p}", {}).values()) for r in runs) for p in PHASES]
        rows.append([label, *(f"{duration(s)} ({s / sum(spent):.0%})" if s else "" for s in spent)])
    note = "For one run, without loading, checkpoints and the evaluation before a warm start."
    is_timed = any(any(row[1:]) for row in rows)
    return [Table("Time", ["Run", *PHASES.values()], rows, note)] if is_timed else []
