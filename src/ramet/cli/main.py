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
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ramet.cli import data, modal, study, train, use
from ramet.cli.overrides import flags_help
from ramet.config.load import STUDIES, recipe_names
from ramet.errors import ClusterError, StorageError, UsageError, suggestion
from ramet.launch.allocator import keep_freed_memory
from ramet.metrics.console import show
from ramet.version import VERSION

Command = Callable[[argparse.Namespace, list[str]], int | None]
"""Takes its own options and the other arguments, and returns the exit status."""

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SETTINGS = "[--section.key VALUE ...]"
SOURCE = "[RECIPE | FILE.toml]"
EVALUATED = "[RUN_DIR | FILE | RECIPE]"
COMMANDS: dict[str, tuple[Command, Callable[[argparse.ArgumentParser], None] | None, str]] = {
    "train": (train.train, train.add_train_options, f"{SOURCE} [--out DIR] {SETTINGS}"),
    "check": (train.check, train.add_check_options, f"{SOURCE} {SETTINGS}"),
    "eval": (train.evaluate, train.add_eval_options, f"{EVALUATED} [--out DIR] {SETTINGS}"),
    "show": (use.show, use.add_show_options, "RUN_DIR [OPTION ...]"),
    "chat": (use.chat, use.add_chat_options, f"RUN_DIR | MODEL {SETTINGS}"),
    "export": (use.export, use.add_export_options, "RUN_DIR --out DIR [OPTION ...]"),
    "grade": (data.grade, None, f"TASK FILE {SETTINGS}"),
    "data": (data.print_problems, None, f"{SOURCE} [--out DIR] [--task.key VALUE ...]"),
    "study": (study.run, study.add_options, f"RECIPE | FILE.toml {SETTINGS}"),
    "report": (study.report, study.add_report_options, "DIR ... [OPTION ...]"),
    "modal": (modal.run, modal.add_options, f"[VERB] {SOURCE} {SETTINGS} [OPTION ...]"),
}
"""For each: its function, what adds its options, and its usage."""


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
    try:
        try:
            options, rest = build_parser().parse_known_args(_normalise(arguments))
        except SystemExit:  # After --help or --version.
            return 0
        return options.run(options, rest) or 0
    except (UsageError, StorageError, ClusterError) as error:
        _explain(f"ramet: {error}", error)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as error:
        if arguments[:1] in (["train"], ["study"]):
            error.add_note(f"To resume: {shlex.join(['ramet', *arguments])}")
        _explain("\nramet: interrupted.", error)
        return 128 + getattr(error, "number", signal.SIGINT)
    except BrokenPipeError:  # As in `ramet data | head`.
        return 141
    except Exception as error:
        if getattr(error, "errno", None) in FULL_DISK:
            _explain(f"ramet: {error}. Make room, and run the same command again.", error)
        else:
            show("".join(traceback.format_exception(error)).rstrip(), sys.stderr)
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
    epilogs = dict.fromkeys(("train", "check", "eval", "chat", "grade", "data"), settings)
    epilogs["study"] = f"Recipes: {', '.join(recipe_names(STUDIES))}."
    for name, (run, add_options, usage) in COMMANDS.items():
        text = inspect.getdoc(run) or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        command.usage, command.epilog = f"ramet {name} {usage}", epilogs.get(name)
        command.set_defaults(run=run)
        if add_options:
            add_options(command)
    return parser


def _normalise(arguments: list[str]) -> list[str]:
    """`-h` is `--help`, and `--dry_run` is `--dry-run`."""
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        raise UsageError(
            f"There is no command {arguments[0]!r}.{suggestion(arguments[0], COMMANDS)} "
            f"The commands are: {', '.join(COMMANDS)}."
        )
    spelled = ["--help" if argument == "-h" else argument for argument in arguments or ["-h"]]
    return [re.sub(r"\A--\w+(?==|\Z)", lambda m: m[0].replace("_", "-"), arg) for arg in spelled]


def _explain(message: str, error: BaseException) -> None:
    text = "\n".join([message, *getattr(error, "__notes__", [])])
    show(text, sys.stderr)
