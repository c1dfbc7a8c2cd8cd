"""The commands and their options, and how an error ends the process."""

import argparse
import errno
import gc
import inspect
import io
import os
import re
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from ramet.cli import data, export, modal, sample, show, study, train, use
from ramet.cli.overrides import flags_help
from ramet.config.load import STUDIES, recipe_names
from ramet.errors import ClusterError, StorageError, UsageError
from ramet.launch.allocator import keep_freed_memory
from ramet.metrics.console import show as print_text
from ramet.version import VERSION

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SETTINGS = "[--section.key VALUE ...]"
SOURCE = "[RECIPE | FILE.toml]"
EVALUATED = "[RUN_DIR | FILE | RECIPE]"
NUMBERS = {"N": int, "H": float}


class Command(NamedTuple):
    run: Callable[[argparse.Namespace, list[str]], int | None]
    """Takes the options and the other arguments, and returns the exit status."""
    usage: str
    options: Mapping[str, str] = {}
    """Help by usage: `--switch`, `--option VALUE`, or `--option VALUE ...` if it can be repeated.
    A VALUE that is a key of NUMBERS has that type, and `--option LOW HIGH` takes two numbers."""


COMMANDS = {
    "train": Command(train.train, f"{SOURCE} [--out DIR] {SETTINGS}", train.TRAIN_OPTIONS),
    "check": Command(train.check, f"{SOURCE} {SETTINGS}", train.CHECK_OPTIONS),
    "eval": Command(use.evaluate, f"{EVALUATED} [--out DIR] {SETTINGS}", use.EVAL_OPTIONS),
    "show": Command(show.show, "RUN_DIR [OPTION ...]", show.OPTIONS),
    "chat": Command(use.chat, f"RUN_DIR | MODEL {SETTINGS}", use.CHAT_OPTIONS),
    "serve": Command(use.serve, f"RUN_DIR | MODEL [--port N] {SETTINGS}", use.SERVE_OPTIONS),
    "sample": Command(sample.sample, f"RUN_DIR | MODEL FILE --out FILE {SETTINGS}", sample.OPTIONS),
    "export": Command(export.export, "RUN_DIR --out DIR [OPTION ...]", export.OPTIONS),
    "grade": Command(data.grade, f"TASK FILE {SETTINGS}"),
    "data": Command(data.print_problems, f"{SOURCE} [--out DIR] [--task.key VALUE ...]"),
    "study": Command(study.run, f"RECIPE | FILE.toml {SETTINGS}", study.OPTIONS),
    "report": Command(study.report, "DIR ... [OPTION ...]", study.REPORT_OPTIONS),
    "modal": Command(modal.run, f"[VERB] {SOURCE} {SETTINGS} [OPTION ...]", modal.OPTIONS),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(**options, formatter_class=formatter, allow_abbrev=False, add_help=False)
        # Without -h, since argparse would take a value such as "-hello" for it.
        self.add_argument("--help", action="help", help="Show this text.")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


def program() -> int:
    """`main`, in a process that is the command's own."""
    status = main()
    try:
        sys.stdout.flush()
    except OSError:  # Its pipe is closed or its disk is full. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = status or 1
    gc.freeze()  # Or Python, as it exits, spends a second searching torch's modules for garbage.
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can write any character.
    keep_freed_memory()
    spelled = ["--help" if argument == "-h" else argument for argument in arguments or ["-h"]]
    spelled = [re.sub(r"\A--\w+(?==|\Z)", lambda m: m[0].replace("_", "-"), a) for a in spelled]
    try:
        try:
            options, rest = build_parser().parse_known_args(spelled)
        except SystemExit:  # After --help or --version.
            return 0
        return options.run(options, rest) or 0
    except (UsageError, StorageError, ClusterError) as error:
        _explain(f"ramet: {error}", error)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as error:
        if arguments[:1] in (["train"], ["study"], ["sample"]):
            error.add_note(f"To resume: {shlex.join(['ramet', *arguments])}")
        _explain("\nramet: interrupted.", error)
        return 128 + getattr(error, "number", signal.SIGINT)
    except BrokenPipeError:  # As in `ramet data | head`.
        return 141
    except Exception as error:
        if getattr(error, "errno", None) in FULL_DISK:
            _explain(f"ramet: {error}. Make room, and run the same command again.", error)
        else:
            print_text("".join(traceback.format_exception(error)).rstrip(), sys.stderr)
        return 1


def build_parser() -> argparse.ArgumentParser:
    """A command's help is the docstring of its function. Settings are left to `parse_flags`."""
    parser = _Parser(
        prog="ramet",
        description="Reinforcement learning of language models on rewards a program can check.",
        epilog="Start with `ramet train quickstart`. `ramet train --help` explains every setting.",
    )
    parser.add_argument("--version", action="version", version=f"ramet {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    settings = f"Recipes: {', '.join(recipe_names())}.\n{flags_help()}"
    with_settings = ("train", "check", "eval", "chat", "serve", "sample", "grade", "data")
    epilogs = dict.fromkeys(with_settings, settings)
    epilogs["study"] = f"Recipes: {', '.join(recipe_names(STUDIES))}."
    for name, (run, usage, options) in COMMANDS.items():
        text = inspect.getdoc(run) or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        command.usage, command.epilog = f"ramet {name} {usage}", epilogs.get(name)
        command.set_defaults(run=run)
        for option, help in options.items():
            command.add_argument(option.split()[0], help=help, **_parsing(*option.split()[1:]))
    return parser


def _parsing(value: str = "", second: str = "") -> dict[str, Any]:
    if not value:
        return {"action": "store_true"}
    if second == "...":
        return {"metavar": value, "action": "append", "default": []}
    if second:
        return {"metavar": (value, second), "nargs": 2, "type": float}
    return {"metavar": value, "type": NUMBERS.get(value, str)}


def _explain(message: str, error: BaseException) -> None:
    print_text("\n".join([message, *getattr(error, "__notes__", [])]), sys.stderr)
