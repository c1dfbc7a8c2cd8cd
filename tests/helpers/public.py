"""Everything that a user's program may rely on, as one fact a line.

To record an addition, run this in tests/:  python -m helpers.public > compat/public.txt
"""

import dataclasses
import inspect
import io
import json
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path

from pydantic import BaseModel

import ramet
import ramet.trl
from ramet.cli.main import COMMANDS, main

REFERENCE_RUNS = Path(__file__).parents[1] / "compat" / "reference_runs"
RECIPES = Path(ramet.__file__).parent / "recipes"


def signature_facts(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {place}"
        default = "required" if parameter.default is parameter.empty else f"= {parameter.default!r}"
        yield f"argument {name}({parameter.name}): {position}, {default}"


def class_facts(name, kind):
    if issubclass(kind, BaseModel):
        return
    if issubclass(kind, Exception):
        yield f"exception {name}: {kind.__base__.__name__}"
        return
    yield from signature_facts(name, kind)
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for member in sorted({*fields, *dir(kind)} - {"traits"}):
        if member.startswith("_"):
            continue
        abstract = member in getattr(kind, "__abstractmethods__", ())
        yield f"{'abstract' if abstract else 'member'} {name}.{member}"
        if inspect.isfunction(getattr(kind, member, None)):
            yield from signature_facts(f"{name}.{member}", getattr(kind, member))


def public_names():
    own = {name: getattr(ramet, name) for name in ramet.__all__}
    return own | {f"trl.{name}": getattr(ramet.trl, name) for name in ramet.trl.__all__}


def python_facts():
    for name, value in public_names().items():
        yield f"name {name}"
        yield from (class_facts if inspect.isclass(value) else signature_facts)(name, value)


def setting_facts(section=ramet.Config, prefix=""):
    schema = section.model_json_schema()["properties"]
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from setting_facts(type(field.default), f"{prefix}{name}.")
            continue
        yield f"setting {prefix}{name} = {json.dumps(field.default)}"
        for option in schema[name].get("anyOf", [schema[name]]):
            for choice in option.get("enum") or [option.get("const", f"<{option['type']}>")]:
                yield f"value {prefix}{name}: {choice}"


def help_text(*arguments):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        main([*arguments, "--help"])
    return output.getvalue()


def command_facts():
    """The settings that a command lists are left to `setting_facts`."""
    for command in COMMANDS:
        text = help_text(command)
        assert f"ramet {command}" in text
        yield f"command {command}"
        own = re.sub(r"(?s)\nrun: The settings of a run.*", "", text)
        flags = set(re.findall(r"(?m)(?:^  |\[)(--[a-z-]+)(?![\w.-])", own)) - {"--help", "--out"}
        yield from (f"flag {command} {flag}" for flag in flags)
    for path in RECIPES.rglob("*.toml"):
        yield f"recipe {path.relative_to(RECIPES).with_suffix('').as_posix()}"


def metric_facts():
    """test_reference_runs.py shows that today's code logs just these keys for those runs."""
    for path in REFERENCE_RUNS.glob("*.jsonl"):
        for line in path.read_text().splitlines():
            for key in json.loads(line):
                key = re.sub(r"\b(category|family|curriculum|prompting)/[^/]+/", r"\1/NAME/", key)
                yield "metric " + re.sub(r"@\d+", "@K", key)


def public_facts():
    return sorted({*python_facts(), *setting_facts(), *command_facts(), *metric_facts()})


if __name__ == "__main__":
    print("\n".join(public_facts()))
