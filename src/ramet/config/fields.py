"""The kinds of value that settings have, and what all sections share."""

import enum
import os
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ramet.config.limits import RESPONSE_TOKENS


class Role(enum.Enum):
    """What the rest of ramet must know about a setting. A section's roles hold for all its keys."""

    CODE = enum.auto()
    """It can name a user's code, as file.py:name."""
    PATH = enum.auto()
    """It can name a file or a folder to read."""
    FREE = enum.auto()
    """A resume may change it: it says how long and where a run lasts, not what a step does."""
    RL = enum.auto()
    """The warm start does not depend on it, so runs that differ in it can share one."""
    ANY_TASK = enum.auto()
    """It also holds for a built-in task that is evaluated beside the run's own."""


CODE, PATH, FREE, RL, ANY_TASK = Role


def path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def is_plain_word(name: str) -> bool:
    """Whether it can be a part of a metric's name, and a folder's."""
    return re.fullmatch(r"[A-Za-z0-9][\w-]*", name) is not None


def _as_whole(value: object) -> object:
    """1e3 is 1000."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_list(value: object) -> object:
    return list(value) if isinstance(value, list | tuple) else [value]


Auto = Literal["auto"]
Location = Annotated[str, BeforeValidator(path_as_text), Field(min_length=1)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_as_whole)]
Length = Annotated[int, Field(ge=1, le=RESPONSE_TOKENS), BeforeValidator(_as_whole)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_as_whole)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Proportion = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Plain = bool | int | float | str | list[Any] | dict[str, Any]
OneOrMore = BeforeValidator(_as_list)


class Section(BaseModel):
    """A frozen table of settings, in which an unknown key is an error."""

    # The docstring under each setting is its text in `--help` and in docs/settings.md.
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
