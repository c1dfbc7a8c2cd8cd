"""Decides, once, which of the values on offer each parameter of a user's function is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from ramet.errors import UsageError, suggestion

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True, slots=True)
class Binding:
    """The names of the values that a function is given, by their place and as keywords."""

    by_place: tuple[str, ...] = ()
    by_name: tuple[str, ...] = ()
    takes_all: bool = False
    """Whether it has `**kwargs` for the other values."""

    @classmethod
    def of_keywords(cls, parameters: Sequence[Parameter]) -> "Binding":
        """For values that are known only at the call, as the columns of a row are."""
        takes_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
        return cls((), tuple(parameter.name for parameter in parameters), takes_all)

    def wants(self, name: str) -> bool:
        return self.takes_all or name in self.by_name or name in self.by_place

    def call(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        keywords = {k: v for k, v in values.items() if self.takes_all or k in self.by_name}
        return function(*(values[name] for name in self.by_place), **keywords)


def bind(
    parameters: Sequence[Parameter], offered: Sequence[str], by_place: Sequence[str], spec: str
) -> Binding:
    """The first parameters get `by_place`, and each of the others the value of its exact name."""
    named = [
        parameter
        for place, parameter in enumerate(parameters)
        if parameter.kind not in VARIADIC
        and (place >= len(by_place) or parameter.kind is Parameter.KEYWORD_ONLY)
    ]
    for parameter in named:
        if parameter.name not in offered and parameter.default is Parameter.empty:
            raise UsageError(
                f"{spec} has the parameter {parameter.name!r}.{suggestion(parameter.name, offered)}"
                f" It can ask for: {', '.join(offered)}."
            )
    return Binding(tuple(by_place), tuple(p.name for p in named if p.name in offered))


def num_places(parameters: Sequence[Parameter], at_most: int) -> int:
    """How many arguments can be passed by their place."""
    kinds = [parameter.kind for parameter in parameters]
    if Parameter.VAR_POSITIONAL in kinds:
        return at_most
    return min(at_most, sum(kind <= Parameter.POSITIONAL_OR_KEYWORD for kind in kinds))
