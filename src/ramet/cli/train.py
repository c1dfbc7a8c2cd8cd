"""The commands that load a model: `ramet train`, `check` and `eval`."""

import argparse

from ramet import api
from ramet.cli.overrides import at_most_one, parse_config, parse_flags
from ramet.cli.use import add_policy_options
from ramet.errors import UsageError
from ramet.metrics.console import show
from ramet.metrics.summary import print_summary


def add_resume_option(parser: argparse.ArgumentParser) -> None:
    text = "Resume although settings, data or reward code differ from those of the checkpoint."
    parser.add_argument("--accept-changes", action="store_true", help=text)


def add_train_options(parser: argparse.ArgumentParser) -> None:
    add_resume_option(parser)
    text = "Fetch and check the data, and stop."
    parser.add_argument("--prepare", action="store_true", help=text)
    text = "With --prepare: also refuse a run that does not fit this GPU."
    parser.add_argument("--gpu", metavar="TYPE:N", help=text)


def add_check_options(parser: argparse.ArgumentParser) -> None:
    add_resume_option(parser)
    text = "Only plan the memory, for a GPU that need not be here: L4, H100:2 or 16GB."
    parser.add_argument("--gpu", metavar="TYPE:N", help=text)


def add_eval_options(parser: argparse.ArgumentParser) -> None:
    add_policy_options(parser)
    text = "Also evaluate the model that the run started from, and compare the two."
    parser.add_argument("--base", action="store_true", help=text)
    parser.add_argument("--task", default="", metavar="NAME", help="Only this task of a mix.")


def train(options: argparse.Namespace, arguments: list[str]) -> None:
    """Train a model.

    The same command again resumes the run, and a higher --steps extends it. Settings are the
    defaults, then the recipe or file, then the flags. To mix tasks, give each a name of your own:
    --tasks.sums.name gsm8k --tasks.sums.weight 3 --tasks.puzzles.name countdown
    """
    if options.gpu and not options.prepare:
        raise UsageError("--gpu is for `ramet check`. To choose a GPU here, set --device cuda:N.")
    config = parse_config(arguments)
    if options.gpu:
        from ramet.check.plan import plan_run

        if problems := plan_run(config, options.gpu).problems:
            raise UsageError(problems[0].removeprefix("Problem: "))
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


def evaluate(options: argparse.Namespace, arguments: list[str]) -> None:
    """Measure pass@k and diversity.

    It evaluates a run's model with that run's settings, even if the run is unfinished, or the model
    given by --model. FILE holds saved responses, and needs no model: a run's rollouts, or rows as
    for `ramet grade`. With --out, the metrics and responses are saved there. Settings for training
    have no effect.
    """
    positional, overrides = parse_flags(arguments)
    source = at_most_one(positional)
    if source is None and not {"model", "eval.responses"} & overrides.keys():
        raise UsageError(
            "There is nothing to evaluate. Give a run folder, a file of responses, or --model NAME."
        )
    chosen = {name: getattr(options, name) for name in ("step", "best", "base")}
    result = api.evaluate(source or {}, overrides=overrides, only=options.task, **chosen)
    print_summary(result.stages, result.metrics, result.out)
