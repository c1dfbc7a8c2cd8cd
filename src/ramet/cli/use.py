"""The commands that use what a run has made: `ramet export`, `chat` and `show`."""

import argparse
from pathlib import Path

from ramet import api
from ramet.cli.overrides import at_most_one, parse_flags
from ramet.config.load import load_config
from ramet.deploy.retarget import check_chosen, without_replaced_tasks
from ramet.errors import UsageError
from ramet.metrics.console import Display
from ramet.metrics.console import show as print_text
from ramet.report.show import describe_group
from ramet.runs.folder import open_run_folder
from ramet.runs.policies import find_policy


def add_policy_options(parser: argparse.ArgumentParser) -> None:
    text = "A checkpoint's step. By default: the final model, or else the newest checkpoint."
    parser.add_argument("--step", type=int, metavar="N", help=text)
    parser.add_argument("--best", action="store_true", help="The policy in the run's best/.")


def add_chat_options(parser: argparse.ArgumentParser) -> None:
    add_policy_options(parser)
    parser.add_argument("--task", default="", metavar="NAME", help="Which task of a mix to ask.")


def add_export_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="A new folder for the model.")
    add_policy_options(parser)
    parser.add_argument("--merge", action="store_true", help="Add a LoRA adapter into its base.")
    text = "The type of the stored weights. By default fp32, as they were trained."
    parser.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), default="fp32", help=text)


def add_show_options(parser: argparse.ArgumentParser) -> None:
    text = "By default the newest. Step 0 is the evaluation before training."
    parser.add_argument("--step", type=int, metavar="N", help=text)
    parser.add_argument("--problem", metavar="ID", help="The newest group of this problem.")
    parser.add_argument("--task", metavar="NAME", help="Only this task or data source.")
    parser.add_argument("--wrong", action="store_true", help="Only responses that are not correct.")


def export(options: argparse.Namespace, arguments: list[str]) -> None:
    """Export a run's model for stock transformers.

    The folder has the weights, the tokenizer, the chat template and generation config of training,
    and a model card. The run may be stopped, or still going.
    """
    chosen = {name: getattr(options, name) for name in ("step", "best", "merge", "dtype")}
    api.export(_one_run("export", arguments), options.out, **chosen)


def chat(options: argparse.Namespace, arguments: list[str]) -> None:
    """Ask a model questions, and see its replies.

    A run's model is asked as it was in training, and a reply is graded if its answer is known. For
    any other MODEL, a Hub name or a folder, add the task settings that you want. It samples as an
    evaluation does, so --eval.temperature 0 is greedy.
    """
    positional, overrides = parse_flags(arguments)
    if (source := at_most_one(positional) or overrides.pop("model", None)) is None:
        raise UsageError("Give a run folder or a model: ramet chat RUN.")
    with Display().showing():
        saved = None
        if Path(source, "run.json").is_file() or options.best or options.step is not None:
            saved = find_policy(open_run_folder(source), options.step, best=options.best)
        settings = without_replaced_tasks(saved.config(), overrides) if saved else {"model": source}
        config = load_config(settings, overrides)
        check_chosen(config, options.task)
        from ramet.deploy.chat import chat as talk

        talk(config, options.task, None if "model" in overrides else saved)


def show(options: argparse.Namespace, arguments: list[str]) -> None:
    """Show a group's responses, rewards and advantages.

    It needs no model, and works while the run is going.
    """
    run = open_run_folder(_one_run("show", arguments))
    print_text(
        describe_group(run, options.step, options.problem, wrong=options.wrong, task=options.task)
    )


def _one_run(command: str, arguments: list[str]) -> str:
    if len(arguments) != 1 or arguments[0].startswith("--"):
        extra = next((f", not {word}" for word in arguments if word.startswith("--")), "")
        raise UsageError(f"Give one run folder{extra}. See `ramet {command} --help`.")
    return arguments[0]
