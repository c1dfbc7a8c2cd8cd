"""`ramet export`."""

import argparse

from ramet import api
from ramet.cli.overrides import one_run
from ramet.cli.use import POLICY_OPTIONS
from ramet.errors import UsageError

OPTIONS = POLICY_OPTIONS | {
    "--out DIR": "A new folder for the model.",
    "--merge": "Add a LoRA adapter into its base.",
    "--dtype TYPE": "The stored weights' type: fp32 (the default, as trained), bf16 or fp16.",
}


def export(options: argparse.Namespace, arguments: list[str]) -> None:
    """Export a run's model for stock transformers.

    The folder has the weights, the tokenizer, the chat template and generation config of training,
    and a model card. The run may be stopped, or still going.
    """
    if not options.out:
        raise UsageError("Give a new folder for the model: ramet export RUN_DIR --out DIR.")
    chosen = {name: getattr(options, name) for name in ("step", "best", "merge")}
    api.export(one_run(arguments), options.out, dtype=options.dtype or "fp32", **chosen)
