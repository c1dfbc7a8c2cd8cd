"""An OpenEnv server as an environment. Only its WebSocket keeps an episode's state."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any
from urllib.request import urlopen

from ramet.environments.base import Environment, Step
from ramet.errors import UsageError, first_line, require
from ramet.tasks.cells import content_text
from ramet.tasks.parsing import after_thinking

PREFIX = "openenv:"
CONNECT_SECONDS = 20.0
ASK_FOR_JSON = "Reply with one JSON object that fits this schema:\n{schema}"


class FullError(RuntimeError):
    """The server has as many sessions as it allows."""


class Session:
    def __init__(self, url: str) -> None:
        from websockets.sync.client import connect

        address = f"ws{url.removeprefix('http')}/ws"
        self._open = ExitStack()
        link = connect(address, open_timeout=CONNECT_SECONDS, max_size=2**26, proxy=None)
        self._socket = self._open.enter_context(link)

    def ask(self, kind: str, **data: Any) -> tuple[str, dict[str, Any]]:
        """The type of the answer, which may be `error`, and its data."""
        from websockets.exceptions import ConnectionClosed

        with suppress(ConnectionClosed):  # A full server has said so, and has hung up.
            self._socket.send(json.dumps({"type": kind, **data}, default=str))
        answer = json.loads(self._socket.recv())
        if answer["data"].get("code") == "CAPACITY_REACHED":
            self.close()
            raise FullError("the server has no session free")
        return answer["type"], answer["data"]

    def close(self) -> None:
        self._open.close()


def load_server(spec: str) -> Callable[..., Environment]:
    require("openenv", spec, "websockets")
    url = spec.removeprefix(PREFIX).rstrip("/")
    try:
        if not url.startswith(("http://", "https://")):
            raise ValueError("that is no http or https address")
        with urlopen(f"{url}/schema", timeout=CONNECT_SECONDS) as response:
            schema = dict(json.load(response)["action"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"No OpenEnv server answers at {url} ({first_line(error)}). Start it, and name it as "
            f"{PREFIX}http://127.0.0.1:8000."
        ) from None
    schema["properties"] = {
        k: v for k, v in schema.get("properties", {}).items() if k != "metadata"
    }
    return partial(OpenEnv, url, schema)


def count_sessions(spec: str, at_most: int) -> int:
    """How many episodes the server plays at a time. By default that is only one."""
    url = spec.removeprefix(PREFIX).rstrip("/")
    with ExitStack() as sessions:
        for count in range(at_most):
            try:
                sessions.enter_context(closing(Session(url))).ask("state")
            except FullError:
                return max(count, 1)
    return at_most


class OpenEnv(Environment):
    """If an action needs just one text, the reply is that. Otherwise the model writes JSON."""

    def __init__(
        self,
        url: str,
        schema: dict[str, Any],
        /,
        instruction: str = "",
        observation: str = "",
    ) -> None:
        """`instruction` opens each episode, and `observation` is the only field to show."""
        self._url, self._schema = url, schema
        self._instruction, self._shown_field = instruction, observation
        required = schema.get("required") or [*schema["properties"]]
        is_text = len(required) == 1 and schema["properties"][required[0]].get("type") == "string"
        self._text_field = required[0] if is_text else ""
        self._session: Session | None = None

    def reset(self, problem: dict[str, Any], seed: int) -> str:
        """A session that has just been closed may not be free yet."""
        deadline, given = time.monotonic() + CONNECT_SECONDS, {**problem, "seed": seed}
        while True:
            try:
                self._session = Session(self._url)
                observation = self._read(*self._session.ask("reset", data=given)).observation
                break
            except FullError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        form = "" if self._text_field else ASK_FOR_JSON.format(schema=json.dumps(self._schema))
        return "\n\n".join(filter(None, [self._instruction, form, observation]))

    def step(self, reply: str) -> Step:
        """An action that is not valid costs the model a turn, in which it is told why."""
        assert self._session is not None
        text = after_thinking(reply).strip()
        try:
            enclosed = text[text.find("{") : text.rfind("}") + 1]
            action = {self._text_field: text} if self._text_field else dict(json.loads(enclosed))
        except (ValueError, RecursionError):
            return Step("That is not a JSON object.")
        kind, data = self._session.ask("step", data=action)
        if kind == "error" and data.get("code") == "VALIDATION_ERROR":
            return Step(f"That action is not valid: {content_text(data.get('errors'))}")
        return self._read(kind, data)

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _read(self, kind: str, data: dict[str, Any]) -> Step:
        """An observation's `metadata` is not shown, since it may hold the answer."""
        if kind == "error":
            raise RuntimeError(f"the server says: {data.get('message')}")
        fields = {name: value for name, value in data["observation"].items() if name != "metadata"}
        shown = fields[self._shown_field] if self._shown_field else fields
        if not self._shown_field and len(fields) == 1:
            [shown] = fields.values()
        return Step(content_text(shown), data.get("reward") or 0.0, bool(data.get("done")))
