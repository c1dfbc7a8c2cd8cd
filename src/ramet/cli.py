"""The `ramet` command."""

import io
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import ramet
from ramet.credentials import hide_credentials
from ramet.errors import StorageError, UsageError, suggestion
from ramet.flags import flags_help, parse_flags
from ramet.report.console import Display, harmless
from ramet.report.jsonl import to_lines
from ramet.report.summary import print_summary
from ramet.runtime import tools
from ramet.runtime.allocator import keep_freed_memory
from ramet.runtime.api import check, evaluation_config
from ramet.settings import load_config, recipe_names

OVERVIEW = """\
ramet: reinforcement learning of language models on rewards that a program can check.

usage: ramet train [RECIPE | FILE.toml] [--out DIR] [--section.key VALUE ...]
       ramet check [RECIPE | FILE.toml] [--section.key VALUE ...]
       ramet eval [RUN_DIR | FILE] [--out DIR] [--section.key VALUE ...]
       ramet grade TASK FILE [--section.key VALUE ...]
       ramet data [RECIPE | FILE.toml] [--out DIR] [--task.key VALUE ...]
       ramet --version

Start with `ramet train quickstart`. `ramet train --help` explains every setting."""

TRAIN_HELP = """\
usage: ramet train [RECIPE | FILE.toml] [--out DIR] [--section.key VALUE ...] [--accept-changes]

Trains a model. The same command again resumes the run, and a higher --steps extends it.
Settings are the defaults, then the recipe or file, then the flags. Recipes: {recipes}.

  --accept-changes
      Resume although settings, data or reward code differ from those of the checkpoint."""

CHECK_HELP = """\
usage: ramet check [RECIPE | FILE.toml] [--section.key VALUE ...]

Tries a run before you pay for it, with the arguments of `ramet train`, and saves nothing. It grades
the gold answers, shows a prompt, samples a few groups and times an update. It then reports memory,
time, truncation and the learning signal, and exits with 1 if the run is doomed."""

EVAL_HELP = """\
usage: ramet eval [RUN_DIR | FILE] [--out DIR] [--section.key VALUE ...]

Evaluates the final model of a run with that run's settings, or else the model given by --model.
FILE holds saved responses, and needs no model: a run's rollouts, or rows as for `ramet grade`.
With --out, the metrics and responses are saved there. Settings for training have no effect."""

GRADE_HELP = """\
usage: ramet grade TASK FILE [--section.key VALUE ...]

Grades saved responses, and prints one JSON verdict a line, in order. Each row of FILE holds
`response` and the task's columns: `answer`, or `nums` and `target`. Only task settings apply."""

DATA_HELP = """\
usage: ramet data [RECIPE | FILE.toml] [--out DIR] [--task.key VALUE ...]

Prints the training problems as they were read, one JSON object a line. With --out, writes
train.parquet and test.parquet there in verl's format. Only task settings and eval.sets apply."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can write any character.
    keep_freed_memory()
    try:
        return _dispatch(arguments) or 0
    except (UsageError, StorageError) as error:
        _explain(f"ramet: {error}", error)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # As in `ramet data | head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as error:
        if arguments[:1] == ["train"]:
            error.add_note(f"To resume: {shlex.join(['ramet', *arguments])}")
        _explain("\nramet: interrupted.", error)
        return 128 + getattr(error, "number", signal.SIGINT)
    except Exception as error:
        print(hide_credentials("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        return 1


def _explain(message: str, error: BaseException) -> None:
    text = "\n".join([message, *getattr(error, "__notes__", [])])
    print(harmless(hide_credentials(text)), file=sys.stderr)


def _dispatch(arguments: list[str]) -> int | None:
    command, *rest = arguments or ["--help"]
    commands: dict[str, tuple[Callable[[list[str]], int | None], str]] = {
        "check": (_check, CHECK_HELP),
        "train": (_train, TRAIN_HELP),
        "eval": (_evaluate, EVAL_HELP),
        "grade": (_grade, GRADE_HELP),
        "data": (_data, DATA_HELP),
    }
    if command in ("-h", "--help"):
        print(OVERVIEW)
    elif command == "--version":
        print(f"ramet {ramet.__version__}")
    elif command not in commands:
        raise UsageError(
            f"There is no command {command!r}.{suggestion(command, commands)} "
            f"The commands are: {', '.join(commands)}."
        )
    elif {"-h", "--help"} & set(rest):
        print(
            commands[command][1].format(recipes=", ".join(recipe_names())), flags_help(), sep="\n"
        )
    else:
        return commands[command][0](rest)
    return None


def _train(arguments: list[str]) -> None:
    positional, overrides = parse_flags([a for a in arguments if a != "--accept-changes"])
    config = load_config(_at_most_one(positional), overrides)
    print_summary(ramet.train(config, accept_changes="--accept-changes" in arguments))


def _check(arguments: list[str]) -> int:
    positional, overrides = parse_flags([a for a in arguments if a != "--accept-changes"])
    config = load_config(_at_most_one(positional), overrides)
    findings = check(config, accept_changes="--accept-changes" in arguments)
    print(harmless(hide_credentials(findings.text())))
    return int(findings.doomed)


def _evaluate(arguments: list[str]) -> None:
    positional, overrides = parse_flags(arguments)
    source = _at_most_one(positional)
    if source is None and not {"model", "eval.responses"} & overrides.keys():
        raise UsageError(
            "There is nothing to evaluate. Give a run folder, a file of responses, or --model NAME."
        )
    config = (
        load_config(None, overrides) if source is None else evaluation_config(source, overrides)
    )
    print_summary(ramet.evaluate(config))


def _grade(arguments: list[str]) -> None:
    positional, overrides = parse_flags(arguments)
    if len(positional) != 2:
        raise UsageError("Give a task and a file of responses: ramet grade TASK FILE.")
    config = load_config(None, {**overrides, "task.name": positional[0]})
    _print_lines(tools.grade(config, positional[1]))


def _data(arguments: list[str]) -> None:
    positional, overrides = parse_flags(arguments)
    config = load_config(_at_most_one(positional), overrides)
    if "out" not in overrides:  # One in a file of settings is the run's folder.
        _print_lines(tools.list_problems(config))
        return
    with Display().showing():
        tools.export_problems(config)


def _print_lines(rows: Generator[dict[str, Any], None, None]) -> None:
    with Display().showing(), closing(rows):
        for row in rows:
            sys.stdout.write(to_lines([row]))
    sys.stdout.flush()


def _at_most_one(positional: list[str]) -> str | None:
    if len(positional) > 1:
        raise UsageError(
            f"{positional[1]!r} belongs to no flag. Write a setting as --section.key VALUE, "
            "and quote a value that has spaces."
        )
    return positional[0] if positional else None
