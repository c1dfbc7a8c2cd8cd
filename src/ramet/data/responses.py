"""Files of saved responses: one row for each, and which of them are to the same problem."""

import logging
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from ramet.data.columns import named_category, plain_name
from ramet.data.readers import Rows
from ramet.data.sources import DataFile, open_source
from ramet.errors import UsageError
from ramet.tasks.cells import as_structure
from ramet.types import Problem

log = logging.getLogger(__name__)

LIST_ROW = "row of the file"
"""The column in which the responses of one list are given their row's place."""
ID_COLUMNS = ("problem_id", "unique_id", "uid", "id", "problem", LIST_ROW)
PER_RESPONSE = ("correct", "is_correct", "reward", "parsed", "tokens", "truncated")


class ResponseFiles:
    """A row with a list of `responses` stands for one row each."""

    def __init__(self, location: str, flag: str, named: Mapping[str, str]) -> None:
        source = open_source(location, None, flag)
        self.parts = [self._spread(part) for part in (*source.parts, *source.test)]
        self.empty: set[str] = set()
        """The rows read so far whose list has no response."""
        self._parallel = {plain_name(named.get(name, name)) for name in PER_RESPONSE}

    def _spread(self, part: DataFile) -> DataFile:
        def rows(known: Collection[str]) -> Rows:
            for place, row in part.rows(known):
                several = None if "response" in row else as_structure(row.get("responses"))
                if not isinstance(several, list):
                    yield place, row
                    continue
                where = f"{part.where}, {place}"
                lists = {
                    k: as_structure(v) for k, v in row.items() if plain_name(k) in self._parallel
                }
                for key, values in lists.items():
                    if not isinstance(values, list) or len(values) != len(several):
                        raise UsageError(
                            f"{where}: `{key}` should list one value for each response."
                        )
                if not several:
                    self.empty.add(where)
                for i, response in enumerate(several):
                    own = {key: values[i] for key, values in lists.items()}
                    yield (
                        place,
                        {**row, **own, "response": response, LIST_ROW: f"{part.name}, {place}"},
                    )

        return replace(part, rows=rows)


def by_problem(
    problems: Sequence[Problem], contents: Sequence[Hashable | None], id_column: str | None
) -> list[list[Problem]]:
    """`contents` is what each row shows of its problem, if anything. Rows get their group's id."""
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
        own = groups.setdefault(key, [])
        own.append(replace(problem, id=own[0].id if own else name or problem.id))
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
