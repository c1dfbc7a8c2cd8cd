"""report.html: one file that needs no network, in which every text is escaped."""

import logging
import os
import secrets
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from urllib.parse import quote

import jinja2

from ramet.errors import first_line
from ramet.metrics.callbacks import Callback, Event, Pacer
from ramet.metrics.rollouts import strip_prefix
from ramet.report.branches import with_sources
from ramet.report.findings import describe_results
from ramet.report.pictures import embed_pictures
from ramet.report.plots import ReportSection, Table, colour, export, to_svg
from ramet.report.responses import list_problems
from ramet.report.sections import build_sections
from ramet.report.settings import describe_settings
from ramet.report.stored import Arms, StoredRun
from ramet.report.training import sample_training
from ramet.runs.atomic import writing_into
from ramet.runs.folder import RunFolder
from ramet.runs.migrate import is_former_report

log = logging.getLogger(__name__)

MAX_WARNINGS = 50
QUICK_SECONDS = 0.5


def write_report(
    path: Path,
    title: str,
    arms: Arms,
    comparison: ReportSection | None = None,
    metrics: Collection[str] = (),
    formats: Collection[str] = (),
) -> None:
    """Writes the page and, in each of `formats`, its charts and tables as files beside it."""
    shown = [comparison or describe_results(arms)]
    shown += [describe_settings(with_sources(arms)), *build_sections(arms, metrics)] if arms else []
    runs = {
        f"{label}/{run.folder.path.name}" if comparison else label: run
        for label, seeds in arms.items()
        for run in seeds
    }
    states = [[name, run.progress] for name, run in runs.items()]
    pages = [run.folder.report.resolve() for run in runs.values()]
    links = [_link(path, page) if page.is_file() else "" for page in pages]
    listed = Table("Runs", ["Run", "State"], states, links=links)
    alone = None if comparison or len(runs) != 1 else next(iter(runs.values()))
    # A seed's page is written before its study's, so this link cannot wait for its target.
    study = alone and alone.study
    training, problems = alone and sample_training(alone.folder), list_problems(arms)
    groups = [group for step in (training.steps if training else ()) for group in step["groups"]]
    names = [name for each in (*problems, *reversed(groups)) for name in each.get("pictures", ())]
    page = _template().render(
        title=title,
        study=_link(path, study / "report.html") if study else "",
        notices=[f"{name} {text}" for name, run in runs.items() for text in run.notices()],
        sections=[*shown, ReportSection("Runs", tables=[listed])],
        warnings=_warnings(runs),
        training=training,
        problems=problems,
        pictures=embed_pictures(names, [run.folder for run, *_ in arms.values()]),
        arms=list(arms),
        seeds=sorted({seeds[0].folder.path.name for seeds in arms.values() if comparison}),
        nonce=secrets.token_hex(12),
        draw=to_svg,
        colour=colour,
    )
    with writing_into(path.parent, is_ours=is_former_report, is_large=False) as scratch:
        # A model can write half of a surrogate pair, which no encoding holds.
        (scratch / path.name).write_bytes(page.encode("utf-8", "backslashreplace"))
        if formats:
            export(shown, scratch / path.stem, formats)


def _link(page: Path, target: Path) -> str:
    relative = os.path.relpath(target, page.resolve().parent)
    return "" if relative == page.name else f"./{quote(os.fsencode(relative))}"


def _warnings(runs: Mapping[str, StoredRun]) -> list[str]:
    """Each warning once, followed by the runs that gave it if there are several to choose from."""
    sources: dict[str, list[str]] = {}
    for name, run in runs.items():
        for text in dict.fromkeys(run.warnings()):
            sources.setdefault(text, []).append(name)
    texts = [f"{t} ({', '.join(names)})" if len(runs) > 1 else t for t, names in sources.items()]
    more = len(texts) - MAX_WARNINGS
    return [*texts[:MAX_WARNINGS], f"And {more} more, in train.log."] if more > 0 else texts


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    return environment.get_template("page.html")


class LiveReport(Callback):
    """Rewrites a run's report as the run proceeds."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._pacer = Pacer(QUICK_SECONDS)

    def on_log(self, event: Event) -> None:
        if event.step < event.steps and strip_prefix("eval", event.metrics):
            self._pacer.call_if_due(self._write)

    def on_train_end(self, event: Event) -> None:
        self._write()

    def _write(self) -> None:
        try:
            if run := StoredRun.read(self._folder):
                write_report(self._folder.report, run.name, {run.name: [run]})
        except Exception as error:  # The run matters more than its picture.
            text = f"{self._folder.report} could not be written ({first_line(error)})."
            log.warning(text, extra={"once": "report"})
