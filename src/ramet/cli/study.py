"""`ramet study` and `ramet report`."""

import argparse
import re
from pathlib import Path
from typing import Any

from ramet.cli.overrides import at_most_one, parse_flags
from ramet.config.load import STUDIES, recipe_names
from ramet.errors import UsageError
from ramet.metrics.console import show
from ramet.metrics.summary import print_table
from ramet.report.html import write_report
from ramet.report.plots import FORMATS, ReportSection
from ramet.report.stored import read_runs
from ramet.studies.plan import parse_difference, plan_study
from ramet.studies.report import write_study_report
from ramet.studies.results import StudyFolder
from ramet.studies.runner import run_study
from ramet.studies.spec import Study, read_study
from ramet.studies.workers import parse_jobs

COMPARISON_OPTIONS = {
    "--grid KEY=A,B ...": "An arm for each value. With several grids, for each combination.",
    "--seeds 1,2,3 ...": "A study's, in place of its file's.",
    "--metric NAME": "What a study compares: by default pass@1 or else reward, for each task.",
}
OPTIONS = COMPARISON_OPTIONS | {
    "--confirm N": "Then compare a sweep's two best arms on N fresh seeds, such as 5.",
    "--stop-early": "Give a sweep's hopeless arms no further seeds.",
    "--jobs COUNT": "How many runs go at a time. By default, as many as there is room for.",
    "--plan DIFFERENCE": "Train nothing. From the runs so far, find the cost to detect this.",
    "--prepare": "Check every run, and train none.",
}
REPORT_OPTIONS = {
    "--out FILE.html": "By default report.html in DIR, or for several runs in the current folder.",
    "--save png,svg,csv ...": "Also save each plot and table, in a folder named as the report.",
}
GRID_VALUE = re.compile(r"""(?:"[^"]*"|\[[^\]]*\]|\{[^}]*\}|[^,])+""")


def run(options: argparse.Namespace, arguments: list[str]) -> int:
    """Compare methods over seeds, or sweep a grid of settings.

    It trains every arm with every seed, and compares each arm with the first. A grid makes it a
    sweep, which ranks its arms, and can start from a run's recipe or file. The same command again
    resumes the study. Settings given as flags apply to all the arms.
    """
    sweep: dict[str, Any] = {} if options.confirm is None else {"confirm": options.confirm}
    if options.stop_early:
        sweep["stop_early"] = True
    study = parse_study(options, arguments, sweep)
    folder = StudyFolder(study.out)
    if options.plan is not None:
        if options.jobs or options.prepare:
            raise UsageError("--plan trains nothing, so leave out --jobs and --prepare.")
        seeds = study.seeds if options.seeds else None
        plan = plan_study(folder, parse_difference(options.plan), study.metric, seeds)
        print_table(plan.header, plan.rows, plan.note)
        return 0
    failed = run_study(study, prepare_only=options.prepare, jobs=parse_jobs(options.jobs))
    if options.prepare:
        show(f"The study can run. Each run's settings are in {study.out / '_settings'}")
        return 0
    print_verdicts(write_study_report(folder, study.out / "report.html"))
    show(f"\nThe report is {study.out / 'report.html'}")
    if failed:
        show(f"These failed, and the same command tries them again: {', '.join(failed)}")
    return int(bool(failed))


def parse_study(
    options: argparse.Namespace, arguments: list[str], sweep: dict[str, Any] | None = None
) -> Study:
    positional, overrides = parse_flags(arguments)
    if (source := at_most_one(positional)) is None:
        raise UsageError(f"Give a study's file, or a recipe: {', '.join(recipe_names(STUDIES))}.")
    parts = [part.strip(" []") for text in options.seeds for part in text.split(",")]
    seeds = [int(part) if part.isdecimal() else part for part in parts] or None
    return read_study(source, overrides, seeds, options.metric, parse_grid(options.grid), sweep)


def parse_grid(texts: list[str]) -> dict[str, list[Any]]:
    """Each value is read as its setting's flag would be. Commas in brackets or quotes are kept."""
    grid: dict[str, list[Any]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        if not name or not listed.strip(", "):
            raise UsageError(f"--grid is {text!r}. Give a setting's values: optim.lr=1e-6,3e-6.")
        for item in GRID_VALUE.findall(listed):
            unquoted = item.strip().removeprefix('"').removesuffix('"')
            [(key, value)] = parse_flags([f"--{name}={unquoted}"])[1].items()
            grid.setdefault(key, []).append(value)
    return grid


def report(options: argparse.Namespace, arguments: list[str]) -> None:
    """Write report.html for a run, several runs or a study, finished or not."""
    if not arguments or any(name.startswith("--") for name in arguments):
        raise UsageError("Give folders of runs, or of a study: ramet report DIR ... [--save png].")
    formats = [kind for text in options.save for kind in text.split(",")]
    if unknown := set(formats) - set(FORMATS):
        raise UsageError(f"--save cannot be {min(unknown)!r}. It takes: {', '.join(FORMATS)}.")
    folders = [Path(name) for name in arguments]
    alone = len(folders) == 1
    out = Path(options.out).expanduser() if options.out else folders[0] if alone else Path()
    path = out if out.suffix == ".html" else out / "report.html"
    if alone and StudyFolder(folders[0]).manifest():
        print_verdicts(write_study_report(StudyFolder(folders[0]), path, formats))
    else:
        arms = read_runs(folders)
        title = next(iter(arms.values()))[0].name if alone else f"{len(arms)} runs"
        write_report(path, title, arms, formats=formats)
    files = f", and its files are in {path.with_suffix('')}" if formats else ""
    show(f"The report is {path}{files}")


def print_verdicts(section: ReportSection) -> None:
    for table in section.tables:
        print_table(table.header, table.rows, table.note)
    show("\n".join(["", *section.lead]))
