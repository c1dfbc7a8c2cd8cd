"""A judge behind an OpenAI-compatible endpoint."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import openai

from ramet.config.judge import LOOPBACK, JudgeConfig
from ramet.errors import UsageError, first_line
from ramet.execution.executor import Executor
from ramet.judge.questions import Question
from ramet.judge.rulings import Ruling
from ramet.utils.redact import HIDDEN, hide_credentials

KEY_VARIABLE = "JUDGE_API_KEY"
ACCOUNT_HEADERS = ("OpenAI-Organization", "OpenAI-Project")


class EndpointJudge:
    """Asks in threads, beside generation. The client retries 429s, time-outs and server errors."""

    def __init__(self, config: JudgeConfig, num_processes: int) -> None:
        """That many processes share judge.requests_per_minute."""
        self._config = config
        self._key = _read_key(config)
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError("The judge's key has a character that no key has. Copy it again.")
        rate = config.requests_per_minute
        self._seconds_apart = 60 * num_processes / rate if rate else 0.0
        self._next_turn = 0.0
        self._lock = threading.Lock()
        # The client would send these from the environment to any endpoint.
        account: dict[str, Any] = dict.fromkeys(ACCOUNT_HEADERS, openai.omit)
        self._client = openai.OpenAI(
            default_headers=None if _is_trusted(config.base_url) else account,
            base_url=config.base_url,
            api_key=self._key or "none",
            timeout=config.timeout,
            max_retries=config.retries,
            http_client=openai.DefaultHttpxClient(event_hooks={"request": [self._wait_for_turn]}),
        )
        self._threads = Executor.in_this_process(lambda work: work(), None, config.concurrency)

    def start(self, question: Question, keep: Callable[[Ruling], None]) -> Callable[[], Ruling]:
        """`keep` is given the ruling as soon as there is one."""

        def work() -> Ruling:
            keep(ruling := self._ask(question))
            return ruling

        return self._threads.start(work)

    def close(self) -> None:
        self._threads.close()
        self._client.close()

    def _wait_for_turn(self, request: object) -> None:
        with self._lock:
            turn = max(self._next_turn, time.monotonic())
            self._next_turn = turn + self._seconds_apart
        time.sleep(max(0.0, turn - time.monotonic()))

    def _ask(self, question: Question) -> Ruling:
        messages, cost = [*question.messages], Counter[str]()
        for _ in range(1 + self._config.retries):
            try:
                reply, is_whole = self._complete(messages, cost)
            except (openai.AuthenticationError, openai.NotFoundError) as error:
                raise UsageError(self._refusal(error)) from None
            except openai.APIError as error:
                return Ruling(None, self._without_key(first_line(error))[:500], **cost)
            if is_whole and (scores := question.read(reply)):
                return Ruling(scores, reply, **cost)
            # At temperature 0, the same question would get the same reply.
            earlier = {"role": "assistant", "content": reply or "..."}
            messages = [*question.messages, earlier, question.reminder()]
        fault = "has no readable verdict" if is_whole else "was cut off at judge.max_tokens"
        return Ruling(None, f"Its reply {fault}: {reply[-200:]!r}", **cost)

    def _complete(self, messages: list[Any], cost: Counter[str]) -> tuple[str, bool]:
        """The reply, and whether it has reached its end. The client does not check its form."""
        config = self._config
        try:
            completion = self._client.chat.completions.create(
                model=config.model,
                messages=messages,
                max_completion_tokens=config.max_tokens,
                temperature=openai.omit if config.temperature == "auto" else config.temperature,
                extra_body=config.request,
            )
            cost["calls"] += 1
            for name in ("prompt_tokens", "completion_tokens"):
                cost[name] += int(getattr(completion.usage, name, None) or 0)
            choice = completion.choices[0]
            return self._without_key(choice.message.content or ""), choice.finish_reason != "length"
        except (AttributeError, LookupError, TypeError, ValueError):
            return "", True

    def _refusal(self, error: openai.APIStatusError) -> str:
        config = self._config
        fix = f"Check judge.model, {config.model!r}, and that judge.base_url ends as in /v1."
        if isinstance(error, openai.AuthenticationError):
            variable = KEY_VARIABLE if config.key_variable == "auto" else config.key_variable
            fix = f"Put its key in the environment variable {variable}."
        said = self._without_key(first_line(error))[:300]
        return f"The judge at {config.base_url} refuses ({said}). {fix}"

    def _without_key(self, text: str) -> str:
        """A server may quote the key that it was sent. A word such as EMPTY is no key."""
        return hide_credentials(text.replace(self._key, HIDDEN) if len(self._key) > 7 else text)


def _read_key(config: JudgeConfig) -> str:
    """It is empty if there is none, as for a server of one's own."""
    if config.key_variable != "auto":
        if not (key := os.environ.get(config.key_variable, "").strip()):
            raise UsageError("The variable that judge.key_variable names is not set. Export it.")
        return key
    usual = os.environ.get("OPENAI_API_KEY", "") if _is_trusted(config.base_url) else ""
    return (os.environ.get(KEY_VARIABLE) or usual).strip()


def _is_trusted(base_url: str) -> bool:
    """Whether the endpoint may be sent what the environment holds for OpenAI."""
    is_own = os.environ.get("OPENAI_BASE_URL", "").rstrip("/") == base_url.rstrip("/")
    return is_own or urlsplit(base_url).hostname in ("api.openai.com", *LOOPBACK)
