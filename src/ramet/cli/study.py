"""The arguments of `ramet study`."""

from ramet.cli.overrides import at_most_one, parse_flags, take_options
from ramet.config.load import STUDIES, recipe_names
from ramet.errors import UsageError
from ramet.metrics.summary import print_verdicts
from ramet.studies.report import write_report
from ramet.studies.runner import run_study
from ramet.studies.spec import Study, read_study


def parse_study(arguments: list[str]) -> Study:
    options, rest = take_options(arguments, ("seeds", "metric"))
    positional, overrides = parse_flags(rest)
    if len(positional) > 1 and "seeds" in options:
        raise UsageError("Write the seeds with commas and no spaces: --seeds 1,2,3.")
    if (source := at_most_one(positional)) is None:
        raise UsageError(f"Give a study's file, or a recipe: {', '.join(recipe_names(STUDIES))}.")
    parts = [part.strip(" []") for text in options.get("seeds", []) for part in text.split(",")]
    seeds = [int(part) if part.isdecimal() else part for part in parts] or None
    return read_study(source, overrides, seeds, options.get("metric", [None])[-1])


def study_command(arguments: list[str]) -> int:
    options, rest = take_options(arguments, switches=["prepare"])
    study = parse_study(rest)
    failed = run_study(study, prepare_only="prepare" in options)
    if "prepare" in options:
        print(f"The study can run. Each run's settings are in {study.out / '_settings'}")
        return 0
    path, comparison = write_report([study.out])
    assert comparison is not None
    print_verdicts(comparison)
    print(f"\nThe report is {path}")
    if failed:
        print(f"These failed, and the same command tries them again: {', '.join(failed)}")
    return int(bool(failed))
