"""The commands that load a model: `ramet train`, `check` and `eval`."""

import argparse

from ramet import api
from ramet.cli.overrides import at_most_one, parse_config, parse_flags
from ramet.config.load import load_config
from ramet.errors import UsageError
from ramet.metrics.console import show
from ramet.metrics.summary import print_summary


def add_options(parser: argparse.ArgumentParser, *, prepare: bool = False) -> None:
    text = "Resume although settings, data or reward code differ from those of the checkpoint."
    parser.add_argument("--accept-changes", action="store_true", help=text)
    if prepare:
        parser.add_argument(
            "--prepare", action="store_true", help="Fetch and check the data, and stop."
        )


def train(options: argparse.Namespace, arguments: list[str]) -> None:
    """Train a model.

    The same command again resumes the run, and a higher --steps extends it. Settings are the
    defaults, then the recipe or file, then the flags.
    """
    if options.prepare:
        api.prepare(parse_config(arguments), accept_changes=options.accept_changes)
        show("The run can start.")
    else:
        print_summary(api.train(parse_config(arguments), accept_changes=options.accept_changes))


def check(options: argparse.Namespace, arguments: list[str]) -> int:
    """Try a run before you pay for it.

    It takes the arguments of `ramet train`, and saves nothing. It grades the gold answers, shows a
    prompt, samples a few groups and times an update. It then reports memory, time, truncation and
    the learning signal, and exits with 1 if the run would fail or learn nothing.
    """
    findings = api.check(parse_config(arguments), accept_changes=options.accept_changes)
    if findings.figures:  # Under torchrun, only rank 0 has any.
        show(findings.text())
    return int(findings.doomed)


def evaluate(_: argparse.Namespace, arguments: list[str]) -> None:
    """Measure pass@k and diversity.

    It evaluates a run's final model with that run's settings, or the model given by --model. FILE
    holds saved responses, and needs no model: a run's rollouts, or rows as for `ramet grade`. With
    --out, the metrics and responses are saved there. Settings for training have no effect.
    """
    positional, overrides = parse_flags(arguments)
    if (source := at_most_one(positional)) is not None:
        print_summary(api.evaluate(api.evaluation_config(source, overrides)))
    elif {"model", "eval.responses"} & overrides.keys():
        print_summary(api.evaluate(load_config(None, overrides)))
    else:
        raise UsageError(
            "There is nothing to evaluate. Give a run folder, a file of responses, or --model NAME."
        )
