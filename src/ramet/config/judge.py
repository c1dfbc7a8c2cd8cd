"""The settings of the judge."""

import os
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ramet.config.fields import (
    FREE,
    PATH,
    Auto,
    Count,
    Length,
    NonNegative,
    OneOrMore,
    Plain,
    Positive,
    Section,
    Whole,
    path_as_text,
)

JUDGE = "judge"
"""Its name in task.reward, and that of its reward."""
LOCAL = "local"
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class JudgeConfig(Section):
    """The language model that grades the tasks whose task.reward names `judge`."""

    model: Annotated[str, BeforeValidator(path_as_text), PATH] = ""
    """Its name at the endpoint or, for a local judge, a Hub name or a folder."""
    base_url: Annotated[str, Field(pattern=r"^(local|https?://[^\s/]+\S*)?$"), FREE] = ""
    """An OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1, or `local` to run the model
    in this process. It may be left out only if judge.model is a folder."""
    key_variable: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$"), FREE] = "auto"
    """The environment variable that holds the endpoint's key. auto: JUDGE_API_KEY, or else
    OPENAI_API_KEY if the endpoint is OpenAI's, is on this machine or is OPENAI_BASE_URL."""
    mode: Literal["auto", "rubric", "reference", "rank"] = "auto"
    """rubric scores each response. reference says whether it gives the row's answer. rank compares
    the responses of a group by the rubric. auto: rubric if there is one, and else reference."""
    rubric: str = ""
    """What a good response is, with {column} for a row's values, or the name of a column. A row's
    column `rubric` is added to it."""
    scale: Annotated[list[Whole], OneOrMore, Field(min_length=2, max_length=2)] = [0, 10]
    """The lowest and the highest score, which become the rewards 0 and 1."""
    temperature: NonNegative | Auto = 0.0
    """The endpoint's sampling temperature. auto sends none, as reasoning models require. A local
    judge is greedy."""
    max_tokens: Length = 1024
    """The longest reply of the judge, in tokens, with any thinking."""
    request: dict[str, Plain] = {}
    """Further fields of each request, such as reasoning_effort = "low"."""
    concurrency: Annotated[Count, FREE] = 16
    """The most calls at a time in each process. For a local judge, the size of a batch."""
    requests_per_minute: Annotated[NonNegative, FREE] = 0.0
    """The most calls a minute, with retries, over all of a run's processes. 0 is no limit."""
    timeout: Annotated[Positive, FREE] = 120.0
    """Seconds to wait for one call."""
    retries: Annotated[Whole, FREE] = 5
    """How often to call again after a 429, a server's error, a time-out or an unreadable reply."""

    def is_local(self) -> bool:
        return self.base_url == LOCAL or (not self.base_url and os.path.isdir(self.model))

    @model_validator(mode="after")
    def _scale_rises(self) -> Self:
        if self.scale[0] >= self.scale[1]:
            raise ValueError("judge.scale is the lowest score and then a higher one, as in [1, 5].")
        return self
