"""The closing table, and a few real responses, on standard output."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from ramet.config.task import MEAN
from ramet.metrics.console import escape_control
from ramet.metrics.rollouts import DIVERSITY, interval_names, strip_prefix
from ramet.metrics.sharpening import describe_sharpening
from ramet.rewards.records import shown_response
from ramet.types import SAVED, Metrics, Stage, group_by

SHOWN_PROBLEMS = 4
SHOWN_CATEGORIES = 40
SHOWN_CHARACTERS = 160


def print_summary(stages: Sequence[Stage], metrics: Metrics, out: Path | None) -> None:
    console = _console()
    for title, (header, *rows) in score_tables(stages, metrics).items():
        console.print("", title, _table(header, rows), sep="\n")
    for paragraph in describe_sharpening(stages):
        console.print("", escape_control(paragraph), sep="\n")
    if stages and stages[-1].rollouts:
        for line in _responses(stages):
            console.print(line, soft_wrap=True)
    if out is not None:
        console.print(escape_control(f"\nSaved in {out}"), soft_wrap=True)


def score_tables(stages: Sequence[Stage], metrics: Metrics) -> dict[str, list[list[str]]]:
    """Each evaluation set's title and rows, the header first. `metrics` may have a `change/`."""
    if not stages:
        return {}
    tables = {}
    last = stages[-1]
    for key in (key for key in last.metrics if re.fullmatch("([^/]+/)?problems", key)):
        prefix = key.removesuffix("problems")
        whose = prefix.rstrip("/") or ("" if last.name == SAVED else "held-out")
        what = f"{whose} problems".lstrip()
        intervals = ", with 95% intervals" if f"{prefix}correct" in last.metrics else ""
        title = f"On {last.metrics[key]:.0f} {what}{intervals}:"
        tables[title] = _rows(stages, prefix, strip_prefix("change", metrics))
    if strip_prefix(MEAN, last.metrics) and f"{MEAN}/problems" not in last.metrics:
        tables["The weighted mean of the tasks:"] = _rows(stages, f"{MEAN}/", {})
    return tables


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], note: str) -> None:
    _console().print("", _table(header, rows), *filter(None, [escape_control(note)]), sep="\n")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(escape_control, row))
    return table


def _console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    return console


def _rows(stages: Sequence[Stage], prefix: str, paired: Metrics) -> list[list[str]]:
    last = stages[-1].metrics
    before = stages[-2].metrics if len(stages) > 1 else {}
    rows = [["", *(stage.name for stage in stages)]]
    if before:
        rows[0].append("RL adds" if stages[-1].name.startswith("RL") else "change")
    for key, label in _labels(last, prefix).items():
        rows.append([label, *(_cell(stage.metrics, key) for stage in stages)])
        if key in paired:
            low, high = (paired[end] for end in interval_names(key))
            rows[-1].append(f"{paired[key]:+.3f} ({low:+.2f} to {high:+.2f})")
        elif before:
            rows[-1].append(f"{last[key] - before[key]:+.3f}" if key in before else "")
    return rows


def _labels(metrics: Metrics, prefix: str) -> dict[str, str]:
    """The rows of one set's table. Categories are shown if there are several, and not too many."""
    logged = [key.removeprefix(prefix) for key in metrics if key.startswith(prefix)]
    names = [name for kind in ("pass@", "max@") for name in logged if name.startswith(kind)]
    headline = "pass@1" if any(name.startswith("pass@") for name in names) else "reward"
    most = max((int(name.partition("@")[2]) for name in names), default=1)
    if "greedy" in logged:
        names.insert(sum(name.startswith("pass@") for name in names), "greedy")
    names += [name for kind in DIVERSITY if (name := f"{kind}@{most}") in logged]
    names += [name for name in ("reward", "valid", "truncated", "turns") if name in logged]
    names += [name for name in ("ungraded", "timeouts", "failures") if metrics.get(prefix + name)]
    names.sort(key=lambda name: name != headline)
    labels = {prefix + name: name for name in names}
    for name in logged:
        if match := re.fullmatch(f"(family|temperature)/([^/]+)/({headline}|pass@{most})", name):
            labels[prefix + name] = f"{match[3]}, {match[1]} {match[2]}"
    categories = [m for name in logged if (m := re.fullmatch("(?s)(category/(.+))/problems", name))]
    for match in categories if 1 < len(categories) <= SHOWN_CATEGORIES else ():
        label = f"{headline}, {_printable(match[2])} (n={metrics[prefix + match[0]]:.0f})"
        labels[f"{prefix}{match[1]}/{headline}"] = label
    return labels


def _cell(metrics: Metrics, key: str) -> str:
    if key not in metrics:
        return ""
    ends = "-".join(f"{metrics[end]:.2f}" for end in interval_names(key) if end in metrics)
    return f"{metrics[key]:.3f} ({ends})" if ends else f"{metrics[key]:.3f}"


def _responses(stages: Sequence[Stage]) -> list[str]:
    """Each stage's first response to the first few problems: a fixed choice, not the best ones."""
    firsts = [{row["problem"]: row for row in reversed(stage.rollouts)} for stage in stages]
    width = max(len(stage.name) for stage in stages)
    lines = ["\nThe first response to each of the first problems:"]
    for problem, question in _first_questions(stages[-1]):
        lines.append(f"\n{_printable(question)}")
        for stage, rows in zip(stages, firsts, strict=True):
            if row := rows.get(problem):
                scored = "ungraded" if row["reward"] is None else f"{row['reward']:5.2f}"
                verdict = {True: "right", False: "wrong", None: scored}[row["correct"]]
                response = _printable(shown_response(row))
                lines.append(f"  {stage.name:<{width}}  {verdict}  {response}")
    return lines


def _first_questions(stage: Stage) -> Iterator[tuple[str, str]]:
    """A few problems' ids and questions, with at least one of each task or data source."""
    by_task = group_by(stage.rollouts, lambda row: row.get("task"))
    for rows in by_task.values():
        questions = distinctive_lines({row["problem"]: row["prompt"] for row in rows})
        yield from islice(questions.items(), max(1, SHOWN_PROBLEMS // len(by_task)))


def distinctive_lines(prompts: dict[str, str]) -> dict[str, str]:
    """Each prompt without the lines that all of them have, such as instructions and the frame."""
    if len(set(prompts.values())) < 2:
        return prompts
    common = set.intersection(*(set(text.split("\n")) for text in prompts.values()))
    rest = {
        problem: "\n".join(line for line in text.split("\n") if line not in common)
        for problem, text in prompts.items()
    }
    tag = re.search(r"<[^<>]+>$", next(iter(rest.values())))  # A template ends the turn with one.
    if tag and all(text.endswith(tag[0]) for text in rest.values()):
        return {problem: text.removesuffix(tag[0]) for problem, text in rest.items()}
    return rest


def _printable(text: str) -> str:
    """One short line. A model's text is untrusted, so no control character reaches the terminal."""
    text = " ".join(text.split())
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
