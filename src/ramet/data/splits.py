"""One task's problems, split so that training never sees the ones it is evaluated on."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

from ramet.config.load import task_key
from ramet.data.columns import could_be_for, known_names
from ramet.data.content import check_unseen
from ramet.data.keys import History, all_keys, keys_of, with_keys
from ramet.data.problems import OWN, Reader, map_distinct
from ramet.data.readers import number_rows
from ramet.data.sources import DataFile, Source, open_source
from ramet.errors import UsageError
from ramet.interop.verl import check_sources, from_verl, is_verl
from ramet.tasks.registry import GRADED, STOCK, TASKS, Tasks
from ramet.types import MAIN_SET, UNCATEGORISED, Problem, distinct

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_HOLDOUT = 1024


@dataclass(frozen=True, slots=True)
class Datasets:
    """A run's training problems and evaluation sets."""

    train: list[Problem]
    sets: dict[str, list[Problem]]
    """The evaluation sets, by name; the task's own is MAIN_SET."""
    hashes: dict[str, list[str]]
    """For each setting that was read from, the SHA-256 of each file or split."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many of each set's problems are not evaluated."""
    bad_rows: int = 0
    """How many rows were left out, as unusable or too long."""
    held_out: frozenset[str] = frozenset()
    """The keys of those that were taken out of the training data, to be evaluated on."""

    def eval_problems(self, tasks: Collection[str]) -> list[Problem]:
        """The sets of a mix's `tasks` or, with none, the only task's set. Not eval.sets."""
        return [problem for name in tasks or [MAIN_SET] for problem in self.sets.get(name, [])]


class Splitter:
    """Loads one task's problems, and splits them into training and evaluation."""

    def __init__(
        self,
        name: str,
        tasks: Tasks,
        category: str,
        history: History,
        select: Callable[[DataFile, str], DataFile],
    ) -> None:
        """`name` is the task's in a mix, `category` is curriculum.category, and `history` is the
        model's. `select` leaves only this task's rows in a file that `train` or `eval` has named.
        """
        self._name, self._tasks, self._history, self._select = name, tasks, history, select
        self._config = config = tasks.config
        self._prefix = f"{name}/" if name else ""
        """Before the ids of its problems, and the keys of those that it holds out."""
        self._default = "environment" if config.opener() else "countdown"
        no_data = config.name == config.train == config.eval == "auto"
        if name and no_data and not config.opener():
            raise UsageError(f"tasks.{name} names no task and no data. Give it `name` or `train`.")
        self.reader = Reader(tasks, self._default if no_data else config.name, category)
        self.hashes: dict[str, list[str]] = {}
        self.held_out: list[str] = []

    def split(self) -> tuple[list[Problem], list[Problem]]:
        """The problems to train on, before `narrowed`, and those to evaluate on."""
        config = self._config
        source = self._source(config.train, config.name, "--task.train FILE")
        train = self._load("task.train", source.parts)
        if config.eval == "auto" and not source.test:
            return self._hold_out(train)
        held = self._load("task.eval", source.test if config.eval == "auto" else self._given())
        if self._tasks[train[0].kind].traits.verbatim:  # As in TRL, every row is trained on.
            return train, held
        if rest := self._without(train, held, "task.eval"):
            return rest, held
        # None of them could be held out, as when they were chosen from the model's own data.
        are_seen = (self._history.has_trained_on(self._tasks[p.kind], p) for p in train)
        if config.holdout != 0 and all(are_seen):
            return train, held
        log.warning("All training problems are also in task.eval, so a part of them is held out.")
        return self._hold_out(train)

    def narrowed(self, train: list[Problem], sets: Mapping[str, list[Problem]]) -> list[Problem]:
        """The training problems that are in none of the run's other sets, up to task.limit."""
        for name, problems in sets.items():
            if name != self._name:
                train = self._without(train, problems, f"the evaluation set {name}")
            if not train:
                raise UsageError(
                    f"Every training problem is also in the evaluation set {name}. Train on other "
                    "problems or, if that is a task too, give both the same `holdout` and `seed`."
                )
        log.info(f"There are {len(train)} training problems.")
        if (limit := self._config.limit) and len(train) > limit:
            log.info("A seeded %d of them are kept (task.limit).", limit)
            train = _choice(train, limit, f"limit/{self._config.seed}")
        if self._tasks[train[0].kind].traits.benchmark:
            log.warning(
                "This trains on the benchmark %s, so the model's score on it will mean nothing. "
                "To evaluate on all of it, train on other problems and add it to eval.sets.",
                train[0].kind,
            )
        return train

    def to_evaluate(self) -> list[Problem]:
        """Of a benchmark, that is all of it, unless the run has held out a part."""
        config = self._config
        if config.eval != "auto":
            return self._load("task.eval", self._given())
        source = self._source(config.train, config.name, "--task.eval FILE")
        if source.test:
            return self._load("task.eval", source.test)
        problems = self._load("task.train", source.parts)
        is_benchmark = self._tasks[problems[0].kind].traits.benchmark and config.split == "seeded"
        if is_benchmark and not any(map(self._was_held_out, all_keys(problems))):
            return problems
        return self._hold_out(problems)[1]

    def further_set(self, name: str, location: str) -> list[Problem]:
        """One of eval.sets."""
        stock = name in GRADED and (location == "auto" or self._could_be_for(name, location))
        if location == "auto" and not stock:
            raise UsageError(
                f"eval.sets has {name!r}, which is no task. Name one of {', '.join(GRADED)}, "
                f"or give its problems: --eval.sets.{name} FILE."
            )
        if stock and self._config.opener():
            raise UsageError(
                f"eval.sets has the task {name}, which no environment or agent can play. "
                f"After the run, use: ramet eval RUN --task.name {name}"
            )
        task = STOCK + name if stock else self._config.name
        source = self._source(location, task, f"--eval.sets.{name} FILE")
        reader = Reader(self._tasks, name, stock=True) if stock else self.reader
        return self._load(f"eval.sets.{name}", source.test or source.parts, reader)

    def _could_be_for(self, task: str, location: str) -> bool:
        if not TASKS[task].traits.needs_one_of:
            return True
        source = open_source(location, None, f"--eval.sets.{task} FILE", self._config)
        rows = (source.test or source.parts)[0].rows(known_names({}))
        first = (from_verl(r, needs_gold=False) if is_verl(r) else r for _, r in islice(rows, 1))
        return any(could_be_for(task, row) for row in first)

    def _given(self) -> list[DataFile]:
        source = self._source(self._config.eval, self._config.name, "--task.eval FILE")
        return source.test or source.parts

    def _source(self, location: str | list[str], name: str, flag: str) -> Source:
        if isinstance(location, list):
            sources = [self._source(one, name, flag) for one in location]
            untested = [
                one for one, source in zip(location, sources, strict=True) if not source.test
            ]
            if 0 < len(untested) < len(sources) and self._config.eval == "auto":
                raise UsageError(
                    f"{untested[0]} has no test split and others of task.train do, so it would "
                    "never be evaluated. Give task.eval, or give it a [tasks.NAME] of its own."
                )
            parts = _named_apart([part for source in sources for part in source.parts])
            return Source(parts, _named_apart([part for s in sources for part in s.test]))
        task = self._tasks[self._default if name == "auto" else name]
        hub, _, subset = (task.traits.hub or "").partition(":")
        if location != "auto":
            return open_source(location, subset or None, flag, self._config)
        if (rows := task.problems()) is not None:
            generated = DataFile("The task's own problems", OWN, lambda _: number_rows(rows))
            return Source([generated], [])
        if not hub:
            raise UsageError(f"The task {name} has no problems of its own. Give some with {flag}.")
        log.info("Loading %s from the Hugging Face Hub.", hub)
        return open_source(hub, subset or None, flag, self._config)

    def _load(
        self, setting: str, parts: Sequence[DataFile], reader: Reader | None = None
    ) -> list[Problem]:
        key = "eval" if setting == "task.eval" and self._config.eval != "auto" else "train"
        loaded = (reader or self.reader).load([self._select(part, key) for part in parts])
        self.hashes[task_key(self._name, setting)] = loaded.hashes
        problems = with_keys(loaded.problems, self._tasks)
        each = distinct(problems)
        check_sources(self._tasks, each)
        check_unseen(self._tasks[problems[0].kind], each)
        if not self._name:
            return problems
        return map_distinct(lambda p: replace(p, task=self._name, id=self._prefix + p.id), problems)

    def _identities(self, problems: Sequence[Problem]) -> list[tuple[Hashable, ...]]:
        """Two problems are one if they have any of these in common."""
        if (former_key := self._history.former_key) and self._history.is_former(self.hashes):
            return map_distinct(lambda p: (former_key(self._tasks[p.kind], p),), problems)
        return [*map(keys_of, problems)]

    def _without(self, train: list[Problem], held: list[Problem], what: str) -> list[Problem]:
        taken = {key for keys in self._identities(held) for key in keys}
        pairs = zip(train, self._identities(train), strict=True)
        rest = [problem for problem, keys in pairs if taken.isdisjoint(keys)]
        if 0 < (overlap := len(train) - len(rest)) < len(train):
            log.warning(f"{overlap} training problems are also in {what}, and are not trained on.")
        return rest

    def _was_held_out(self, key: str) -> bool:
        return self._prefix + key in self._history.held_out

    def _hold_out(self, problems: list[Problem]) -> tuple[list[Problem], list[Problem]]:
        """Chooses among distinct problems, so that the copies of one stay on the same side."""
        if self._config.split == "file_order":
            return self._in_file_order(problems)
        keys = [keys[0] for keys in self._identities(problems)]
        by_key = dict(zip(keys, problems, strict=True))
        held = {key for key, problem in by_key.items() if self._was_held_out(problem.key)}
        if self._history.is_former(self.hashes):
            held = self._choose_held_out(by_key, History())
        held = held or self._choose_held_out(by_key, self._history)
        self.held_out = [self._prefix + by_key[key].key for key in held]
        train = [p for p, key in zip(problems, keys, strict=True) if key not in held]
        return train, [p for p, key in zip(problems, keys, strict=True) if key in held]

    def _choose_held_out(self, by_key: dict[Hashable, Problem], history: History) -> set[Hashable]:
        count = self._config.holdout
        if count == "auto":
            graded = self._tasks[next(iter(by_key.values())).kind].traits.graded
            count = max(1, min(MAX_HOLDOUT, len(by_key) // 5)) if graded else 0
        if count >= len(by_key):
            raise UsageError(
                f"Holding out {count} of {len(by_key)} problems leaves none to train on. "
                "Add problems, lower task.holdout, or give other problems with --task.eval FILE."
            )
        seen = {k for k, p in by_key.items() if history.has_trained_on(self._tasks[p.kind], p)}
        seed = f"split/{self._config.seed}"
        held = set(_choice(list(by_key), count, seed, lambda key: key not in seen)) - seen
        if count and not held:
            raise UsageError(
                "The model has been trained on every one of these problems, so none can be held "
                "out. Give --task.eval a file that has others, such as the one that these were "
                "chosen from, or set task.holdout and eval.every to 0."
            )
        if held:
            log.info(f"A seeded {len(held)} of {len(by_key)} distinct problems are held out.")
        return held

    def _in_file_order(self, problems: list[Problem]) -> tuple[list[Problem], list[Problem]]:
        sizes = self._tasks[problems[0].kind].traits.file_order_split
        if sizes is None:
            raise UsageError("This task has no split in file order. Set task.split to seeded.")
        if len(problems) < sum(sizes):
            raise UsageError(
                f"This task's split in file order takes {sum(sizes)} problems, not "
                f"{len(problems)}. Set task.split to seeded."
            )
        held = problems[sizes[0] : sum(sizes)]
        return self._without(problems[: sizes[0]], held, "the held-out part"), held


def category_sizes(problems: Iterable[Problem]) -> dict[str, int]:
    return dict(Counter(problem.category or UNCATEGORISED for problem in problems).most_common())


def limit_eval_sets(
    data: Datasets, limit: int, seed: int, evaluated: frozenset[str] = frozenset()
) -> Datasets:
    """Keeps a seeded choice of at most `limit` in each set, and first those `evaluated` before."""
    sets, skipped = {}, {}
    for name, problems in data.sets.items():
        sets[name] = _choice(problems, limit, f"eval/{seed}", lambda p: p.key in evaluated)
        skipped[name] = data.skipped.get(name, 0) + len(problems) - len(sets[name])
        of = f"a seeded {limit} of " if len(problems) > limit else ""
        log.info("Evaluating on %s%d %s problems.", of, len(problems), name or "held-out")
    return replace(data, sets=sets, skipped=skipped)


def _named_apart(parts: list[DataFile]) -> list[DataFile]:
    """Files of one name in two folders would give their problems the same ids."""
    names = Counter(part.name for part in parts)
    return [
        replace(part, name=f"{part.name}-{number}") if names[part.name] > 1 else part
        for number, part in enumerate(parts, 1)
    ]


def _choice(
    items: list[T], count: int, seed: str, is_preferred: Callable[[T], bool] = lambda item: True
) -> list[T]:
    """In their order. A larger count chooses the same ones and more."""
    places = random.Random(seed).sample(range(len(items)), len(items))
    places.sort(key=lambda place: not is_preferred(items[place]))
    return [items[place] for place in sorted(places[:count])]
