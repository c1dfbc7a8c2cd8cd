"""The closing table, and a few real responses, on standard output."""

import os
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ramet.records import Metrics
from ramet.report.result import Result, Stage

SHOWN_PROBLEMS = 4
SHOWN_CHARACTERS = 160
LABELS = {"reward": "mean reward", "valid": "valid answers", "truncated": "truncated"}


def print_summary(result: Result) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    if result.stages:
        problems = result.stages[-1].metrics["problems"]
        console.print(f"\nOn {problems:.0f} held-out problems, with 95% intervals:")
        console.print(_table(result.stages))
        for line in _responses(result.stages):
            console.print(line, soft_wrap=True)
    if result.out is not None:
        console.print(f"\nSaved in {result.out}", soft_wrap=True)


def _table(stages: Sequence[Stage]) -> Table:
    first, last = stages[-2:][0].metrics, stages[-1].metrics
    table = Table("", *(stage.name for stage in stages), box=box.SIMPLE_HEAD, pad_edge=False)
    if len(stages) > 1:
        table.add_column("RL adds")
    names = [name for kind in ("pass@", "max@") for name in last if name.startswith(kind)]
    for name in [*names, *LABELS]:
        cells = [_cell(stage.metrics, name) for stage in stages]
        if len(stages) > 1 and name in first and name in last:
            cells.append(f"{last[name] - first[name]:+.3f}")
        table.add_row(LABELS.get(name, name), *cells)
    if not stages[-1].name.startswith("RL") and len(stages) > 1:
        table.columns[-1].header = "change"
    return table


def _cell(metrics: Metrics, name: str) -> str:
    if name not in metrics:
        return ""
    if not name.startswith("pass@"):
        return f"{metrics[name]:.3f}"
    low, high = (metrics[name.replace("pass", f"pass_{side}")] for side in ("low", "high"))
    return f"{metrics[name]:.3f} ({low:.2f}-{high:.2f})"


def _responses(stages: Sequence[Stage]) -> list[str]:
    """Each stage's first response to the first few problems: a fixed choice, not the best ones."""
    firsts = [{row["problem"]: row for row in reversed(stage.rollouts)} for stage in stages]
    prompts = {row["problem"]: row["prompt"] for row in stages[-1].rollouts}
    width = max(len(stage.name) for stage in stages)
    lines = ["The first response to each of the first problems:"]
    for problem, question in list(_own_lines(prompts).items())[:SHOWN_PROBLEMS]:
        lines.append(f"\n{_printable(question)}")
        for stage, rows in zip(stages, firsts, strict=True):
            if row := rows.get(problem):
                verdict = "right" if row["correct"] else "wrong"
                lines.append(f"  {stage.name:<{width}}  {verdict}  {_printable(row['response'])}")
    return lines


def _own_lines(prompts: dict[str, str]) -> dict[str, str]:
    """Each prompt from the line where the prompts start to differ, to where they are alike again."""
    texts = list(prompts.values())
    if len(set(texts)) < 2:
        return prompts
    start = os.path.commonprefix(texts).rfind("\n") + 1
    end = len(os.path.commonprefix([text[::-1] for text in texts]))
    # What they have in common at the end may begin with the question's own last characters.
    end -= len(texts[0][len(texts[0]) - end :].split("\n")[0].split("<")[0])
    return {problem: text[start : len(text) - end] for problem, text in prompts.items()}


def _printable(text: str) -> str:
    """One short line. A model's text is untrusted, so no control character reaches the terminal."""
    text = " ".join(text.split())
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
