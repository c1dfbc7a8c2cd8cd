"""Responses that were saved in a file, as rollouts. No model is needed."""

import logging
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace

from ramet.config import Config
from ramet.data.categories import named_category
from ramet.data.columns import known_names
from ramet.data.files import Rows
from ramet.data.problems import Reader, is_saved_rollout
from ramet.data.sources import Part, open_source
from ramet.errors import UsageError
from ramet.grading.grader import Attempt, Grader
from ramet.grading.signatures import Signatures
from ramet.grading.totals import finite
from ramet.records import Completion, Draw, Group, Problem, Prompt, Rollout, Stream, Verdict
from ramet.runtime.checks import check_category_column
from ramet.runtime.plan import opened_tasks
from ramet.tasks.cells import as_structure
from ramet.tasks.registry import Tasks

log = logging.getLogger(__name__)

ID_COLUMNS = ("problem_id", "unique_id", "uid", "id", "problem")
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def response_parts(location: str, flag: str) -> list[Part]:
    """A row with a list of `responses` stands for one row each."""
    source = open_source(location, None, flag)
    return [replace(part, rows=_Spread(part)) for part in (*source.parts, *source.test)]


def graded(config: Config, tasks: Tasks, parts: list[Part]) -> Iterator[tuple[Problem, Rollout]]:
    """A verdict for each response, in order. All rows are checked before the first."""
    reader = Reader(tasks, config.task.name, config.curriculum.category, responses=True)
    problems = reader.load(parts).problems
    signatures = Signatures(config.eval.signature)
    with closing(Grader(tasks, config.rollout.max_tokens, signatures)) as grader:
        grader.check_weights(problems[0])
        for pending in [grader.start(_attempt(problem)) for problem in problems]:
            yield pending.attempt.problem, grader.finish([pending], "grade")[0]


def saved_groups(config: Config) -> list[Group]:
    """The responses of eval.responses by problem: graded anew, or with the verdicts they have."""
    parts = response_parts(config.eval.responses, "--eval.responses FILE")
    first = next((row for _, row in parts[0].rows(known_names({}))), {})
    has_grader = config.task.name != "auto" or config.task.reward
    by_problem: dict[Hashable, list[tuple[Problem, Rollout]]] = {}
    with opened_tasks(config) as tasks:
        if is_saved_rollout(first) or ("correct" in first and not has_grader):
            log.info("The rows have verdicts, which are used as they are.")
            pairs = list(_judged(config, parts))
        else:
            pairs = list(graded(config, tasks, parts))
        check_category_column(config, [problem for problem, _ in pairs])
        column = next((c for c in ID_COLUMNS if all(c in p.row for p, _ in pairs)), None)
        for problem, rollout in pairs:
            key = str(problem.row[column]) if column else _identity(problem, tasks)
            by_problem.setdefault(key, []).append((problem, rollout))
    log.info(
        "%d responses to %d problems, told apart by %s.",
        *(len(pairs), len(by_problem), f"`{column}`" if column else "their question and answer"),
    )
    return [
        Group(Draw(own[0][0], Stream.EVAL, i), _prompt(own[0][0]), tuple(r for _, r in own))
        for i, own in enumerate(by_problem.values())
    ]


class _Spread:
    def __init__(self, part: Part) -> None:
        self._part = part

    def __call__(self, known: Collection[str]) -> Rows:
        for place, row in self._part.rows(known):
            several = None if "response" in row else as_structure(row.get("responses"))
            if not isinstance(several, list):
                yield place, row
                continue
            named = {"problem_id": f"{self._part.name}, {place}", **row}
            yield from ((place, {**named, "response": response}) for response in several)


def _attempt(problem: Problem) -> Attempt:
    """With no tokenizer, `tokens` and `truncated` are the row's, as in a run's own files."""
    row = problem.row
    count = str(row.get("tokens", ""))
    tokens = (0,) * (int(count) if count.isdecimal() and len(count) < 8 else 0)
    completion = Completion(tokens, (), 0.0, _truth(row.get("truncated")) is True)
    return Attempt(problem, completion, "" if row["response"] is None else str(row["response"]))


def _judged(config: Config, parts: list[Part]) -> Iterator[tuple[Problem, Rollout]]:
    column = config.curriculum.category
    signatures = Signatures(config.eval.signature)
    for part in parts:
        for place, row in part.rows(known_names({})):
            try:
                category = named_category(row, "category" if column == "auto" else column)
                problem = Problem(str(row.get("problem", place)), row, category)
                yield problem, _rollout(_attempt(problem), signatures)
            except KeyError as error:
                raise UsageError(f"{part.where}, {place}: there is no column {error}.") from None
            except UsageError:
                raise
            except (TypeError, ValueError) as error:
                raise UsageError(f"{part.where}, {place}: {error}.") from None


def _rollout(attempt: Attempt, signatures: Signatures) -> Rollout:
    row = attempt.problem.row
    if (correct := _truth(row["correct"])) is None:
        raise ValueError(f"`correct` is {row['correct']!r:.60}, and should be true or false")
    named = as_structure(row.get("rewards"))
    rewards = {k: _number(v) for k, v in named.items()} if isinstance(named, Mapping) else {}
    verdict = Verdict(rewards, correct, _truth(row.get("parsed")), row.get("answer"))
    present = [reward for reward in rewards.values() if reward is not None]
    total = _number(row.get("reward", sum(present) if rewards else float(correct)))
    signature = signatures.of(None, attempt.response, row)
    if "signature" in row and not signatures.is_users:
        signature = _label(row["signature"])
    return Rollout(
        attempt.completion,
        attempt.response,
        verdict,
        total,
        timed_out=_truth(row.get("timed_out")) is True,
        signature=signature,
        solution=_label(row.get("solution")) if is_saved_rollout(row) else None,
    )


def _identity(problem: Problem, tasks: Tasks) -> Hashable:
    row = problem.row
    if not problem.task:
        if not (text := row.get("prompt") or row.get("question")):
            raise UsageError(
                "Nothing says which responses are to the same problem. Add a column `problem`."
            )
        return str(text)
    task = tasks[problem.task]
    if task.traits.built_in and "question" in task.traits.columns and not row.get("question"):
        raise UsageError(
            f"Nothing says which problem {problem.id} is a response to. Add a column `problem` "
            "with its id, or `question`."
        )
    return task.key(row), str(task.gold(row)) if "question" in row else ""


def _prompt(problem: Problem) -> Prompt:
    return Prompt(str(problem.row.get("question") or problem.row.get("prompt") or problem.id), ())


def _truth(value: object) -> bool | None:
    return _TRUTH.get(str(value).strip().lower())


def _number(value: object) -> float | None:
    return None if value in (None, "") else finite(float(str(value)))


def _label(value: object) -> str | None:
    return None if value in (None, "") else str(value)
