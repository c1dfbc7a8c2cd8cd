"""`ramet modal`."""

import argparse
from pathlib import Path

from ramet.cli import study, train
from ramet.cli.overrides import at_most_one, parse_config, parse_flags
from ramet.errors import UsageError
from ramet.metrics.console import show
from ramet.modal.api import modal_app
from ramet.modal.launch import DEFAULT_GPU, DEFAULT_HOURS, Launch, check_fetchable, on_volume

VERBS = ("train", "check", "eval", "study", "fetch")
OPTIONS = {
    "--gpu TYPE:N": f"By default {DEFAULT_GPU}, one for each worker; or none.",
    "--max-hours H": "For all attempts together. By default 24.",
    "--secret NAME ...": "A Modal secret, whose keys become variables.",
    "--pip PACKAGE ...": "One more package for the image.",
    "--file PATH ...": "One more file or folder to upload.",
    "--detach": "Return once it has started.",
    "--dry-run": "Print the plan. This needs no account.",
    "--checkpoints": "For fetch: the checkpoints too.",
    **train.RESUME_OPTIONS,
    **study.COMPARISON_OPTIONS,
}


def run(options: argparse.Namespace, arguments: list[str]) -> int:
    """Run a command on Modal's GPUs.

    VERB is train (the default), check, eval or study. Runs are kept on a volume, where --out and a
    run's name are relative paths. `ramet modal fetch RUN [--out DIR]` copies a run from there. The
    same command again resumes a run. --secret, --pip and --file can be repeated.
    """
    verb, *rest = arguments if arguments and arguments[0] in VERBS else ["train", *arguments]
    if verb == "fetch":
        return _fetch(rest, checkpoints=options.checkpoints)
    if verb != "study" and (options.seeds or options.metric or options.grid):
        raise UsageError(
            f"--grid, --seeds and --metric are for a study, and not for `ramet modal {verb}`."
        )
    hours = DEFAULT_HOURS if options.max_hours is None else options.max_hours
    launch = Launch(options.gpu, hours, options.secret, options.pip, options.detach)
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
    return int(modal_app().run(launch))


def _fetch(arguments: list[str], *, checkpoints: bool) -> int:
    names, flags = parse_flags(arguments)
    if len(names) != 1 or flags.keys() - {"out"}:
        raise UsageError("Name one folder of the volume: ramet modal fetch runs/NAME [--out DIR].")
    name = on_volume(names[0])
    out = Path(flags.get("out", name)).expanduser()
    check_fetchable(name, out)
    show(f"Fetched {modal_app().fetch(name, out, checkpoints=checkpoints)} files into {out}")
    return 0
