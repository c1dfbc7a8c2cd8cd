"""Charts that tell learning from what a lower temperature gives for nothing."""

import re
from collections.abc import Sequence
from statistics import fmean

from ramet.metrics.rollouts import temperature_name
from ramet.report.plots import Chart, Line
from ramet.report.stored import Arms, StoredRun
from ramet.runs.scores import join_metric, split_metric
from ramet.types import GREEDY, Metrics

TEMPERATURES_NOTE = (
    "Points are labelled with their temperatures, and 0 is greedy decoding. Training has added "
    "something where the later curve lies above and to the right of the earlier one."
)


def greedy_start(run: StoredRun, metric: str) -> list[Line]:
    """For a chart of pass@1, a level line at the greedy accuracy in the first evaluation."""
    subset, score = split_metric(metric)
    greedy = run.columns.get(join_metric(subset, "greedy"), {})
    if score != "pass@1" or len(run.evaluations) < 2 or run.evaluations[0] not in greedy:
        return []
    first, last = run.evaluations[0], run.evaluations[-1]
    label = f"greedy at step {first}"
    return [Line(label, [first, last], [greedy[first]] * 2, colour=-1, dashed=True)]


def temperature_charts(arms: Arms, subset: str, k: int) -> list[Chart]:
    """pass@k against pass@1, with a line over the temperatures for each stage of each arm."""
    lines = []
    for colour, (label, runs) in enumerate(arms.items()):
        by_stage = [_stages(run, subset) for run in runs]
        for stage in by_stage[0]:
            seeds = [stages[stage] for stages in by_stage if stage in stages]
            points = _points(seeds, runs[0].config.eval.temperature, k)
            if len(points.keys() - {GREEDY}) > 1:
                x, y = map(list, zip(*points.values(), strict=True))
                name = ", ".join(filter(None, [label * (len(arms) > 1), stage])) or label
                labels = [f"{temperature:g}" for temperature in points]
                lines.append(Line(name, x, y, [], colour, stage == "before", point_labels=labels))
    title = f"pass@{k} against pass@1, by temperature" + (f": {subset}" if subset else "")
    return [Chart(title, lines, "pass@1")] if lines and k > 1 else []


def _stages(run: StoredRun, subset: str) -> dict[str, Metrics]:
    """One set's scores before and after. A lone evaluation has no name."""
    if not run.evaluations:
        return {}
    first, last = run.evaluations[0], run.evaluations[-1]
    before = _scores(run, "eval" if first < last else "base", subset, first)
    after = _scores(run, "eval", subset, last)
    return {"before": before, "after": after} if before else {"": after}


def _scores(run: StoredRun, stage: str, subset: str, step: int) -> Metrics:
    prefix = f"{stage}/{subset}/" if subset else f"{stage}/"
    return {
        name.removeprefix(prefix): values[step]
        for name, values in run.columns.items()
        if name.startswith(prefix) and step in values
    }


def _points(seeds: Sequence[Metrics], usual: float, k: int) -> dict[float, list[float]]:
    """The means of pass@1 and pass@k, by rising temperature. `usual` is eval.temperature."""
    names = {GREEDY: ["greedy", "greedy"], usual: ["pass@1", f"pass@{k}"]}
    for name in seeds[0]:
        if match := re.fullmatch(r"temperature/([^/]+)/pass@1", name):
            prefix = temperature_name(float(match[1]))
            names[float(match[1])] = [name, f"{prefix}/pass@{k}"]
    return {
        temperature: [fmean(scores[name] for scores in seeds) for name in pair]
        for temperature, pair in sorted(names.items())
        if all(name in scores for name in pair for scores in seeds)
    }
