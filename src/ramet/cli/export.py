"""`ramet export`."""

import argparse
from pathlib import Path

from ramet import api
from ramet.cli.overrides import one_run
from ramet.cli.use import POLICY_OPTIONS
from ramet.errors import UsageError
from ramet.metrics.console import Display
from ramet.runs.folder import check_free, open_run_folder
from ramet.runs.policies import find_policy

OPTIONS = POLICY_OPTIONS | {
    "--out DIR": "A new folder for the model.",
    "--merge": "Add a LoRA adapter into its base.",
    "--dtype TYPE": "The stored weights' type: fp32 (the default, as trained), bf16 or fp16.",
    "--push-to-hub NAME": "Upload it to a private repository on the Hub, with or without --out.",
    "--public": "Let that repository be public.",
}


def export(options: argparse.Namespace, arguments: list[str]) -> None:
    """Export a run's model for stock transformers.

    The folder has the weights, the tokenizer, the chat template and generation config of training,
    and a model card. The run may be stopped, or still going.
    """
    run, dtype = one_run(arguments), options.dtype or "fp32"
    if not (options.out or options.push_to_hub):
        raise UsageError(
            "Give a new folder for the model, as in ramet export RUN_DIR --out DIR, or give "
            "--push-to-hub NAME."
        )
    if options.public and not options.push_to_hub:
        raise UsageError("--public is for a repository on the Hub. Add --push-to-hub NAME.")
    chosen = {name: getattr(options, name) for name in ("step", "best", "merge")}
    if not options.push_to_hub:
        api.export(run, options.out, dtype=dtype, **chosen)
        return
    saved = find_policy(open_run_folder(run), options.step, best=options.best)
    if options.out:
        check_free(Path(options.out).expanduser())
    from ramet.deploy.export import check_dtype
    from ramet.deploy.hub import open_repository

    check_dtype(dtype)
    repository = open_repository(options.push_to_hub, private=not options.public)
    if options.out:
        api.export(run, options.out, dtype=dtype, **chosen)
    with Display().showing():
        repository.push(saved, merge=options.merge, dtype=dtype)
