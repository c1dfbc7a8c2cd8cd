"""`ramet show`."""

import argparse
import re

from ramet.cli.overrides import one_run
from ramet.errors import UsageError
from ramet.metrics.console import show as print_text
from ramet.report.search import Query
from ramet.report.show import describe_group
from ramet.report.show_search import describe_search
from ramet.runs.folder import open_run_folder

OPTIONS = {
    "--step N": "By default the newest, or all of them with --search or --top. Step 0 is the "
    "evaluation before training.",
    "--problem ID": "Only this problem.",
    "--task NAME": "Only this task or data source.",
    "--wrong": "Only responses that are not correct.",
    "--search REGEX": "Say at which step the model first wrote this, and its share and mean reward "
    "by step. It is a Python regular expression, so (?i) at its start ignores case.",
    "--top N": "List the N responses with the highest rewards, of those that match any --search.",
}


def show(options: argparse.Namespace, arguments: list[str]) -> None:
    """Show a group's responses, rewards and advantages, or search those of every step.

    It needs no model, and works while the run is going.
    """
    run = open_run_folder(one_run(arguments))
    step, problem, task, wrong = options.step, options.problem, options.task, options.wrong
    if options.search is None and options.top is None:
        print_text(describe_group(run, step, problem, wrong=wrong, task=task))
        return
    if options.top is not None and options.top < 1:
        raise UsageError(f"--top cannot be {options.top}. Give the number of responses to list.")
    pattern = None if options.search is None else _compile(options.search)
    print_text(describe_search(run, step, Query(pattern, options.top or 0, task, problem, wrong)))


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise UsageError(
            f"--search is not a regular expression: {error}. To find the text as it stands, "
            f"write it as '{re.escape(pattern)}'."
        ) from None
