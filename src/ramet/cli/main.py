"""The `ramet` command."""

import gc
import io
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import ramet
from ramet.api import check, evaluation_config
from ramet.cli import data as tools
from ramet.cli import usage
from ramet.cli.overrides import at_most_one, flags_help, parse_flags, take_options
from ramet.config.load import STUDIES, load_config, recipe_names
from ramet.errors import ClusterError, StorageError, UsageError, suggestion
from ramet.launch.process import keep_freed_memory, restart_tuned
from ramet.metrics.console import Display, escape_control
from ramet.metrics.summary import print_summary, print_verdicts
from ramet.runs.folder import to_lines
from ramet.utils.redact import hide_credentials


def program() -> int:
    """`main`, in a process that is the command's own."""
    if sys.argv[1:2] in (["train"], ["check"], ["eval"]):
        restart_tuned()
    status = main()
    gc.freeze()  # Or Python, as it exits, spends a second searching torch's modules for garbage.
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can write any character.
    keep_freed_memory()
    try:
        return _dispatch(arguments) or 0
    except (UsageError, StorageError, ClusterError) as error:
        _explain(f"ramet: {error}", error)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # As in `ramet data | head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as error:
        if arguments[:1] in (["train"], ["study"]):
            error.add_note(f"To resume: {shlex.join(['ramet', *arguments])}")
        _explain("\nramet: interrupted.", error)
        return 128 + getattr(error, "number", signal.SIGINT)
    except Exception as error:
        print(hide_credentials("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        return 1


def _explain(message: str, error: BaseException) -> None:
    text = "\n".join([message, *getattr(error, "__notes__", [])])
    print(escape_control(hide_credentials(text)), file=sys.stderr)


def _dispatch(arguments: list[str]) -> int | None:
    command, *rest = arguments or ["--help"]
    commands: dict[str, tuple[Callable[[list[str]], int | None], str]] = {
        "check": (_check, usage.CHECK_HELP),
        "train": (_train, usage.TRAIN_HELP),
        "eval": (_evaluate, usage.EVAL_HELP),
        "grade": (_grade, usage.GRADE_HELP),
        "data": (_data, usage.DATA_HELP),
        "study": (_study, usage.STUDY_HELP),
        "report": (_report, usage.REPORT_HELP),
        "modal": (_modal, usage.MODAL_HELP),
    }
    if command in ("-h", "--help"):
        print(usage.OVERVIEW)
    elif command == "--version":
        print(f"ramet {ramet.__version__}")
    elif command not in commands:
        raise UsageError(
            f"There is no command {command!r}.{suggestion(command, commands)} "
            f"The commands are: {', '.join(commands)}."
        )
    elif {"-h", "--help"} & set(rest):
        recipes, studies = ", ".join(recipe_names()), ", ".join(recipe_names(STUDIES))
        print(commands[command][1].format(recipes=recipes, studies=studies))
        if command not in ("study", "report", "modal"):
            print(flags_help())
    else:
        return commands[command][0](rest)
    return None


def _train(arguments: list[str]) -> None:
    positional, overrides = parse_flags([a for a in arguments if a != "--accept-changes"])
    config = load_config(at_most_one(positional), overrides)
    print_summary(ramet.train(config, accept_changes="--accept-changes" in arguments))


def _check(arguments: list[str]) -> int:
    positional, overrides = parse_flags([a for a in arguments if a != "--accept-changes"])
    config = load_config(at_most_one(positional), overrides)
    findings = check(config, accept_changes="--accept-changes" in arguments)
    if findings.figures:  # Under torchrun, only the first rank has any.
        print(escape_control(hide_credentials(findings.text())))
    return int(findings.doomed)


def _evaluate(arguments: list[str]) -> None:
    positional, overrides = parse_flags(arguments)
    source = at_most_one(positional)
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
    config = load_config(at_most_one(positional), overrides)
    if "out" not in overrides:  # One in a file of settings is the run's folder.
        _print_lines(tools.list_problems(config))
        return
    with Display().showing():
        tools.export_problems(config)


def _study(arguments: list[str]) -> int:
    from ramet.cli.study import study_command  # scipy is slow to import

    return study_command(arguments)


def _modal(arguments: list[str]) -> int:
    from ramet.cli.modal import modal_command

    return modal_command(arguments)


def _report(arguments: list[str]) -> None:
    from ramet.studies.report import write_report

    options, folders = take_options(arguments, ("out", "save"))
    if not folders or any(name.startswith("--") for name in folders):
        raise UsageError("Give folders of runs, or of a study: ramet report DIR ... [--save png].")
    formats = [kind for text in options.get("save", []) for kind in text.split(",")]
    out = Path(options["out"][-1]).expanduser() if "out" in options else None
    path, comparison = write_report([Path(name) for name in folders], out, formats)
    if comparison is not None:
        print_verdicts(comparison)
    print(
        f"The report is {path}" + f", and its files are in {path.with_suffix('')}" * bool(formats)
    )


def _print_lines(rows: Generator[dict[str, Any], None, None]) -> None:
    with Display().showing(), closing(rows):
        for row in rows:
            sys.stdout.write(to_lines([row]))
    sys.stdout.flush()
