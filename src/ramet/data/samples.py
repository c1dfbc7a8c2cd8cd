"""The columns that `ramet sample` adds to a row, and what training reads from them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ramet.errors import UsageError
from ramet.tasks.cells import as_messages, as_structure
from ramet.types import NEW_SEQUENCE, Message, Problem, Rollout, Row

log = logging.getLogger(__name__)

LISTS = ("responses", "rewards", "verdicts")
"""The columns that have an entry for each response. So does `episodes`, if there are episodes."""
COLUMNS = (*LISTS, "pass_rate", "episodes")
IMITATED = "sampled response"
"""The key of the one response that sft teaches, in a problem's row."""


@dataclass(frozen=True, slots=True)
class SampledResponse:
    """One entry of a row's lists."""

    text: str
    reward: float | None
    verdict: Row
    episode: list[Message] | None = None

    def is_exemplary(self) -> bool:
        """A reward may accept a truncated response, but that would teach stopping midway."""
        return bool(self.verdict.get("correct")) and not self.verdict.get("truncated")


def is_sampled(row: Row) -> bool:
    return all(name in row for name in (*LISTS, "pass_rate"))


def without_samples(row: Row) -> Row:
    """The row as it was before `ramet sample` added to it."""
    return {name: row[name] for name in row if name not in COLUMNS} if is_sampled(row) else row


def sample_columns(row: Row) -> Row:
    """The columns that `ramet sample` has added, as lists even where a table has them as text."""
    names = [name for name in COLUMNS if name in row] if is_sampled(row) else []
    return {name: as_structure(row[name]) for name in names}


def of_rollout(rollout: Rollout) -> SampledResponse:
    verdict, played = rollout.verdict, rollout.trajectory
    details = {
        "correct": verdict.correct,
        "parsed": verdict.parsed,
        "truncated": played.truncated,
        "tokens": len(played.completion.token_ids),
        "failure": "It ran out of time." if rollout.timed_out else rollout.failure,
    }
    reward = rollout.reward if rollout.is_graded() else None
    return SampledResponse(played.response, reward, details, list(played.messages or ()) or None)


def pass_rate_of(responses: Sequence[SampledResponse]) -> float | None:
    """The share that is correct, of those that are known to be right or wrong."""
    known = [r.verdict["correct"] for r in responses if r.verdict.get("correct") is not None]
    return sum(known) / len(known) if known else None


def with_samples(
    row: Row, responses: Sequence[SampledResponse], pass_rate: float | None, *, has_episodes: bool
) -> dict[str, Any]:
    columns = {
        "responses": [response.text for response in responses],
        "rewards": [response.reward for response in responses],
        "pass_rate": pass_rate,
        "verdicts": [response.verdict for response in responses],
    }
    episodes = {"episodes": [response.episode for response in responses]} if has_episodes else {}
    return {**row, **columns, **episodes}


def read_samples(row: Row) -> list[SampledResponse]:
    """The responses of a row that `is_sampled`. Raises ValueError if its lists do not agree."""
    columns = sample_columns(row)
    lists = [columns[name] for name in (*LISTS, "episodes") if name in columns]
    are_lists = all(isinstance(entries, list) for entries in lists)
    if not are_lists or len({*map(len, lists)}) > 1:
        raise ValueError(f"{', '.join(LISTS)} should be lists with an entry for each response")
    responses = [SampledResponse(*entries) for entries in zip(*lists, strict=True)]
    if not all(isinstance(r.text, str) and isinstance(r.verdict, dict) for r in responses):
        raise ValueError("`responses` should list texts, and `verdicts` objects")
    return responses


def to_imitate(problems: Sequence[Problem]) -> list[Problem]:
    """For sft: a sampled problem once for each correct response, and any other as it is."""
    sampled = [problem for problem in problems if is_sampled(problem.row)]
    if not sampled:
        return list(problems)
    taught = {id(problem): [*_imitations(problem)] for problem in sampled}
    counts = [len(taught[id(problem)]) for problem in sampled]
    if not any(counts):
        raise UsageError(
            "sft teaches the sampled responses that are correct and whole, and these rows have "
            "none. Sample again with task.correct or task.threshold, or with another model. To "
            "teach the rows' own solutions, train on the file that was sampled."
        )
    num_responses = sum(len(problem.row["responses"]) for problem in sampled)
    log.info(
        f"sft teaches {sum(counts)} of the {num_responses} sampled responses: those that are "
        f"correct and whole. They answer {len(counts) - counts.count(0)} of {len(counts)} rows."
    )
    return [each for problem in problems for each in taught.get(id(problem), [problem])]


def _imitations(problem: Problem) -> Iterator[Problem]:
    row = without_samples(problem.row)
    try:
        for response in filter(SampledResponse.is_exemplary, read_samples(problem.row)):
            if any(NEW_SEQUENCE in message for message in as_structure(response.episode) or ()):
                log.warning(
                    f"sft cannot imitate an episode of several sequences, as {problem.id} has. "
                    "Those are left out.",
                    extra={"once": "several sequences"},
                )
                continue
            imitated = replace(response, episode=as_messages(response.episode))
            yield replace(problem, row={**row, IMITATED: imitated})
    except (ValueError, TypeError) as error:
        raise UsageError(f"{problem.id}: {error}.") from None
