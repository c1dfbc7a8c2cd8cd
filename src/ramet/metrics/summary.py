"""The closing table, and a few real responses, on standard output."""

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ramet.metrics.console import escape_control
from ramet.types import SAVED, Metrics, Result, Stage

SHOWN_PROBLEMS = 4
SHOWN_CATEGORIES = 40
SHOWN_CHARACTERS = 160
DIVERSITY = ("clusters", "correct_clusters", "solutions")


def print_summary(result: Result) -> None:
    console = _console()
    last = result.stages[-1].metrics if result.stages else {}
    for key in (key for key in last if re.fullmatch("([^/]+/)?problems", key)):
        prefix = key.removesuffix("problems")
        what = "problems" if result.stages[-1].name == SAVED else "held-out problems"
        what = f"{prefix.rstrip('/')} problems" if prefix else what
        console.print(f"\nOn {last[key]:.0f} {what}, with 95% intervals:")
        console.print(_table(result.stages, prefix))
    if result.stages and result.stages[-1].rollouts:
        for line in _responses(result.stages):
            console.print(line, soft_wrap=True)
    if result.out is not None:
        console.print(escape_control(f"\nSaved in {result.out}"), soft_wrap=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], note: str) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(escape_control, row))
    _console().print("", table, escape_control(note), sep="\n")


def _console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    return console


def _table(stages: Sequence[Stage], prefix: str) -> Table:
    last = stages[-1].metrics
    before = stages[-2].metrics if len(stages) > 1 else {}
    table = Table("", *(stage.name for stage in stages), box=box.SIMPLE_HEAD, show_edge=False)
    if before:
        table.add_column("RL adds" if stages[-1].name.startswith("RL") else "change")
    for key, label in _labels(last, prefix).items():
        cells = [_cell(stage.metrics, key) for stage in stages]
        if key in before:
            cells.append(f"{last[key] - before[key]:+.3f}")
        table.add_row(escape_control(label), *cells)
    return table


def _labels(metrics: Metrics, prefix: str) -> dict[str, str]:
    """The rows of one set's table. Categories are shown if there are several, and not too many."""
    own = [key.removeprefix(prefix) for key in metrics if key.startswith(prefix)]
    names = [name for kind in ("pass@", "max@") for name in own if name.startswith(kind)]
    most = max(int(name[5:]) for name in names if name.startswith("pass@"))
    names += [name for kind in DIVERSITY if (name := f"{kind}@{most}") in own]
    names += [name for name in ("reward", "valid", "truncated") if name in own]
    names += [name for name in ("timeouts", "failures") if metrics.get(prefix + name)]
    labels = {prefix + name: name for name in names}
    for name in own:
        if match := re.fullmatch(f"family/([^/]+)/(pass@1|pass@{most})", name):
            labels[prefix + name] = f"{match[2]}, family {match[1]}"
    categories = [
        match[1] for name in own if (match := re.fullmatch("(?s)category/(.+)/problems", name))
    ]
    if 1 < len(categories) <= SHOWN_CATEGORIES:
        for name in categories:
            key = f"{prefix}category/{name}"
            labels[f"{key}/pass@1"] = (
                f"pass@1, {_printable(name)} (n={metrics[f'{key}/problems']:.0f})"
            )
    return labels


def _cell(metrics: Metrics, key: str) -> str:
    if key not in metrics:
        return ""
    start, is_pass, k = key.rpartition("pass@")
    if not is_pass:
        return f"{metrics[key]:.3f}"
    low, high = (metrics[f"{start}pass_{side}@{k}"] for side in ("low", "high"))
    return f"{metrics[key]:.3f} ({low:.2f}-{high:.2f})"


def _responses(stages: Sequence[Stage]) -> list[str]:
    """Each stage's first response to the first few problems: a fixed choice, not the best ones."""
    firsts = [{row["problem"]: row for row in reversed(stage.rollouts)} for stage in stages]
    prompts = {row["problem"]: row["prompt"] for row in stages[-1].rollouts}
    width = max(len(stage.name) for stage in stages)
    lines = ["\nThe first response to each of the first problems:"]
    for problem, question in list(distinctive_lines(prompts).items())[:SHOWN_PROBLEMS]:
        lines.append(f"\n{_printable(question)}")
        for stage, rows in zip(stages, firsts, strict=True):
            if row := rows.get(problem):
                verdict = "right" if row["correct"] else "wrong"
                lines.append(f"  {stage.name:<{width}}  {verdict}  {_printable(row['response'])}")
    return lines


def distinctive_lines(prompts: dict[str, str]) -> dict[str, str]:
    """Each prompt without the lines that all of them have, such as instructions and the frame."""
    if len(set(prompts.values())) < 2:
        return prompts
    common = set.intersection(*(set(text.split("\n")) for text in prompts.values()))
    own = {
        problem: "\n".join(line for line in text.split("\n") if line not in common)
        for problem, text in prompts.items()
    }
    tag = re.search(r"<[^<>]+>$", next(iter(own.values())))  # A template ends the turn with one.
    if tag and all(text.endswith(tag[0]) for text in own.values()):
        return {problem: text.removesuffix(tag[0]) for problem, text in own.items()}
    return own


def _printable(text: str) -> str:
    """One short line. A model's text is untrusted, so no control character reaches the terminal."""
    text = " ".join(text.split())
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
