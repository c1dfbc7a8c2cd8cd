"""Every row of a data set as it is stored, each with its problem if it has one."""

import logging
import pickle
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ramet.config.limits import BadRow
from ramet.config.task import MixedTaskConfig, TaskConfig
from ramet.data.content import check_unseen
from ramet.data.keys import with_keys
from ramet.data.mix import is_for_task
from ramet.data.pictures import PictureReader
from ramet.data.problems import Reader
from ramet.data.readers import Rows
from ramet.data.samples import COLUMNS, is_sampled, without_samples
from ramet.data.sources import DataFile, open_source
from ramet.errors import UsageError
from ramet.interop.verl import check_sources
from ramet.tasks.registry import Tasks
from ramet.types import Problem, Row

log = logging.getLogger(__name__)


@dataclass(slots=True)
class WholeData:
    """A data set that is to be written out again with more columns."""

    problems: list[Problem] = field(default_factory=list)
    """One for each row that can be used. The copies of a repeated row have one each."""
    hashes: list[str] = field(default_factory=list)
    _rows: list[tuple[str | None, bytes]] = field(default_factory=list)
    """Pickled, so that no task or reward can change them."""

    def rows(self) -> Iterator[tuple[str | None, Row]]:
        """In order, each after the id of the problem that it would be. Another task's has none."""
        return ((problem_id, pickle.loads(row)) for problem_id, row in self._rows)

    @classmethod
    def load(
        cls, location: str, tasks: Tasks, name: str, configs: Mapping[str, TaskConfig], out: Path
    ) -> "WholeData":
        """`name` is the task's among the `configs` of a run. `out` is the file to be written."""
        tables = {n: table for n, table in configs.items() if isinstance(table, MixedTaskConfig)}
        config, data = tasks.config, cls()
        source = open_source(location, None, "ramet sample RUN FILE", config)
        if source.test:
            log.info(f"{source.test[0].where} is a split to evaluate on, and is not sampled.")

        def recorded(part: DataFile, known: Collection[str]) -> Rows:
            number, pictures = 0, PictureReader(config, part)
            for place, stored in part.rows(known):
                row = _without_added_columns(stored, f"{part.where}, {place}")
                is_taken = not tables or is_for_task(tables, name, row)
                number += is_taken
                if not isinstance(row, BadRow):
                    problem_id = f"{part.name}:{number}" if is_taken else None
                    data._rows.append(
                        (problem_id, pickle.dumps(pictures.for_output(row, out.parent)))
                    )
                if is_taken:
                    yield place, row

        parts = [replace(part, rows=partial(recorded, part)) for part in source.parts]
        loaded = Reader(tasks, config.name, each_copy=True).load(parts)
        problems = with_keys(loaded.problems, tasks)
        check_sources(tasks, problems)
        check_unseen(tasks[problems[0].kind], problems)
        data.problems = [replace(problem, task=name) for problem in problems]
        data.hashes = loaded.hashes
        return data


def _without_added_columns(row: Row, where: str) -> Row:
    if is_sampled(row):
        log.warning(
            "These rows have been sampled before. The output has new responses in place of those.",
            extra={"once": "sampled before"},
        )
        return without_samples(row)
    if name := next((name for name in COLUMNS if name in row), None):
        raise UsageError(f"{where} has a column {name!r}, which sampling would replace. Rename it.")
    return row
