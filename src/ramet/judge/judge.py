"""Turns responses into questions for the judge, and its rulings into verdicts."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from ramet.config.judge import JUDGE, LOCAL, JudgeConfig
from ramet.errors import UsageError
from ramet.judge.questions import Case, Question, by_reference, by_rubric
from ramet.judge.rulings import Ruling, Rulings
from ramet.tasks.prompts import fill, template_columns
from ramet.types import Metrics, Row, Verdict

log = logging.getLogger(__name__)

IDENTITY = {"model", "base_url", "temperature", "max_tokens", "request"}
"""The settings that a ruling depends on, beside its question."""


class Backend(Protocol):
    def start(self, question: Question, keep: Callable[[Ruling], None]) -> Callable[[], Ruling]: ...

    def close(self) -> None: ...


class Judge:
    """One for all the tasks of a process, which thus share its cache and its limits."""

    def __init__(
        self, config: JudgeConfig, device: str, *, trusted: bool = False, num_processes: int = 1
    ) -> None:
        self.config = config
        self.rulings = Rulings()
        self._unanswered: dict[str, Callable[[], Ruling]] = {}
        self._backend: Backend
        if not (config.model and (config.base_url or config.is_local())):
            raise UsageError(
                "task.reward has a judge, and none is named, so nothing has been sent anywhere. "
                "Give judge.model, and in judge.base_url an OpenAI-compatible endpoint, or "
                f"`{LOCAL}` to run a model from the Hub here."
            )
        if config.is_local():
            from ramet.judge.local import LocalJudge

            self._backend = LocalJudge(config, device, trusted=trusted)
        else:
            from ramet.judge.endpoint import EndpointJudge

            self._backend = EndpointJudge(config, num_processes)

    def case(self, task: str, row: Row, gold: object) -> Case:
        """Raises ValueError if the row gives the judge nothing to go by."""
        case, mode = Case(task, self._rubric(row), _cell_text(gold)), self.config.mode
        if mode in ("rubric", "rank") and not case.rubric:
            raise ValueError("it has no rubric. Give judge.rubric, or a column `rubric`")
        if not case.reference and (mode == "reference" or not case.rubric):
            other = "" if mode == "reference" else ", a column `rubric` or judge.rubric"
            raise ValueError(f"it has no answer to compare with. Give a column `answer`{other}")
        return case

    def start(
        self, case: Case, responses: Sequence[str], *, is_evaluation: bool
    ) -> Callable[[], list[Verdict]]:
        """An evaluation scores each response by itself, since ranks always have the same mean."""
        if self.config.mode == "rank" and not is_evaluation:
            return self._start_ranking(case, responses)
        if is_compared := self.config.mode == "reference" or not case.rubric:
            questions = [by_reference(case, response) for response in responses]
        else:
            questions = [by_rubric(case, [response], self.config.scale) for response in responses]
        waits = [*map(self._ask, questions)]
        return lambda: [_verdict(wait(), says_correct=is_compared) for wait in waits]

    def try_out(self) -> None:
        """Refuses, before any long work, an endpoint that gives no verdict on the simplest case."""
        if self.config.is_local():
            return
        ruling = self._ask(by_reference(Case("What is 1 + 1?", "", "2"), "It is 2."))()
        if ruling.scores is None:
            raise UsageError(
                f"The judge at {self.config.base_url} gives no verdict. {ruling.reasons} Check "
                "that it is running, and the settings in [judge]."
            )

    def metrics(self) -> Metrics:
        """What the run has spent so far."""
        return {f"{JUDGE}/{name}": count for name, count in self.rulings.total_cost().items()}

    def close(self) -> None:
        self._backend.close()
        if (cost := self.rulings.own_cost)["calls"] > 1:
            log.info(
                f"The judge has answered {cost['calls']:,} calls, for which it read "
                f"{cost['prompt_tokens']:,} tokens and wrote {cost['completion_tokens']:,}."
            )

    def _rubric(self, row: Row) -> str:
        general = self.config.rubric.strip()
        if general in row:
            return _cell_text(row[general])
        named = [general] if len(general.split()) == 1 and general.isascii() else []
        for name in template_columns(general) or named:
            if name not in row:
                raise ValueError(
                    f"judge.rubric names {name!r}, and its columns are: {', '.join(row)}. Name one "
                    "of those, or write the rubric as a sentence"
                )
        own = "" if "rubric" in template_columns(general) else _cell_text(row.get("rubric"))
        return "\n\n".join(filter(None, [fill(general, row), own]))

    def _start_ranking(self, case: Case, responses: Sequence[str]) -> Callable[[], list[Verdict]]:
        """The judge sees the group in one order and in its reverse.

        A response beats another only if it does so both times, so a liking for a place gives ties.
        Its reward is its share of wins, in which a tie is half of one.
        """
        order = sorted(set(responses), key=_digest)
        orders = [order, order[::-1]] if len(order) > 1 else []
        waits = [self._ask(by_rubric(case, shown, self.config.scale)) for shown in orders]

        def finish() -> list[Verdict]:
            rulings, rounds = [wait() for wait in waits], []
            for shown, ruling in zip(orders, rulings, strict=True):
                if ruling.scores is None:
                    return [_verdict(ruling)] * len(responses)
                rounds.append(dict(zip(shown, ruling.scores, strict=True)))

            def beats(one: str, other: str) -> bool:
                return one != other and all(scores[one] > scores[other] for scores in rounds)

            verdicts = []
            for response in responses:
                lead = sum(beats(response, other) - beats(other, response) for other in responses)
                share = 0.5 + lead / (2 * max(1, len(responses) - 1))
                remarks = (
                    f"As R{shown.index(response) + 1}: {ruling.reasons}"
                    for shown, ruling in zip(orders, rulings, strict=True)
                )
                verdicts.append(Verdict({JUDGE: share}, None, feedback="\n".join(remarks) or None))
            return verdicts

        return finish

    def _ask(self, question: Question) -> Callable[[], Ruling]:
        """A question is paid for once, even if it comes again before its answer."""
        key = _digest([self.config.model_dump(include=IDENTITY), question.messages])
        if ruling := self.rulings.get(key):
            return lambda: ruling
        if key not in self._unanswered:
            self._unanswered[key] = self._backend.start(question, partial(self.rulings.add, key))
        answer = self._unanswered[key]

        def wait() -> Ruling:
            try:
                return answer()
            finally:
                self._unanswered.pop(key, None)

        return wait


def _verdict(ruling: Ruling, *, says_correct: bool = False) -> Verdict:
    """A failure of the judge is not the response's fault, so its reward is missing."""
    if ruling.scores is None:
        log.warning(
            f"The judge has given no verdict. {ruling.reasons}\nSuch a response has no advantage "
            "from it, and is left out of its scores.",
            extra={"once": "no verdict"},
        )
        return Verdict({JUDGE: None}, None)
    [score] = ruling.scores
    return Verdict({JUDGE: score}, score == 1 if says_correct else None, feedback=ruling.reasons)


def _cell_text(cell: object) -> str:
    if isinstance(cell, list):
        return "\n".join(f"- {_cell_text(item)}" for item in cell)
    if isinstance(cell, dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else str(cell).strip()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
