"""The problems of several tasks: which rows go to which, and their splits joined into one."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from ramet.config.load import task_key
from ramet.config.task import RESERVED_NAMES, RESERVED_TASK_NAMES, MixedTaskConfig, TaskConfig
from ramet.data.keys import History, all_keys, keys_of
from ramet.data.readers import Rows
from ramet.data.sources import DataFile
from ramet.data.splits import Datasets, Splitter
from ramet.errors import UsageError, naming_task
from ramet.tasks.registry import GRADERS, Tasks
from ramet.types import MAIN_SET, ONLY_TASK, Problem, distinct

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
    """Each task is split as it would be alone, and its held-out part is a set with its name."""
    mixed = {n: k.config for n, k in kinds.items() if isinstance(k.config, MixedTaskConfig)}
    if not mixed:
        splitter = Splitter(kinds[ONLY_TASK], sets, category, history)
        data = splitter.for_training() if training else splitter.for_evaluation()
        return _with_sources(data, sets)
    parts = {}
    for name, table in mixed.items():
        if table.name == table.train == table.eval == "auto" and not table.environment:
            raise UsageError(f"tasks.{name} names no task and no data. Give it `name` or `train`.")
        log.info("The task %s:", name)
        ours = (key.partition("/") for key in history.held_out)
        held_out = frozenset(key for task, _, key in ours if task == name)
        select = partial(_routed, shared, mixed, name)
        splitter = Splitter(kinds[name], {}, category, replace(history, held_out=held_out), select)
        with naming_task(name):
            is_trained = training and table.weight > 0
            parts[name] = splitter.for_training() if is_trained else splitter.for_evaluation()
    if sets:
        parts[ONLY_TASK] = Splitter(kinds[ONLY_TASK], sets, category, history).for_sets()
    return _apart(_joined(parts), kinds) if training else _joined(parts)


def _routed(
    shared: TaskConfig, tables: Mapping[str, MixedTaskConfig], name: str, part: DataFile, key: str
) -> DataFile:
    """The file with only the task's rows. `key` is the setting that named it, train or eval."""
    table, location = tables[name], getattr(tables[name], key)
    readers = {n: t for n, t in tables.items() if getattr(t, key) == location != "auto"}
    # In a file of [task], a table's rows stay its own even if it now reads another file.
    rivals = tables if getattr(shared, key) == location != "auto" else readers | {name: table}
    if len(rivals) < 2 and not table.data_source:
        return part

    @cache
    def is_taken(source: str) -> bool:
        if (takers := _takers(rivals, source)) or all(t.data_source for t in rivals.values()):
            return name in takers
        if len(readers) < 2:
            return not table.data_source
        raise UsageError(
            f"The rows of {part.where} with the data_source {source!r} go to none of "
            f"{', '.join(readers)}. Add data_source = {source!r} to each table that is to get them."
        )

    def rows(names: Collection[str]) -> Rows:
        for place, row in part.rows(names):
            source = row.get("data_source")
            if not (source or table.data_source) or is_taken(str(source)):
                yield place, row

    return replace(part, where=f"{part.where} (by data_source)", rows=rows)


def _takers(tables: Mapping[str, MixedTaskConfig], source: str) -> list[str]:
    """The tasks that list a `data_source` or are named for it, or else have its usual grader."""
    named = [n for n, t in tables.items() if _word(source) in map(_word, t.data_source or [n])]
    grader = GRADERS.get(source.lower())
    return named or [n for n, t in tables.items() if t.name == grader and not t.data_source]


def _word(source: str) -> str:
    """openai/gsm8k as openai_gsm8k."""
    return re.sub(r"[^a-z0-9]+", "_", source.casefold()).strip("_")


def _with_sources(data: Datasets, sets: Collection[str]) -> Datasets:
    """One task's rows from several sources are also scored apart."""
    held = data.sets.get(MAIN_SET, [])
    each = distinct([*data.train, *held])
    sources = {id(p): str(p.row["data_source"]) for p in each if "data_source" in p.row}
    if len(counts := Counter(sources.values())) < 2:
        return data
    taken = {"", *sets, *RESERVED_NAMES, *RESERVED_TASK_NAMES}
    words = {s: f"source_{_word(s)}" if _word(s) in taken else _word(s) for s in counts}
    marked = {id(p): replace(p, source=words.get(sources.get(id(p), ""), "other")) for p in each}
    held = [marked[id(problem)] for problem in held]
    train = [marked[id(problem)] for problem in data.train]
    return replace(data, train=train, sets=data.sets | ({MAIN_SET: held} if held else {}))


def _joined(parts: Mapping[str, Datasets]) -> Datasets:
    whole = Datasets([], {}, {})
    for name, part in parts.items():
        whole.train.extend(_in_task(name, part.train))
        whole.sets.update({s or name: _in_task(name, members) for s, members in part.sets.items()})
        whole.skipped.update({s or name: count for s, count in part.skipped.items()})
        whole.hashes.update({task_key(name, key): hashes for key, hashes in part.hashes.items()})
    held_out = (f"{name}/{key}" for name, part in parts.items() for key in part.held_out)
    bad_rows = sum(part.bad_rows for part in parts.values())
    return replace(whole, bad_rows=bad_rows, held_out=frozenset(held_out))


def _in_task(name: str, problems: Sequence[Problem]) -> list[Problem]:
    prefix = f"{name}/" if name else ""
    marked = {id(p): replace(p, task=name, id=prefix + p.id) for p in distinct(problems)}
    return [marked[id(problem)] for problem in problems]


def _apart(data: Datasets, kinds: Mapping[str, Tasks]) -> Datasets:
    """No task trains on what another is evaluated on."""
    held = {key for members in data.sets.values() for p in members for key in keys_of(p)}
    train = [problem for problem in data.train if held.isdisjoint(keys_of(problem))]
    if emptied := sorted({p.task for p in data.train} - {p.task for p in train}):
        raise UsageError(
            f"Every training problem of tasks.{emptied[0]} is evaluated on in another task. Give "
            "the two other problems, or the same task.holdout and task.seed."
        )
    if not train:
        raise UsageError("Every task has the weight 0, so none is trained on. Raise one.")
    if overlap := len(data.train) - len(train):
        log.warning(f"{overlap} training problems are evaluated on elsewhere, and are left out.")
    history, sets, skipped = History(all_keys(train)), {}, {}
    for name, members in data.sets.items():  # A question may be trained on beside other columns.
        unseen = [p for p in members if not history.has_trained_on(kinds[p.task][p.kind], p)]
        skipped[name] = data.skipped[name] + len(members) - len(unseen)
        if not unseen:
            raise UsageError(f"Another task trains on every problem of {name}. Give it others.")
        sets[name] = unseen
    return replace(data, train=train, sets=sets, skipped=skipped)
