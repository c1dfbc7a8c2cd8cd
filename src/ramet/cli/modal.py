"""`ramet modal`."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

from ramet.cli import study, train
from ramet.cli.overrides import at_most_one, parse_config, parse_flags
from ramet.errors import UsageError, require
from ramet.metrics.console import show
from ramet.modal.launch import (
    DEFAULT_GPU,
    DEFAULT_HOURS,
    Hardware,
    Launch,
    check_fetchable,
    on_volume,
)

VERBS = ("train", "check", "eval", "study", "fetch")
ONLY_FOR = {
    "checkpoints": ["fetch"],
    "accept_changes": ["train", "check"],
    "seeds": ["study"],
    "metric": ["study"],
}
"""The verbs that take an option. The other options are for all the verbs but fetch."""


def add_options(parser: argparse.ArgumentParser) -> None:
    add, several = parser.add_argument, partial(parser.add_argument, action="append", default=[])
    add("--gpu", metavar="TYPE:N", help=f"By default {DEFAULT_GPU}, one for each worker; or none.")
    add("--max-hours", type=float, metavar="H", help="For all attempts together. By default 24.")
    several("--secret", metavar="NAME", help="A Modal secret, whose keys become variables.")
    several("--pip", metavar="PACKAGE", help="One more package for the image.")
    several("--file", metavar="PATH", help="One more file or folder to upload.")
    add("--detach", action="store_true", help="Return once it has started.")
    add("--dry-run", action="store_true", help="Print the plan. This needs no account.")
    add("--checkpoints", action="store_true", help="For fetch: the checkpoints too.")
    train.add_resume_option(parser)
    study.add_options(parser, local=False)


def run(options: argparse.Namespace, arguments: list[str]) -> int:
    """Run a command on Modal's GPUs.

    VERB is train (the default), check, eval or study. Runs are kept on a volume, where --out and a
    run's name are relative paths. `ramet modal fetch RUN [--out DIR]` copies a run from there. The
    same command again resumes a run. --secret, --pip and --file can be repeated.
    """
    verb, *rest = arguments if arguments and arguments[0] in VERBS else ["train", *arguments]
    for name, value in vars(options).items():
        if value and name != "run" and verb not in ONLY_FOR.get(name, VERBS[:-1]):
            raise UsageError(f"--{name.replace('_', '-')} is not for `ramet modal {verb}`.")
    if verb == "fetch":
        return _fetch(rest, checkpoints=options.checkpoints)
    hardware = Hardware.of(options.gpu or DEFAULT_GPU)
    if not options.gpu and verb != "eval":
        hardware = replace(hardware, count=-1)
    hours = DEFAULT_HOURS if options.max_hours is None else options.max_hours
    launch = Launch(hardware, hours, options.secret, options.pip, options.detach)
    launch.add_files(options.file)
    if verb == "study":
        launch.add_study(study.parse_study(options, rest))
    elif verb == "eval":
        positional, overrides = parse_flags(rest)
        launch.add_evaluation(at_most_one(positional), overrides)
    else:
        launch.add_run(verb, parse_config(rest), accept_changes=options.accept_changes)
    if options.dry_run:
        show(launch.text())
        return 0
    require("modal", "`ramet modal`")
    from ramet.modal import app

    return app.run(launch)


def _fetch(arguments: list[str], *, checkpoints: bool) -> int:
    names, flags = parse_flags(arguments)
    if len(names) != 1 or flags.keys() - {"out"}:
        raise UsageError("Name one folder of the volume: ramet modal fetch runs/NAME [--out DIR].")
    name = on_volume(names[0])
    out = Path(flags.get("out", name)).expanduser()
    check_fetchable(name, out)
    require("modal", "`ramet modal`")
    from ramet.modal.app import fetch

    show(f"Fetched {fetch(name, out, checkpoints=checkpoints)} files into {out}")
    return 0
