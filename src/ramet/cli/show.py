"""`ramet show`."""

import argparse

from ramet.cli.overrides import one_run
from ramet.metrics.console import show as print_text
from ramet.report.show import describe_group
from ramet.runs.folder import open_run_folder

OPTIONS = {
    "--step N": "By default the newest. Step 0 is the evaluation before training.",
    "--problem ID": "The newest group of this problem.",
    "--task NAME": "Only this task or data source.",
    "--wrong": "Only responses that are not correct.",
}


def show(options: argparse.Namespace, arguments: list[str]) -> None:
    """Show a group's responses, rewards and advantages.

    It needs no model, and works while the run is going.
    """
    run = open_run_folder(one_run(arguments))
    print_text(
        describe_group(run, options.step, options.problem, wrong=options.wrong, task=options.task)
    )
