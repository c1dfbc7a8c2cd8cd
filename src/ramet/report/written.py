"""Which parts of a saved rollout the model wrote itself."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ramet.rewards.records import message_text
from ramet.tasks.cells import content_text
from ramet.types import NEW_SEQUENCE, Message, Row


class Passage(NamedTuple):
    text: str
    is_written: bool
    """By the model, as against a reply prefix, an observation or a label."""


def written_texts(row: Row) -> list[str]:
    """Each of the model's replies, with its thinking and calls, and without the reply prefix."""
    if "messages" in row:
        return [passage.text for passage in passages(row) if passage.is_written]
    return [row["response"].removeprefix(row.get("prefill", ""))]


def passages(row: Row) -> Iterator[Passage]:
    """A response, or an episode from the model's first reply on."""
    prefix = row.get("prefill", "")
    if "messages" not in row:
        yield from _after_prefix(row["response"], prefix)
        return
    replies, separator = _reply_places(row), ""
    for place, message in enumerate(row["messages"]):
        label = separator + "[new sequence]\n" * (NEW_SEQUENCE in message) + f"[{message['role']}] "
        if place in replies:
            yield Passage(label, False)
            yield from _after_prefix(message_text(message), prefix)
            separator = "\n"
        elif separator:
            yield Passage(label + message_text(message), False)


def _reply_places(row: Row) -> set[int]:
    """A prompt can hold worked examples, which are the assistant's messages but were no turn."""
    messages, turns = row["messages"], row["turns"]
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    if len(places) == turns or not any(NEW_SEQUENCE in message for message in messages):
        return set(places[max(0, len(places) - turns) :])
    return {
        place for place in places if not _is_example(messages[place : place + 2], row["prompt"])
    }


def _is_example(exchange: Sequence[Message], prompt: str) -> bool:
    """Where an agent began anew: whether the first prompt has this message and what follows it."""
    if len(exchange) < 2 or NEW_SEQUENCE in exchange[1]:
        return False
    texts = [content_text(message["content"]).strip() for message in exchange]
    return bool(texts[1]) and all(text in prompt for text in texts)


def _after_prefix(reply: str, prefix: str) -> Iterator[Passage]:
    if prefix and reply.startswith(prefix):
        yield Passage(prefix, False)
    yield Passage(reply.removeprefix(prefix), True)
