"""The values of rollout.engine, with all that is known of an engine outside `ramet.inference`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EngineSpec:
    package: str = ""
    """The optional package that it needs, which is also the name of ramet's extra."""
    is_external: bool = False
    """Whether it runs its own implementation of the model in place of the policy. It then holds a
    copy of every weight and a cache of a fixed size, and rounds differently from the learner."""


ENGINES = {
    "auto": EngineSpec(),
    "native": EngineSpec(),
    "transformers": EngineSpec(),
    "vllm": EngineSpec(package="vllm", is_external=True),
}
