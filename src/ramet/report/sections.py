"""Which charts and tables a report has, from whatever metrics its runs logged."""

import math
import re
from bisect import bisect
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from statistics import fmean

from ramet.metrics.console import duration
from ramet.metrics.rollouts import interval_names, trained_origins
from ramet.report.branches import with_sources
from ramet.report.plots import COLOURS, Chart, Line, ReportSection, Table
from ramet.report.stored import Arms, StoredRun, has_seeds
from ramet.report.temperatures import TEMPERATURES_NOTE, greedy_start, temperature_charts
from ramet.runs.scores import join_metric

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
    """Charts of the metrics that any of the runs has logged, with a line for each arm.

    A branch's source has a line too, and the branch's own begins where it leaves that.
    """

    def __init__(self, arms: Arms) -> None:
        self.arms = arms
        self._drawn = with_sources(arms)
        self._forks = {run.fork_step for run, *_ in arms.values() if run.fork_step is not None}
        self.names = dict.fromkeys(n for runs in arms.values() for r in runs for n in r.columns)
        self.sets = dict.fromkeys(subset for run, *_ in arms.values() for subset in run.sets)

    def matching(self, pattern: str) -> list[Chart]:
        return [self._chart(name) for name in self.names if re.fullmatch(pattern, name)]

    def ks(self, kind: str) -> list[int]:
        """Every k that a score such as pass was measured at, in any set."""
        matches = (re.fullmatch(rf"eval/([^/]+/)?{kind}@(\d+)", name) for name in self.names)
        return sorted({int(match[2]) for match in matches if match})

    def _chart(self, name: str) -> Chart:
        lines, interval = [], not has_seeds(self.arms)
        for colour, (label, runs) in enumerate(self._drawn.items()):
            run = runs[0]
            is_on_source = label in self.arms and interval and run.source is not None
            since = (run.fork_step or 0) if is_on_source else 0
            lines.append(_line(label, runs, name, colour, interval=interval, since=since))
        if len(self.arms) == 1 and interval:
            lines += greedy_start(next(iter(self.arms.values()))[0], name)
        drawn = [line for line in lines if line.x]
        return Chart(TRAINING.get(name, name), drawn, forks=sorted(self._forks))


def build_sections(started: Arms, metrics: Collection[str] = ()) -> list[ReportSection]:
    """`metrics` are those that a study is judged by."""
    arms = {label: _furthest(runs) for label, runs in started.items()}
    curves = Curves(arms)
    tasks = "|".join(trained_origins(curves.names))
    by_task = {n.replace("/", f"/({tasks})/"): f"{t}, by task" for n, t in TRAINING.items()}
    learning = [*_held_out(curves, metrics), *curves.matching(f"train/(({tasks})/)?reward")]
    named_rewards = curves.matching(f"train/(({tasks})/)?reward/.+")
    sections = [
        ReportSection("Learning", learning, note=_learning_note(curves, started)),
        _by_temperature(curves),
        _diversity(curves),
        # The only reward is drawn already, as the training reward.
        ReportSection("Rewards", named_rewards if len(named_rewards) > 1 else []),
        ReportSection("By task", _charts_by_arm(arms, by_task)),
        ReportSection("Training", curves.matching("|".join(TRAINING))),
        ReportSection("Prompts and curriculum", _charts_by_arm(arms, SAMPLERS)),
        ReportSection("By category", [], _scores(curves, "category", ".+"), CATEGORIES),
        ReportSection("By prompt family", tables=_scores(curves, "family", "[^/]+")),
        ReportSection("Where the time went", tables=_times(arms)),
    ]
    return [section for section in sections if section.charts or section.tables]


def _held_out(curves: Curves, metrics: Collection[str]) -> list[Chart]:
    """Each set's leading score and its pass@k at the largest k, by step, and pass@k against k."""
    ks = curves.ks("pass")
    leading = [name for run, *_ in curves.arms.values() for name in run.sets.values()]
    largest = [join_metric(subset, f"pass@{k}") for subset in curves.sets for k in ks[-1:]]
    charts = curves.matching("|".join(map(re.escape, [*metrics, *leading, *largest])))
    return charts + [chart for subset in curves.sets for chart in _by_k(curves.arms, subset, ks)]


def _learning_note(curves: Curves, started: Arms) -> str:
    notes = [PASS_AT_K] if curves.ks("pass") else []
    if has_seeds(curves.arms):
        notes.append("A band is the range of the seeds.")
    elif notes:
        notes.append("A band is a 95% interval over the problems.")
    if tasks := ", ".join(trained_origins(curves.names)):
        notes.append(f"A curve that names no task is of {tasks} together.")
    if any(len(curves.arms[label]) < len(runs) for label, runs in started.items()):
        notes.append("From here on, a run that is behind the others of its arm is left out.")
    return " ".join(notes)


def _by_temperature(curves: Curves) -> ReportSection:
    k = max(curves.ks("pass"), default=1)
    charts = [each for subset in curves.sets for each in temperature_charts(curves.arms, subset, k)]
    return ReportSection("Learning, or a lower temperature?", charts, note=TEMPERATURES_NOTE)


def _diversity(curves: Curves) -> ReportSection:
    most = max(curves.ks("clusters"), default=0)
    kinds = [kind for kind in DIVERSITY if curves.ks(kind)]
    scores = "|".join(join_metric(name, f"{kind}@{most}") for name in curves.sets for kind in kinds)
    note = " ".join(DIVERSITY[kind] for kind in kinds)
    return ReportSection("Diversity", curves.matching(scores), note=note)


def _furthest(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """A mean over other seeds at its end than at its start would move though no run had."""
    furthest = max((run.step for run in runs), default=0)
    return [run for run in runs if run.step == furthest or run.ended_early]


def _line(
    label: str,
    runs: Sequence[StoredRun],
    name: str,
    colour: int,
    *,
    interval: bool = False,
    since: int = 0,
) -> Line:
    """A long curve's points are means over spans of steps, but for the two outer evaluations.

    It begins with its last value up to the step `since`.
    """
    columns = [run.columns[name] for run in runs if name in run.columns]
    steps = sorted({step for column in columns for step in column})
    steps = steps[max(0, bisect(steps, since) - 1) :]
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
    base = runs[0].columns.get(name.replace("eval/", "base/", 1))
    if by_run and base and runs[0].folder.evaluation.is_file():  # From `ramet eval --base`.
        return [base[0], by_run[0][0]]
    ends = (min, max) if any(len(values) > 1 for values in by_run) else (min,)
    return [fmean(values[end(values)] for values in by_run) for end in ends if by_run]


def _by_k(arms: Arms, subset: str, ks: Sequence[int]) -> list[Chart]:
    lines = []
    for colour, (label, runs) in enumerate(arms.items()):
        names = {k: join_metric(subset, f"pass@{k}") for k in ks}
        by_k = {k: means for k in ks if (means := _before_and_after(runs, names[k]))}
        for when, y in zip(("before", "after"), zip(*by_k.values(), strict=False), strict=False):
            name = f"{label}, {when}" if len(arms) > 1 else when
            lines.append(Line(name, [*by_k], [*y], [], colour, dashed=when == "before"))
    title = "pass@k against k, before and after RL" + (f": {subset}" if subset else "")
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
    """A row for each category or family of each set."""
    wanted = f"eval/([^/]+/)?{kind}/({pattern})/problems"
    matches = [match for name in curves.names if (match := re.fullmatch(wanted, name))]
    rows = [_score_row(curves, match) for match in matches[:MAX_ROWS]]
    note = "In the first and the latest evaluation."
    if len(matches) > len(rows):
        note += f" These are the first {len(rows)} of {len(matches)}; metrics.jsonl has all."
    header = [kind.title(), "Problems", "Score", *curves.arms]
    return [Table(f"By {kind}", header, rows, note)] if rows else []


def _score_row(curves: Curves, count: re.Match[str]) -> list[str]:
    """Arms that had different numbers of problems each have their count."""
    arms, prefix = curves.arms.values(), count[0].removesuffix("problems")
    counts = [max(_before_and_after(runs, count[0]) or [0]) for runs in arms]
    problems = " / ".join(f"{n:.0f}" for n in (counts if len({*counts}) > 1 else counts[:1]))
    score = "pass@1" if f"{prefix}pass@1" in curves.names else "reward"
    ends = ([f"{value:.3f}" for value in _before_and_after(runs, prefix + score)] for runs in arms)
    return ["".join(count.groups("")), problems, score, *map(" → ".join, ends)]


def _times(arms: Arms) -> list[Table]:
    rows = []
    for label, runs in arms.items():
        spent = [fmean(sum(r.columns.get(f"time/{p}", {}).values()) for r in runs) for p in PHASES]
        rows.append([label, *(f"{duration(s)} ({s / sum(spent):.0%})" if s else "" for s in spent)])
    note = "For one run, without loading, checkpoints and the evaluation before a warm start."
    is_timed = any(any(row[1:]) for row in rows)
    return [Table("Time", ["Run", *PHASES.values()], rows, note)] if is_timed else []
