"""Turns the Python objects that `train` and `evaluate` are given into settings that name them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.config.load import CODE, Source, flatten, general_key, load_config
from ramet.data.tables import check_table
from ramet.errors import UsageError
from ramet.execution.objects import DATA, PREFIX, is_data, providing
from ramet.runs.lineage import keys_in_memory, write_model_lineage

SETTINGS = {
    "model": "model",
    "tokenizer": "tokenizer",
    "train_dataset": "task.train",
    "eval_dataset": "task.eval",
    "reward_funcs": "task.reward",
    "task": "task.name",
    "environment": "task.environment",
    "agent": "task.agent",
    "tools": "task.tools",
    "sampler": "curriculum.sampler",
    "advantage": "algorithm.advantage",
    "loss": "algorithm.loss",
}
"""The setting that each keyword argument stands for."""
MODELS = "_models"
"""Beside the run folder, this holds the models and tokenizers that were given in memory."""


def as_overrides(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments of `train` as settings. Each of its `tasks` may use the same keywords."""
    given = {name: value for name, value in arguments.items() if value is not None}
    tasks = given.pop("tasks", {})
    if unknown := given.keys() - SETTINGS.keys():
        raise UsageError(f"{min(unknown)} cannot be given here. These can: {', '.join(SETTINGS)}.")
    values = {SETTINGS[name]: value for name, value in given.items()}
    if not isinstance(tasks, Mapping) or not all(isinstance(t, Mapping) for t in tasks.values()):
        raise UsageError('Give tasks as {"NAME": {"train_dataset": rows, "weight": 2}, ...}.')
    for name, table in tasks.items():
        keys = (SETTINGS.get(key, key).removeprefix("task.") for key in table)
        values |= flatten({"tasks": {name: dict(zip(keys, table.values(), strict=True))}})
    return values


def name_objects(source: Source, overrides: Mapping[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The settings as plain data, and the objects that they now name.

    A model or a tokenizer in memory is named by its files, which are written if need be.
    """
    values = flatten(overrides)
    if isinstance(source, Mapping):
        values = flatten(source) | values
        source = None
    objects: dict[str, Any] = {}
    for key, value in [*values.items()]:
        if (setting := general_key(key)) in ("task.reward", "task.tools"):
            listed = value if isinstance(value, list | tuple) else [value]
            values[key] = [_name_code(item, objects) for item in listed]
        elif setting in CODE:
            values[key] = _name_code(value, objects)
        elif setting in DATA and not _are_names(value):
            task = key.split(".")[1] + "." if key != setting else ""
            values[key] = DATA[setting].replace(PREFIX, PREFIX + task)
            check_table(value, values[key].removeprefix(PREFIX))
            objects[values[key]] = value
    loaded = {
        key: values.pop(key) for key in ("model", "tokenizer") if not _is_name(values.get(key, ""))
    }
    config = load_config(source, values)
    return load_config(config, _locate(config, **loaded)), objects


@contextmanager
def using_objects(source: Source, overrides: Mapping[str, Any]) -> Iterator[Config]:
    """The settings, for as long as the objects that they name can be looked up."""
    config, objects = name_objects(source, overrides)
    model = overrides.get("model", source.get("model", "") if isinstance(source, Mapping) else "")
    with ExitStack() as stack:
        if not _is_name(model):
            from ramet.models.saving import off_the_gpu

            stack.enter_context(off_the_gpu(model))
        stack.enter_context(providing(objects))
        yield config


def object_name(value: Any) -> str:
    """A function's own name, a model's, or else that of the object's class."""
    while hasattr(value, "func"):
        value = value.func
    model = getattr(value, "name_or_path", None)
    name = Path(model).name if model else getattr(value, "__name__", type(value).__name__)
    return str(name).strip("<>").replace(":", "_")


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _are_names(value: Any) -> bool:
    """Whether it is one or more paths or Hub names, as opposed to rows."""
    return all(map(_is_name, value if isinstance(value, list | tuple) and value else [value]))


def _name_code(value: Any, objects: dict[str, Any]) -> str:
    """Two of one name, such as lambdas, are told apart by a number."""
    if _is_name(value):
        return str(os.fspath(value))
    name = PREFIX + object_name(value)
    numbered = (name if number == 1 else f"{name}_{number}" for number in count(1))
    spec = next(spec for spec in numbered if spec not in objects and not is_data(spec))
    objects[spec] = value
    return spec


def _locate(config: Config, model: Any = None, tokenizer: Any = None) -> dict[str, str]:
    if model is None and tokenizer is None:
        return {}
    from ramet.models.saving import locate_model, locate_tokenizer

    for name, value in (("model", model), ("tokenizer", tokenizer)):
        if value is not None and not hasattr(value, "save_pretrained"):
            raise UsageError(
                f"{name} is a {type(value).__name__}. Give one from transformers, or its name."
            )
    runs = Path("runs") if config.out == "auto" else Path(config.out).expanduser().absolute().parent
    locations = {}
    if tokenizer is not None:
        locations["tokenizer"] = locate_tokenizer(tokenizer, runs / MODELS)
    if model is None:
        return locations
    lacks_tokenizer = tokenizer is None and config.tokenizer == "auto"
    if lacks_tokenizer and not model.name_or_path:
        raise UsageError("The model was not loaded from files. Give its tokenizer too.")
    locations["model"] = locate_model(model, runs / MODELS)
    if locations["model"] != model.name_or_path:  # It is stored as a copy.
        write_model_lineage(Path(locations["model"]), keys_in_memory(model), None)
        if lacks_tokenizer:
            locations["tokenizer"] = model.name_or_path
    return locations
