"""`ramet sample`."""

import argparse

from ramet.cli.overrides import parse_flags
from ramet.cli.use import POLICY_OPTIONS
from ramet.deploy import sample as sampling
from ramet.errors import UsageError

OPTIONS = POLICY_OPTIONS | {
    "--out FILE": "A new .jsonl or .parquet file.",
    "--pass-rate LOW HIGH": "Keep the rows whose pass rate is in this range, with both ends.",
    "--correct-only": "Keep the responses that are correct and whole, and the rows that have one.",
    "--keep-held-out": "Let those filters keep rows that the run holds out for evaluation.",
    "--task NAME": "Which task of a mix the rows are for.",
}


def sample(options: argparse.Namespace, arguments: list[str]) -> None:
    """Give each row of a file a model's responses and its pass rate.

    It samples and grades as an evaluation does, with --eval.samples responses a row. A run brings
    its own settings, and so does a recipe or a TOML file in its place. For any other MODEL, add the
    task settings that you want. The output trains as it is: by RL or, with --algorithm.name sft, on
    its correct responses. The same command resumes, and another filter does not generate again.
    """
    positional, overrides = parse_flags(arguments)
    if len(positional) == 1 and "model" in overrides:
        positional.insert(0, overrides.pop("model"))
    if len(positional) != 2 or not options.out:
        raise UsageError(
            "Give a run folder or a model, the rows and a new file, before any settings: "
            "ramet sample RUN FILE --out FILE."
        )
    source, file = positional
    names = ("pass_rate", "correct_only", "keep_held_out", "step", "best")
    chosen = {name: getattr(options, name) for name in names}
    sampling.sample(
        source, file, options.out, overrides=overrides, only=options.task or "", **chosen
    )
