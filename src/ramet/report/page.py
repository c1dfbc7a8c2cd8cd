"""report.html: one file that needs no network, in which every text is escaped."""

import secrets
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2

from ramet.atomic import write_whole
from ramet.report import svg
from ramet.report.charts import Section, Table, colour
from ramet.report.examples import examples
from ramet.report.sections import sections
from ramet.report.stored import Arms

MAX_WARNINGS = 50


def write_page(
    path: Path, title: str, arms: Arms, comparison: Section | None = None, metric: str = ""
) -> list[Section]:
    """Returns what it shows."""
    shown = [comparison] if comparison else []
    shown += sections(arms, metric) if arms else []
    runs = [
        (f"{label}/{run.folder.path.name}" if comparison else label, run)
        for label, own in arms.items()
        for run in own
    ]
    states = [
        [name, run.progress, str(run.info.get("hardware", {}).get("device", ""))]
        for name, run in runs
    ]
    page = _template().render(
        title=title,
        unfinished=[f"{name} is {run.progress}." for name, run in runs if not run.info["finished"]],
        sections=[
            *shown,
            Section("Runs", tables=[Table("Runs", ["Run", "State", "Device"], states)]),
        ],
        warnings=_warnings([(name, run.warnings()) for name, run in runs]),
        examples=examples(arms),
        nonce=secrets.token_hex(12),
        draw=svg.draw,
        colour=colour,
    )
    # A model can write half of a surrogate pair, which no encoding holds.
    write_whole(path, page.encode("utf-8", "backslashreplace").decode("utf-8"))
    return shown


def _warnings(by_run: Sequence[tuple[str, list[str]]]) -> list[str]:
    counts = Counter(text for _, texts in by_run for text in dict.fromkeys(texts))
    firsts = {text: name for name, texts in reversed(by_run) for text in texts}
    found = [
        text if len(by_run) == 1 else f"{text} ({firsts[text] if n == 1 else f'{n} runs'})"
        for text, n in counts.items()
    ]
    more = len(found) - MAX_WARNINGS
    return found[:MAX_WARNINGS] + [f"And {more} more, in train.log."] * (more > 0)


@cache
def _template() -> jinja2.Template:
    text = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        text
    )
