"""`ramet train` and `ramet check`."""

import argparse

from ramet import api
from ramet.cli.overrides import parse_config
from ramet.metrics.console import show
from ramet.metrics.summary import print_summary

RESUME_OPTIONS = {
    "--accept-changes": "Resume although settings, data or code differ from the checkpoint's."
}
TRAIN_OPTIONS = RESUME_OPTIONS | {"--prepare": "Fetch and check the data, and stop."}
CHECK_OPTIONS = RESUME_OPTIONS | {
    "--gpu TYPE:N": "Only plan the memory, for a GPU that need not be here: L4, H100:2 or 16GB."
}


def train(options: argparse.Namespace, arguments: list[str]) -> None:
    """Train a model.

    The same command again resumes the run, and a higher --steps extends it. Settings are the
    defaults, then the recipe or file, then the flags. To mix tasks, give each a name of your own:
    --tasks.sums.name gsm8k --tasks.sums.weight 3 --tasks.puzzles.name countdown
    """
    config = parse_config(arguments)
    if options.prepare:
        api.prepare(config, accept_changes=options.accept_changes)
        show("The run can start.")
    else:
        result = api.train(config, accept_changes=options.accept_changes)
        print_summary(result.stages, result.metrics, result.out)


def check(options: argparse.Namespace, arguments: list[str]) -> int:
    """Try a run before you pay for it.

    It takes the arguments of `ramet train`, and saves nothing. For each task it grades the gold
    answers, shows a prompt and samples a few groups. It times an update, reports memory, time,
    truncation and the learning signal, and exits with 1 if the run would fail or learn nothing.
    With --gpu it only estimates the memory, from the model's config, and says what would make the
    run fit.
    """
    if options.gpu:
        from ramet.check.plan import plan_run

        findings = plan_run(parse_config(arguments), options.gpu)
    else:
        findings = api.check(parse_config(arguments), accept_changes=options.accept_changes)
    if findings.figures:  # Under torchrun, only rank 0 has any.
        show(findings.text())
    return int(findings.doomed)
