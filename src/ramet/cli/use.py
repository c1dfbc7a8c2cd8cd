"""The commands that use what a run has made: `ramet eval`, `chat` and `serve`."""

import argparse
from pathlib import Path
from typing import Any

from ramet import api
from ramet.cli.overrides import at_most_one, parse_flags
from ramet.config import Config
from ramet.config.load import load_config
from ramet.deploy.as_model import with_model_folders
from ramet.deploy.retarget import check_chosen, settings_of_run
from ramet.errors import UsageError
from ramet.metrics.console import Display
from ramet.metrics.summary import print_summary
from ramet.runs.policies import SavedPolicy, run_at

POLICY_OPTIONS = {
    "--step N": "A checkpoint's step. By default: the final model, or else the newest checkpoint.",
    "--best": "The policy in the run's best/.",
}
EVAL_OPTIONS = POLICY_OPTIONS | {
    "--base": "Also evaluate the model that the run started from, and compare the two.",
    "--task NAME": "Only this task of a mix.",
}
CHAT_OPTIONS = POLICY_OPTIONS | {"--task NAME": "Which task of a mix to ask."}
SERVE_OPTIONS = POLICY_OPTIONS | {
    "--port N": "By default 8000.",
    "--host ADDRESS": "By default 127.0.0.1. Any other needs a key in the variable RAMET_API_KEY.",
    "--task NAME": "Which task of a mix has the frame and system prompt to use.",
}


def evaluate(options: argparse.Namespace, arguments: list[str]) -> None:
    """Measure pass@k and diversity.

    It evaluates a run's model with that run's settings, even if the run is unfinished, or the model
    given by --model. FILE holds saved responses, and needs no model: a run's rollouts, or rows as
    for `ramet grade`. With --out, the metrics and responses are saved there. To see whether
    training did more than a lower temperature would, add --base --eval.temperatures 0.3,0.7.
    """
    positional, overrides = parse_flags(arguments)
    source = at_most_one(positional)
    if source is None and not {"model", "eval.responses"} & overrides.keys():
        raise UsageError(
            "There is nothing to evaluate. Give a run folder, a file of responses, or --model NAME."
        )
    chosen = {name: getattr(options, name) for name in ("step", "best", "base")}
    result = api.evaluate(source or {}, overrides=overrides, only=options.task or "", **chosen)
    print_summary(result.stages, result.metrics, result.out)


def chat(options: argparse.Namespace, arguments: list[str]) -> None:
    """Ask a model questions, and see its replies.

    A run's model is asked as it was in training, and a reply is graded if its answer is known. For
    any other MODEL, a Hub name or a folder, add the task settings that you want. It samples as an
    evaluation does, so --eval.temperature 0 is greedy.
    """
    with Display().showing():
        _, config, saved = run_or_model("chat", options, arguments, {})
        from ramet.deploy.chat import chat as talk

        talk(config, options.task or "", saved)


def serve(options: argparse.Namespace, arguments: list[str]) -> None:
    """Serve a model through OpenAI's chat completions.

    An agent runs against it with the code that it was trained with, and it can be a judge. What a
    request leaves open is as in the run's evaluations.
    """
    with Display().showing():
        name, config, saved = run_or_model("serve", options, arguments, {"eval.max_tokens": 2048})
        from ramet.deploy.serve import serve as listen

        port = 8000 if options.port is None else options.port
        listen(config, options.task or "", saved, name, options.host or "127.0.0.1", port)


def run_or_model(
    command: str, options: argparse.Namespace, arguments: list[str], for_model: dict[str, Any]
) -> tuple[str, Config, SavedPolicy | None]:
    """Its name, settings and saved policy. `for_model` are defaults where there is no run."""
    positional, overrides = parse_flags(arguments)
    if (source := at_most_one(positional) or overrides.pop("model", None)) is None:
        raise UsageError(f"Give a run folder or a model: ramet {command} RUN.")
    settings, saved = load_config({"model": source, **for_model}), None
    if run_at(source) or options.best or options.step is not None:
        settings, saved = settings_of_run(source, overrides, options.step, best=options.best)
    config = with_model_folders(load_config(settings, overrides))
    check_chosen(config, options.task, overrides)
    return Path(source).resolve().name, config, saved
