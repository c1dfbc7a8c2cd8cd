"""Rollouts as the plain dicts that are saved, and that callbacks and plug-ins are given."""

from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile
from typing import Any

from ramet.pictures import Picture, map_pictures, pictures_of, problem_pictures
from ramet.tasks.cells import content_text, thinking_of
from ramet.types import NEW_SEQUENCE, Group, Message, Rollout, Row, Update
from ramet.utils.redact import hide_credentials

PICTURES = "pictures"


def verdict_row(rollout: Rollout) -> dict[str, Any]:
    """Keys are hidden in what the user's code wrote. A model's text is saved as it is."""
    verdict = rollout.verdict
    return {
        "correct": None if verdict.correct is None else bool(verdict.correct),
        "parsed": None if verdict.parsed is None else bool(verdict.parsed),
        "answer": None if verdict.answer is None else str(verdict.answer),
        "rewards": dict(verdict.rewards),
        "reward": rollout.reward,
        "feedback": verdict.feedback and hide_credentials(str(verdict.feedback)),
        "timed_out": rollout.timed_out,
        **({} if rollout.failure is None else {"failure": hide_credentials(rollout.failure)}),
    }


def rollout_rows(groups: Sequence[Group], update: Update | None = None) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(groups):
        problem = group.request.problem
        for sample, rollout in enumerate(group.rollouts):
            teacher, taught, played = rollout.teacher_prompt, {}, rollout.trajectory
            by_turn = update and update.turn_advantages
            episode = {"messages": [*(played.messages or ())], "turns": len(played.turns)}
            if pictures := [*map(picture_file, shown_pictures(group, rollout))]:
                episode = map_pictures(picture_file, episode)
            if teacher is not None and update and update.teacher_gaps:
                gap = update.teacher_gaps[index][sample]
                taught = {"teacher_prompt": hide_credentials(teacher.text), "teacher_gap": gap}
            yield {
                "problem": problem.id,
                **({"key": key} if (key := problem.key) else {}),
                "group": index,
                "task": problem.origin or problem.kind.rpartition("/")[2],
                "category": problem.category,
                "family": group.request.family,
                "prompt": group.prompt.text,
                **({"pictures": pictures} if pictures else {}),
                "prefill": group.prompt.prefill,
                "response": rollout.response,
                "ground_truth": group.gold,
                "tokens": len(rollout.completion.token_ids),
                "truncated": rollout.completion.truncated,
                **verdict_row(rollout),
                "signature": rollout.signature,
                **({} if rollout.solution is None else {"solution": rollout.solution}),
                "masked": rollout.masked,
                "advantage": update and update.advantages[index][sample],
                "abs_advantage": update and update.abs_advantages[index][sample],
                "turn_rewards": rollout.turn_rewards(),
                "turn_advantages": by_turn and by_turn[index][sample],
                **taught,
                **({} if played.messages is None else episode),
            }


def shown_pictures(group: Group, rollout: Rollout) -> list[Picture]:
    if (messages := rollout.trajectory.messages) is None:
        return problem_pictures(group.request.problem)
    return pictures_of(messages)


def picture_file(picture: Picture) -> str:
    """Where a run's folder has a small copy of it."""
    return f"{PICTURES}/{picture.digest}.webp"


def message_text(message: Message, shown: Callable[[str], str] = str) -> str:
    """With its thinking and calls. `shown` gives the part of a reply's text to keep."""
    text = content_text(message["content"])
    if thought := thinking_of(message):
        text = f"<think>\n{thought}\n</think>\n\n{text}"
    if message["role"] == "assistant":
        text = shown(text).strip()
    calls = [call["function"] for call in message.get("tool_calls", ())]
    written = (f"{call['name']}({content_text(call['arguments'])})" for call in calls)
    return "\n".join(filter(None, [text, *written]))


def transcript(messages: Sequence[Message], shown: Callable[[str], str] = str) -> str:
    """A conversation from the model's first reply on."""
    replies = dropwhile(lambda message: message["role"] != "assistant", messages)
    lines = (
        "[new sequence]\n" * (NEW_SEQUENCE in m) + f"[{m['role']}] {message_text(m, shown)}"
        for m in replies
    )
    return "\n".join(lines)


def shown_response(row: Row) -> str:
    """A saved rollout's response or, for an episode, its transcript."""
    return transcript(row["messages"]) if "messages" in row else str(row["response"])
