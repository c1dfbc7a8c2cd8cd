"""The arguments of `ramet modal`."""

import sys
from pathlib import Path

from ramet.cli.overrides import at_most_one, parse_flags, take_options
from ramet.cli.study import parse_study
from ramet.config.load import load_config
from ramet.errors import UsageError
from ramet.modal.launch import Launch, on_volume
from ramet.runs.folder import check_free
from ramet.utils.extras import require

VERBS = ("train", "check", "eval", "study", "fetch")
FETCHED = ".fetched"
"""Marks a folder that a later fetch may write over."""


def modal_command(arguments: list[str]) -> int:
    verb, rest = (
        (arguments[0], arguments[1:]) if set(arguments[:1]) & set(VERBS) else ("train", arguments)
    )
    if verb == "fetch":
        return _fetch(rest)
    valued, switches = ("gpu", "max-hours", "secret", "pip", "file"), ("detach", "dry-run")
    options, rest = take_options(rest, valued, (*switches, "accept-changes"))
    launch = Launch.of({"gpu": ["A100-80GB"]} | options if verb == "eval" else options)
    if verb == "study":
        launch.add_study(parse_study(rest))
    else:
        positional, overrides = parse_flags(rest)
        if verb == "eval":
            launch.add_evaluation(at_most_one(positional), overrides)
        else:
            launch.add_run(verb, load_config(at_most_one(positional), overrides))
    if "accept-changes" in options:
        launch.stages[0][0].arguments.append("--accept-changes")
    if "dry-run" in options:
        for name, text in launch.stages[0][0].files.items():
            print(f"# {name}\n{text}")
        print(launch.text())  # Last, or the settings would push it off the screen.
        return 0
    require("modal", "`ramet modal`")
    print(launch.text(), file=sys.stderr)
    from ramet.modal.app import run

    return run(launch)


def _fetch(arguments: list[str]) -> int:
    options, names = take_options(arguments, ["out"], ["checkpoints"])
    if len(names) != 1:
        raise UsageError("Name one folder of the volume: ramet modal fetch runs/NAME [--out DIR].")
    name = on_volume(names[0])
    out = Path(options.get("out", [name])[-1]).expanduser()
    mark = out / FETCHED
    if not mark.is_file() or mark.read_text(encoding="utf-8") != name:
        check_free(out)
    require("modal", "`ramet modal`")
    from ramet.modal.app import fetch

    out.mkdir(parents=True, exist_ok=True)
    mark.write_text(name, encoding="utf-8")
    print(f"Fetched {fetch(name, out, checkpoints='checkpoints' in options)} files into {out}")
    return 0
