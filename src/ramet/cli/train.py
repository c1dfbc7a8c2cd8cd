"""`ramet train` and `ramet check`."""

import argparse

from ramet import api
from ramet.cli.overrides import parse_config, parse_flags
from ramet.deploy.as_model import with_model_folders
from ramet.errors import UsageError
from ramet.metrics.console import show
from ramet.metrics.summary import print_summary

RESUME_OPTIONS = {
    "--accept-changes": "Resume although settings, data or code differ from the checkpoint's."
}
TRAIN_OPTIONS = RESUME_OPTIONS | {
    "--prepare": "Fetch and check the data, and stop.",
    "--branch CHECKPOINT": "Go on from RUN/checkpoints/step-N in a new --out, with that run's "
    "settings and any flags.",
}
CHECK_OPTIONS = RESUME_OPTIONS | {
    "--gpu TYPE:N": "Only plan the memory, for a GPU that need not be here: L4, H100:2 or 16GB."
}


def train(options: argparse.Namespace, arguments: list[str]) -> None:
    """Train a model.

    The same command again resumes the run, and a higher --steps extends it. Settings are the
    defaults, then the recipe or file, then the flags. To mix tasks, give each a name of your own:
    --tasks.sums.name gsm8k --tasks.sums.weight 3 --tasks.puzzles.name countdown
    """
    if options.prepare and options.branch:
        raise UsageError("A branch has the data of its source already. Leave out --prepare.")
    if options.prepare:
        api.prepare(parse_config(arguments), accept_changes=options.accept_changes)
        show("The run can start.")
        return
    positional, changes = parse_flags(arguments)
    config = changes if options.branch and not positional else parse_config(arguments)
    result = api.train(config, accept_changes=options.accept_changes, branch=options.branch)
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

        findings = plan_run(with_model_folders(parse_config(arguments)), options.gpu)
    else:
        findings = api.check(parse_config(arguments), accept_changes=options.accept_changes)
    if findings.figures:  # Under torchrun, only rank 0 has any.
        show(findings.text())
    return int(findings.doomed)
