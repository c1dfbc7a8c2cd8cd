"""The problems of a run: which rows go to which task, and all the tasks' splits joined."""

import logging
import re
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import cache, partial

from ramet.config.task import RESERVED_NAMES, RESERVED_TASK_NAMES, MixedTaskConfig, TaskConfig
from ramet.data.keys import History
from ramet.data.problems import map_distinct
from ramet.data.readers import Rows
from ramet.data.samples import to_imitate
from ramet.data.sources import DataFile
from ramet.data.splits import Datasets, Splitter
from ramet.errors import UsageError, naming_task
from ramet.tasks.registry import GRADED, GRADERS, Tasks
from ramet.types import MAIN_SET, ONLY_TASK, Problem, Row, distinct

log = logging.getLogger(__name__)


def load_mix(
    shared: TaskConfig,
    kinds: Mapping[str, Tasks],
    sets: Mapping[str, str],
    category: str,
    history: History,
    *,
    training: bool,
) -> Datasets:
    """Each task is split as it would be alone, and its held-out part is a set with its name.

    No task then trains on any set. The sets are whole, so that eval.problems changes no split.
    """
    tables = {n: k.config for n, k in kinds.items() if isinstance(k.config, MixedTaskConfig)}
    splitters = {
        name: Splitter(name, tasks, category, history, partial(_routed, shared, tables, name))
        for name, tasks in kinds.items()
    }
    trained, evaluated = {}, {}
    for name in tables or [ONLY_TASK]:
        with naming_task(name):
            if training and (not tables or tables[name].weight):
                trained[name], evaluated[name] = splitters[name].split()
            else:
                evaluated[name] = splitters[name].to_evaluate()
    for name, location in sets.items():
        if tables and name not in GRADED:
            raise UsageError(
                f"Nothing says which task grades eval.sets.{name}. Make it [tasks.{name}], with "
                "the file as `eval` and a `weight` of 0."
            )
        evaluated[name] = splitters[ONLY_TASK].further_set(name, location)
    train = []
    for name, problems in trained.items():
        with naming_task(name):
            narrowed = splitters[name].narrowed(problems, evaluated)
            train += to_imitate(narrowed) if kinds[name].imitates else narrowed
    if training and not train:
        raise UsageError("Every task has the weight 0, so none is trained on. Raise one.")

    first = (train or evaluated.get(MAIN_SET, []))[:1]
    is_verbatim = any(kinds[p.task][p.kind].traits.verbatim for p in first)
    if is_verbatim and not training:  # TRL's scripts compare it with an evaluation after training.
        history = history.after(splitters[ONLY_TASK].split()[0])
    hashes = {key: value for each in splitters.values() for key, value in each.hashes.items()}
    history = History() if training and history.is_former(hashes) else history.after(train)
    unseen, skipped = _unseen(kinds, evaluated, history, may_empty=is_verbatim and training)
    bad_rows = sum(each.reader.bad_rows for each in splitters.values())
    held_out = frozenset(key for each in splitters.values() for key in each.held_out)
    data = Datasets(train, unseen, hashes, skipped, bad_rows, held_out)
    return data if tables else _with_sources(data, sets)


def _unseen(
    kinds: Mapping[str, Tasks], sets: dict[str, list[Problem]], history: History, *, may_empty: bool
) -> tuple[dict[str, list[Problem]], dict[str, int]]:
    """The sets without what the model has been, or is to be, trained on, and how many that is."""
    kept, skipped = {}, {}
    for name in filter(sets.get, sets):
        unseen = [p for p in sets[name] if not history.has_trained_on(kinds[p.task][p.kind], p)]
        if not (unseen or may_empty):
            raise UsageError(
                f"The model is trained on every problem of {name or 'the evaluation'}, so its "
                "score would mean nothing. Evaluate on others, or do without an evaluation."
            )
        skipped[name] = len(sets[name]) - len(unseen)
        if skipped[name]:
            log.warning(
                f"The model is trained on {skipped[name]} of these problems, or was chosen by "
                f"them, so they are left out of {name or 'the evaluation'}."
            )
        if unseen:
            kept[name] = _sharing_ids(kinds, unseen)
    return kept, skipped


def _sharing_ids(kinds: Mapping[str, Tasks], problems: list[Problem]) -> list[Problem]:
    """Rows that ask the same and have the same answer are one problem, in an interval too."""
    firsts: dict[Hashable, str] = {}

    def with_first_id(problem: Problem) -> Problem:
        gold = kinds[problem.task][problem.kind].gold(problem.row)
        same = id(problem) if gold is None else (problem.key, repr(gold))
        return replace(problem, id=firsts.setdefault(same, problem.id))

    return map_distinct(with_first_id, problems)


def _routed(
    shared: TaskConfig, tables: Mapping[str, MixedTaskConfig], name: str, part: DataFile, key: str
) -> DataFile:
    """The file with only the task's rows. `key` is the setting that named it, train or eval."""
    if name not in tables:
        return part
    table, location = tables[name], getattr(tables[name], key)
    readers = {n: t for n, t in tables.items() if getattr(t, key) == location != "auto"}
    # In a file of [task], a table's rows stay its own even if it now reads another file.
    rivals = tables if getattr(shared, key) == location != "auto" else readers | {name: table}
    if len(rivals) < 2 and not table.data_source:
        return part

    @cache
    def is_taken(source: str) -> bool:
        if takers := _takers(rivals, source):
            return name in takers
        if len(readers) < 2 and not table.data_source:
            return True
        unclaimed = (
            f"The rows of {part.where} with the data_source {source!r} go to none of "
            f"{', '.join(readers or [name])}. Add it to `data_source` in each table that is to get "
            "them."
        )
        if not all(reader.data_source for reader in readers.values()):
            raise UsageError(unclaimed)
        log.warning(f"{unclaimed} They are left out.", extra={"once": f"{part.where} {source}"})
        return False

    def rows(names: Collection[str]) -> Rows:
        for place, row in part.rows(names):
            is_routed = "data_source" in row or table.data_source
            if not is_routed or is_taken(str(row.get("data_source") or "")):
                yield place, row

    return replace(part, where=f"{part.where} (by data_source)", rows=rows)


def is_for_task(tables: Mapping[str, MixedTaskConfig], name: str, row: Row) -> bool:
    """Whether a row that is given to one task of a mix is not another's, by its `data_source`."""
    takers = _takers(tables, str(row["data_source"])) if "data_source" in row else [name]
    return name in takers or not (takers or tables[name].data_source)


def _takers(tables: Mapping[str, MixedTaskConfig], source: str) -> list[str]:
    """The tasks that list a `data_source` or are named for it, or else have its usual grader."""
    named = [
        n
        for n, t in tables.items()
        if source_word(source) in map(source_word, t.data_source or [n])
    ]
    grader = GRADERS.get(source.lower())
    return named or [n for n, t in tables.items() if t.name == grader and not t.data_source]


def source_word(source: str) -> str:
    """openai/gsm8k as openai_gsm8k."""
    return re.sub(r"[^a-z0-9]+", "_", source.casefold()).strip("_")


def _with_sources(data: Datasets, sets: Collection[str]) -> Datasets:
    """One task's rows from several sources are also scored apart."""
    held = data.sets.get(MAIN_SET, [])
    rows = (problem.row for problem in distinct([*data.train, *held]))
    if len(sources := {str(row["data_source"]) for row in rows if "data_source" in row}) < 2:
        return data
    taken = {"", *sets, *RESERVED_NAMES, *RESERVED_TASK_NAMES}
    words = {
        s: f"source_{source_word(s)}" if source_word(s) in taken else source_word(s)
        for s in sources
    }

    def marked(problem: Problem) -> Problem:
        return replace(problem, source=words.get(str(problem.row.get("data_source")), "other"))

    main = {MAIN_SET: map_distinct(marked, held)} if held else {}
    return replace(data, train=map_distinct(marked, data.train), sets=data.sets | main)
