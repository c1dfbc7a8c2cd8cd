"""The closing table, and a few real responses, on standard output."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ramet.records import Metrics
from ramet.report.result import Result, Stage

SHOWN_PROBLEMS = 4
SHOWN_CHARACTERS = 160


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
    last = stages[-1].metrics
    before = stages[-2].metrics if len(stages) > 1 else {}
    table = Table("", *(stage.name for stage in stages), box=box.SIMPLE_HEAD, show_edge=False)
    if before:
        table.add_column("RL adds" if stages[-1].name.startswith("RL") else "change")
    names = [name for kind in ("pass@", "max@") for name in last if name.startswith(kind)]
    for name in [*names, *(name for name in ("reward", "valid", "truncated") if name in last)]:
        cells = [_cell(stage.metrics, name) for stage in stages]
        if name in before and name in last:
            cells.append(f"{last[name] - before[name]:+.3f}")
        table.add_row(name, *cells)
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
    lines = ["\nThe first response to each of the first problems:"]
    for problem, question in list(_own_lines(prompts).items())[:SHOWN_PROBLEMS]:
        lines.append(f"\n{_printable(question)}")
        for stage, rows in zip(stages, firsts, strict=True):
            if row := rows.get(problem):
                verdict = "right" if row["correct"] else "wrong"
                lines.append(f"  {stage.name:<{width}}  {verdict}  {_printable(row['response'])}")
    return lines


def _own_lines(prompts: dict[str, str]) -> dict[str, str]:
    """Each prompt without the lines that all of them have, such as instructions and the frame."""
    if len(set(prompts.values())) < 2:
        return prompts
    common = set.intersection(*(set(text.split("\n")) for text in prompts.values()))
    return {
        problem: "\n".join(line for line in text.split("\n") if line not in common)
        for problem, text in prompts.items()
    }


def _printable(text: str) -> str:
    """One short line. A model's text is untrusted, so no control character reaches the terminal."""
    text = " ".join(text.split())
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
