"""Settings as command-line flags: `--section.key VALUE`."""

import inspect
import json
import os
import re
import textwrap
import tomllib
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import tomli_w
from pydantic.fields import FieldInfo

from ramet.config import Config
from ramet.config.load import (
    FIELDS,
    MIXED_FIELDS,
    STUDIES,
    describe,
    field_of,
    general_key,
    load_config,
    recipe_names,
    split_key,
    task_key,
)
from ramet.config.task import MixedTaskConfig
from ramet.errors import UsageError

WIDTH = 100


def parse_flags(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The arguments that belong to no flag, and the flags as overrides for `load_config`."""
    positional: list[str] = []
    texts: dict[str, list[str]] = {}
    waiting = list(reversed(arguments))
    while waiting:
        argument = waiting.pop()
        if not argument.startswith("--"):
            positional.append(argument)
            continue
        name, equals, text = argument[2:].partition("=")
        key, entry = split_key(name)
        if not equals and (not waiting or waiting[-1].startswith("--")):
            raise UsageError(f"{argument} needs a value: {argument} VALUE.")
        given = texts.setdefault(key if entry is None else f"{key}.{entry}", [])
        given.append(text if equals else waiting.pop())
        while entry is None and _takes_several(key) and waiting and _is_item(key, waiting[-1]):
            given.append(waiting.pop())
    return positional, {key: _value(key, given) for key, given in texts.items()}


def parse_config(arguments: Sequence[str]) -> Config:
    """The settings of a recipe or file, if one is given, with the flags on top."""
    positional, overrides = parse_flags(arguments)
    return load_config(at_most_one(positional), overrides)


def at_most_one(positional: list[str]) -> str | None:
    if len(positional) > 1:
        raise UsageError(
            f"{positional[1]!r} belongs to no flag. Write a setting as --section.key VALUE, "
            "and quote a value that has spaces."
        )
    return positional[0] if positional else None


def _is_item(key: str, argument: str) -> bool:
    """Whether an argument goes on with a list, rather than being a flag, a recipe or a run."""
    is_source = argument.endswith(".toml") or os.path.isfile(os.path.join(argument, "run.json"))
    is_recipe = argument in recipe_names()
    if is_recipe and general_key(key) in ("eval.sets", "task.data_source"):  # gsm8k is the task.
        is_recipe = load_config(argument).task.name != argument
    is_study = argument in recipe_names(STUDIES)
    return not (argument.startswith("--") or is_source or is_recipe or is_study)


def _takes_several(key: str) -> bool:
    """Whether the setting is a list or a table."""
    field = field_of(key)
    return field is not None and re.search(r"(list|dict)\[", str(field.annotation)) is not None


def _value(key: str, texts: list[str]) -> Any:
    """What the texts after a flag mean, by the type of its setting."""
    field, setting, last = field_of(key), general_key(key), texts[-1]
    is_entry = setting.startswith(("task.columns.", "eval.sets.", "prompting.families."))
    if is_entry or (field and field.annotation is str):
        return last
    if setting in ("task.train", "task.data_source"):  # A name may have a comma, or be a number.
        return texts
    if setting == "eval.sets" and "{" not in last and "[" not in last:
        return texts
    if setting == "prompting.families" and all(re.match(r"[^\s{=]+=", text) for text in texts):
        return dict(text.split("=", 1) for text in texts)  # A sentence may have commas.
    if field and isinstance(field.default, dict):
        pairs = [pair.partition("=") for text in texts for pair in text.split(",")]
        if "{" in last or not all(equals for _, equals, _ in pairs):
            return _literal(last)
        return {name.strip(): _literal(value.strip()) for name, _, value in pairs}
    if not _takes_several(key) or texts == ["auto"]:
        return _literal(last)
    values: list[Any] = []
    for text in texts:
        whole = _literal(text)
        values += whole if isinstance(whole, list) else map(_literal, text.split(","))
    return values


def _literal(text: str) -> Any:
    """A value written in TOML or JSON, or as Python writes a bool or a float; else the text."""
    if text in ("True", "False"):
        return text == "True"
    for parse in (lambda source: tomllib.loads(f"v = {source}")["v"], json.loads, float):
        try:
            return parse(text)
        except (ValueError, RecursionError):
            continue
    return text


def format_value(value: Any) -> str:
    """A default as it is written in TOML."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()


def section_summary(name: str) -> str:
    section: Any = Config()
    for part in filter(None, name.split(".")):
        section = getattr(section, part)
    return (inspect.getdoc(section) or "").partition("\n")[0]


def flags_help() -> str:
    sections: dict[str, list[str]] = {}
    for key, field in FIELDS.items():
        section = key.rpartition(".")[0]
        title = f"{section or 'run'}: {section_summary(section)}"
        fields = {key: field}
        if key == "tasks":
            title = f"tasks.NAME: {MixedTaskConfig.__doc__}"
            fields = {task_key("NAME", k): f for k, f in MIXED_FIELDS.items() if k not in FIELDS}
        sections.setdefault(title, []).extend(starmap(_flag_help, fields.items()))
    return "".join(f"\n{title}\n{''.join(flags)}" for title, flags in sections.items())


def _flag_help(key: str, field: FieldInfo) -> str:
    text = textwrap.indent(textwrap.fill(describe(field), WIDTH - 6), " " * 6)
    return f"  --{key.replace('_', '-')} (default: {format_value(field.default)})\n{text}\n"


def one_run(arguments: list[str]) -> str:
    if len(arguments) != 1 or arguments[0].startswith("--"):
        raise UsageError(f"Give one run folder, and not {arguments}. --help lists the options.")
    return arguments[0]
