"""Grades and evaluates responses that were saved in a file. No model is needed."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ramet.config import Config
from ramet.config.limits import RESPONSE_TOKENS, check_row
from ramet.config.task import TaskConfig
from ramet.data.columns import (
    USUAL_NAMES,
    Columns,
    check_category_column,
    known_names,
    named_category,
    plain_name,
)
from ramet.data.mix import source_word
from ramet.data.problems import Reader, check_response, is_saved_rollout
from ramet.data.readers import Rows
from ramet.data.samples import is_sampled, pass_rate_of, read_samples, without_samples
from ramet.data.sources import DataFile, open_source
from ramet.errors import UsageError
from ramet.metrics.rollouts import add_prefix, by_origin, eval_metrics
from ramet.rewards.grader import Grader
from ramet.rewards.inputs import GradeRequest
from ramet.rewards.records import rollout_rows, verdict_row
from ramet.rewards.referee import Referee, why_ungraded
from ramet.rewards.signatures import Signatures
from ramet.rewards.totals import finite
from ramet.rollout.mix import open_judge, open_task
from ramet.runs.folder import RunFolder
from ramet.tasks.cells import as_structure
from ramet.tasks.prompts import template_columns
from ramet.tasks.registry import Tasks
from ramet.types import (
    SAVED,
    Completion,
    Group,
    GroupRequest,
    Problem,
    Prompt,
    Rollout,
    Row,
    Stage,
    Stream,
    Trajectory,
    Verdict,
)

log = logging.getLogger(__name__)

_PLACE = "place in the file"
_VERDICT = "verdict of ramet sample"
_TRUTH = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
LIST_ROW = "row of the file"
"""The column in which the responses of one list are given their row's place."""
ID_COLUMNS = ("problem_id", "unique_id", "uid", "id", "problem", LIST_ROW)
PER_RESPONSE = ("correct", "is_correct", "reward", "parsed", "tokens", "truncated")


def response_files(location: str, flag: str, task: TaskConfig) -> list[DataFile]:
    """A row with a list of `responses` stands for one row each."""
    source = open_source(location, None, flag, task)
    parallel = {plain_name(task.columns.get(name, name)) for name in PER_RESPONSE}
    parts = *source.parts, *source.test
    return [replace(part, rows=partial(_spread, part, parallel)) for part in parts]


def _spread(part: DataFile, parallel: Collection[str], known: Collection[str]) -> Rows:
    """The `parallel` columns have a value for each of a row's responses."""
    first_places: dict[str, str] = {}
    for place, row in part.rows(known):
        if is_sampled(row):  # As in an evaluation, a repeated row adds samples to one problem.
            first = first_places.setdefault(repr(without_samples(row)), f"{part.name}, {place}")
            for cells in _spread_samples(row, f"{part.where}, {place}"):
                yield place, {**cells, LIST_ROW: first}
            continue
        responses = None if "response" in row else as_structure(row.get("responses"))
        if not isinstance(responses, list):
            yield place, row
            continue
        where = f"{part.where}, {place}"
        lists = {key: as_structure(row[key]) for key in row if plain_name(key) in parallel}
        for key, values in lists.items():
            if not isinstance(values, list) or len(values) != len(responses):
                raise UsageError(f"{where}: `{key}` should list one value for each response.")
        if not responses:
            raise UsageError(
                f"{where} has no response, and leaving it out would flatter the model. To count "
                'the problem as wrong, give it an empty one: "responses": [""].'
            )
        for i, response in enumerate(responses):
            cells = {key: values[i] for key, values in lists.items()}
            yield place, {**row, **cells, "response": response, LIST_ROW: f"{part.name}, {place}"}


def _spread_samples(row: Row, where: str) -> Iterator[Row]:
    """A verdict is kept apart, since the row may have a `correct` or a `reward` of its own."""
    try:
        responses = read_samples(row)
    except ValueError as error:
        raise UsageError(f"{where}: {error}.") from None
    if not responses:
        message = f"Rows that were not sampled are left out. The first is {where}."
        log.warning(message, extra={"once": "not sampled"})
    elif pass_rate_of(responses) == 1 and row["pass_rate"] not in (1, None):
        message = f"{where} has lost its wrong responses, so the scores flatter the model."
        log.warning(message, extra={"once": "correct only"})
    rivals = USUAL_NAMES["response"][0]
    kept = {k: cell for k, cell in without_samples(row).items() if plain_name(k) not in rivals}
    for response in responses:
        verdict = {**response.verdict, "reward": response.reward}
        cells = {name: verdict.get(name) for name in ("tokens", "truncated")}
        yield {**kept, **cells, "response": response.text, _VERDICT: verdict}


def grade_saved(config: Config, location: str) -> Generator[dict[str, Any], None, None]:
    """A verdict for each saved response, in order. All rows are checked before the first."""
    files = response_files(location, "ramet grade TASK FILE", config.task)
    _check_one_task(config)
    with open_judge(config) as judge, open_task(config, judge, tolerant=False) as task:
        problems = _read_responses(config, task.kinds, files)
        groups: dict[Hashable, list[Problem]] = {}
        for problem in problems:  # A function that compares responses gets those to one problem.
            key = _content(problem, task.kinds) if task.grader.needs_groups else None
            groups.setdefault(key or id(problem), []).append(problem)
        graded = zip(groups.values(), _grade(config, task.grader, [*groups.values()]), strict=True)
    rollouts = {
        id(problem): rollout
        for members, group in graded
        for problem, rollout in zip(members, group.rollouts, strict=True)
    }
    yield from ({"problem": p.id, **verdict_row(rollouts[id(p)])} for p in problems)
    verdicts = [r.verdict.correct for r in rollouts.values() if r.verdict.correct is not None]
    late = sum(rollout.timed_out for rollout in rollouts.values())
    correct = f"{sum(verdicts)} of {len(verdicts)} are correct"
    scored = sum(rollout.is_graded() for rollout in rollouts.values())
    outcome = correct if verdicts else f"{scored} are scored"
    outcome += f", {unscored} have no score" if (unscored := len(problems) - scored - late) else ""
    log.info(f"{outcome}, and {late} ran out of time.")


def _check_one_task(config: Config) -> None:
    if config.tasks:
        raise UsageError(
            "Saved responses are graded by one task, and these settings have several. Put each "
            "task's responses in a file, and give it that task's settings."
        )


def evaluate_saved(config: Config, folder: RunFolder | None) -> Stage:
    if config.eval.families:
        raise UsageError("Saved responses cannot be asked in other families. Drop eval.families.")
    files = response_files(config.eval.responses, "--eval.responses FILE", config.task)
    groups = _saved_groups(config, files)
    check_category_column(config.curriculum.category, [g.request.problem for g in groups])
    counts = sorted({len(group.rollouts) for group in groups})
    ks = config.eval.ks(counts[0])
    if ks[-1] > counts[0]:
        raise UsageError(
            f"eval.k asks for {ks[-1]} samples, but a problem in {config.eval.responses} has only "
            f"{counts[0]}. Lower eval.k."
        )
    if len(counts) > 1:
        log.warning(
            "Problems have from %d to %d responses; k goes up to the least.", counts[0], counts[-1]
        )
    measure = partial(eval_metrics, ks=ks, first_k=config.eval.subsets == "first")
    metrics, origins = measure(groups), by_origin(groups)
    for name, members in origins.items() if len(origins) > 1 else ():
        metrics |= add_prefix(name, measure(members))
    if ungraded := metrics["ungraded"]:
        first = next(r for group in groups for r in group.rollouts if not r.is_graded())
        log.warning(
            f"{ungraded} responses could not be graded, and are left out. {why_ungraded(first)}"
        )
    stage = Stage(SAVED, {"skipped": 0, **metrics}, list(rollout_rows(groups)))
    if folder is not None:
        folder.write_rollouts("eval-0", stage.rollouts)
    return stage


def _read_responses(config: Config, tasks: Tasks, parts: Sequence[DataFile]) -> list[Problem]:
    reader = Reader(tasks, config.task.name, config.curriculum.category, responses=True)
    problems = reader.load(parts).problems
    origins = {str(p.row.get("task")) for p in problems if is_saved_rollout(p.row)}
    if len(origins) > 1:
        raise UsageError(
            f"These rollouts are of several tasks: {', '.join(sorted(origins)):.300}. Put each "
            "task's in a file, and grade them apart."
        )
    return problems


def _grade(config: Config, grader: Grader, groups: Sequence[Sequence[Problem]]) -> list[Group]:
    if grader.reward and grader.reward.judge:
        grader.reward.judge.try_out()
    request = partial(_grade_request, is_evaluation=bool(config.eval.responses))
    requests = [[*map(request, members)] for members in groups]
    rollouts = grader.grade_all(requests, config.rollout.truncated)
    return Referee(config.task).settle(_as_groups(groups, rollouts))


def _as_groups(
    groups: Sequence[Sequence[Problem]], rollouts: Sequence[tuple[Rollout, ...]]
) -> list[Group]:
    firsts = (replace(members[0], source=_source(members[0].row)) for members in groups)
    return [
        Group(GroupRequest(p, Stream.EVAL, i), Prompt(_question(p.row) or p.id, ()), graded)
        for i, (p, graded) in enumerate(zip(firsts, rollouts, strict=True))
    ]


def _source(row: Row) -> str:
    """Responses of several tasks, or of several data sources, are also scored apart."""
    task = _text(row, "task") if is_saved_rollout(row) else None
    return task or source_word(_text(row, "data_source") or "")


def _saved_groups(config: Config, files: list[DataFile]) -> list[Group]:
    """The responses by problem: graded anew, or with the verdicts that they have."""
    first = next((row for _, row in files[0].rows(known_names(config.task.columns))), {})
    if is_saved_rollout(first):
        _check_rollouts(config, files)
        return _with_verdicts(config, files, "problem")
    _check_one_task(config)
    task = config.task
    has_verdicts = {"correct", "is_correct"} & {*map(plain_name, first), *task.columns}
    is_graded = (has_verdicts or _VERDICT in first) and task.name == "auto" and not task.reward
    return _with_verdicts(config, files) if is_graded else _graded_anew(config, files)


def _with_verdicts(
    config: Config, files: Sequence[DataFile], id_column: str | None = None
) -> list[Group]:
    log.info("The rows have verdicts, which are used as they are.")
    problems, signatures = _read_verdicts(config, files), Signatures(config.eval.signature)
    groups = _by_problem(config, problems, [_question(p.row) for p in problems], id_column)
    return _as_groups(groups, [tuple(_rollout(p, signatures) for p in group) for group in groups])


def _graded_anew(config: Config, files: Sequence[DataFile]) -> list[Group]:
    with open_judge(config) as judge, open_task(config, judge) as task:
        problems = _read_responses(config, task.kinds, files)
        groups = _by_problem(config, problems, [_content(p, task.kinds) for p in problems])
        graded = _grade(config, task.grader, groups)
        task.referee.check_failures(graded)
    return graded


def _check_rollouts(config: Config, files: Sequence[DataFile]) -> None:
    if len(files) > 1:
        raise UsageError(
            f"{config.eval.responses} holds the rollouts of several steps. Give one of its files."
        )
    if any(task.reward or task.weights for task in config.task_configs().values()):
        raise UsageError(
            "A run's rollouts lack their problems' columns, so they cannot be graded anew. Leave "
            "out task.reward and task.weights, or give those to `ramet eval RUN_DIR`."
        )


def _read_verdicts(config: Config, parts: Sequence[DataFile]) -> list[Problem]:
    named, column = config.task.columns, config.curriculum.category
    wanted = ["response", "question", *(name for name in PER_RESPONSE if name != "is_correct")]
    columns, problems = Columns(wanted, named, ["response", "correct"]), []
    questions = Columns(["question"], named, [])
    for part in parts:
        for place, raw in part.rows(known_names(named)):
            where = f"{part.where}, {place}"
            try:
                check_row(raw)
                if _VERDICT in raw:
                    row: Row = {**questions(raw), **raw[_VERDICT]}
                else:
                    row = raw if is_saved_rollout(raw) else columns(raw)
                for name in ("response", "correct"):
                    if name not in row:
                        raise ValueError(
                            f"there is no column {name!r}. The row has: {', '.join(raw)}. Name the "
                            f"right one with --task.columns.{name} NAME"
                        )
                check_response(row)
                category = named_category(row, "category" if column == "auto" else column)
            except ValueError as error:
                raise UsageError(f"{where}: {error}.") from None
            problems.append(Problem(f"{part.name}, {place}", {**row, _PLACE: where}, category))
    return problems


def _grade_request(problem: Problem, *, is_evaluation: bool = True) -> GradeRequest:
    """With no tokenizer, `tokens` and `truncated` are the row's, as in a run's own files."""
    row = problem.row
    number = re.fullmatch(r"(\d{1,9})(\.0*)?", str(row.get("tokens")).strip().replace(",", ""))
    tokens = (0,) * min(int(number[1]) if number else 0, RESPONSE_TOKENS)
    completion = Completion(tokens, (), 0.0, _TRUTH.get(str(row.get("truncated")).lower(), False))
    played = Trajectory.of_reply(_text(row, "response") or "", completion)
    return GradeRequest(problem, played, is_evaluation=is_evaluation)


def _rollout(problem: Problem, signatures: Signatures) -> Rollout:
    request, row = _grade_request(problem), problem.row
    try:
        is_ramets = is_saved_rollout(row) or _VERDICT in row
        if (correct := _truth(row, "correct")) is None and not is_ramets:
            raise ValueError("`correct` is empty, and should be true or false")
        named = as_structure(row.get("rewards"))
        rewards = {key: _number(named, key) for key in named} if isinstance(named, Mapping) else {}
        present = [reward for reward in rewards.values() if reward is not None]
        implied = sum(present) if rewards else int(bool(correct))
        total = _number({"reward": implied, **row}, "reward")
        parsed, timed_out = _truth(row, "parsed"), bool(_truth(row, "timed_out"))
    except ValueError as error:
        raise UsageError(f"{row[_PLACE]}: {error}.") from None
    saved = row if is_saved_rollout(row) else {}
    signature = _text(saved, "signature")
    if "signature" not in saved or signatures.is_users:
        signature = signatures.of(None, request.trajectory.response, row)
    verdict = Verdict(rewards, correct, parsed, _text(saved, "answer"), _text(saved, "feedback"))
    rollout = Rollout(request.trajectory, verdict, total, timed_out=timed_out)
    failure, solution = _text(saved, "failure"), _text(saved, "solution")
    return replace(rollout, failure=failure, signature=signature, solution=solution)


def _content(problem: Problem, tasks: Tasks) -> Hashable | None:
    task, row = tasks[problem.kind], problem.row
    if "question" not in task.traits.columns:
        return task.key(row)
    shown = [str(row.get(name)) for name in (*template_columns(task.config.prompt), "system")]
    return (task.key(row), str(task.gold(row)), *shown) if _question(row) else None


def _question(row: Row) -> str | None:
    question = row.get("question") or row.get("prompt")
    return str(question) if question else None


def _truth(row: Row, key: str) -> bool | None:
    text = "" if row.get(key) is None else str(row[key]).strip().lower()
    if text and text not in _TRUTH:
        raise ValueError(f"`{key}` is {row[key]!r:.60}, and should be true or false")
    return _TRUTH.get(text)


def _number(row: Row, key: str) -> float | None:
    value = row[key]
    try:
        return None if value in (None, "") else finite(float(value))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"`{key}` is {value!r:.60}, and should be a number such as 0.25") from None


def _text(row: Row, key: str) -> str | None:
    return None if row.get(key) is None else str(row[key])


def _by_problem(
    config: Config,
    problems: Sequence[Problem],
    contents: Sequence[Hashable | None],
    id_column: str | None = None,
) -> list[list[Problem]]:
    """`contents` is what each row shows of its problem, if anything. Rows get their group's id."""
    id_column = "id" if "id" in config.task.columns else id_column
    for column in [id_column] if id_column else ID_COLUMNS:
        ids = [_id(problem, column) for problem in problems]
        if id_column and None in ids:
            raise UsageError(
                f"{problems[ids.index(None)].id} has no `{column}`. Give every row one."
            )
        if None not in ids and (id_column or _names_problems(ids, contents)):
            keys, told = list[Hashable](ids), f"their {column}"
            break
    else:
        if None in contents:
            raise UsageError(
                f"Nothing says which problem {problems[contents.index(None)].id} is a response to. "
                "Give every row a `problem_id` or its `question`, or name the column with "
                "--task.columns.id NAME."
            )
        ids, keys, told = [None] * len(problems), list(contents), "their content"
    groups: dict[Hashable, list[Problem]] = {}
    for problem, key, name in zip(problems, keys, ids, strict=True):
        group = groups.setdefault(key, [])
        group.append(replace(problem, id=group[0].id if group else name or problem.id))
    log.info("%d responses to %d problems, told apart by %s.", len(problems), len(groups), told)
    return list(groups.values())


def _id(problem: Problem, column: str) -> str | None:
    try:
        return named_category(problem.row, column)
    except ValueError:
        return None


def _names_problems(ids: Sequence[str | None], contents: Sequence[Hashable | None]) -> bool:
    """Not if they number the samples of each problem, or the rows."""
    if None in contents:
        return True
    if len(set(zip(ids, contents, strict=True))) > len(set(ids)):
        return False
    return len(set(ids)) < len(ids) or min(Counter(contents).values()) == 1
