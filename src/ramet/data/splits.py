"""A run's problems, split so that training never sees the ones it is evaluated on."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ramet.data.content import check_unseen
from ramet.data.keys import History, all_keys, keys_of, with_keys
from ramet.data.problems import OWN, Reader
from ramet.data.readers import number_rows
from ramet.data.sources import DataFile, Source, open_source
from ramet.errors import UsageError
from ramet.interop.verl import check_sources
from ramet.tasks.registry import GRADED, STOCK, Tasks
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


class Splitter:
    """Loads a run's problems, and splits them into training and evaluation."""

    def __init__(
        self,
        tasks: Tasks,
        sets: Mapping[str, str],
        category: str,
        history: History | None = None,
        select: Callable[[DataFile, str], DataFile] = lambda part, key: part,
    ) -> None:
        """`sets` is eval.sets, `category` is curriculum.category, and `history` is the model's.

        `select` leaves only this task's rows in a file that `train` or `eval` has named.
        """
        self._select = select
        config = tasks.config
        self._config, self._tasks, self._sets = config, tasks, sets
        self._history = history or History()
        self._default = "environment" if config.environment else "countdown"
        no_data = config.name == config.train == config.eval == "auto"
        self._reader = Reader(tasks, self._default if no_data else config.name, category)
        self._hashes: dict[str, list[str]] = {}
        self._held_out: frozenset[str] = frozenset()

    def for_training(self) -> Datasets:
        """The evaluation sets are whole, so that eval.problems changes no split."""
        train, held = self._split()
        further = self._further_sets()
        sets = ({MAIN_SET: held} if held else {}) | further
        for name, problems in further.items():
            train = self._without(train, problems, f"the evaluation set {name}")
        if not train:
            raise UsageError("Every training problem is in eval.sets. Train on other problems.")
        limit = self._config.limit
        if limit and len(train) > limit:
            log.info(
                "Of %d training problems, a seeded %d are kept (task.limit).", len(train), limit
            )
            train = _choice(train, limit, f"limit/{self._config.seed}")
        log.info("There are %d training problems.", len(train))
        if len(sizes := category_sizes(train)) > 1:
            listed = ", ".join(f"{name} ({count})" for name, count in [*sizes.items()][:20])
            log.info(
                f"Their {len(sizes)} categories: {listed}{', ...' if len(sizes) > 20 else '.'}"
            )
        if self._tasks[train[0].kind].traits.benchmark:
            log.warning(
                "This trains on the benchmark %s, so the model's score on it will mean nothing. "
                "To evaluate on all of it, train on other problems and add it to eval.sets.",
                train[0].kind,
            )
        is_verbatim = self._tasks[train[0].kind].traits.verbatim  # TRL's scripts go on regardless.
        data = self._unseen(
            sets,
            History() if self._is_as_before() else self._history.after(train),
            may_empty=is_verbatim,
        )
        return replace(data, train=train, bad_rows=self._reader.bad_rows)

    def for_evaluation(self) -> Datasets:
        problems, history = self._to_evaluate(), self._history
        # Under TRL, an evaluation before training is to be of the same problems as one after it.
        if problems and self._tasks[problems[0].kind].traits.verbatim:
            history = history.after(self._split()[0])
        return self._unseen({MAIN_SET: problems} | self._further_sets(), history)

    def for_sets(self) -> Datasets:
        """Those of eval.sets alone, beside a mix."""
        if name := next((name for name in self._sets if name not in GRADED), None):
            raise UsageError(
                f"Nothing says which task grades eval.sets.{name}. Make it [tasks.{name}], with "
                "the file as `eval` and a `weight` of 0."
            )
        return self._unseen(self._further_sets(), self._history)

    def _unseen(
        self, sets: Mapping[str, list[Problem]], history: History, *, may_empty: bool = False
    ) -> Datasets:
        """The evaluation sets without what the model has been, or is to be, trained on."""
        kept, skipped = {}, {}
        for name, problems in sets.items():
            unseen = [p for p in problems if not history.has_trained_on(self._tasks[p.kind], p)]
            if problems and not (unseen or may_empty):
                raise UsageError(
                    f"The model is trained on every problem of {name or 'the evaluation'}, so its "
                    "score would mean nothing. Evaluate on others, or do without an evaluation."
                )
            skipped[name] = len(problems) - len(unseen)
            if skipped[name]:
                log.warning(
                    f"The model is trained on {skipped[name]} of these problems, or was chosen by "
                    f"them, so they are left out of {name or 'the evaluation'}."
                )
            if unseen:
                kept[name] = self._share_ids(unseen)
        return Datasets([], kept, self._hashes, skipped, held_out=self._held_out)

    def _is_as_before(self) -> bool:
        """Whether this is the very data that an earlier release split, in its own way."""
        return all(entry in self._history.former_hashes for entry in self._hashes.items())

    def _identities(self, problems: Sequence[Problem]) -> list[tuple[Hashable, ...]]:
        """Two problems are one if they have any of these in common."""
        if not ((former_key := self._history.former_key) and self._is_as_before()):
            return [*map(keys_of, problems)]
        keys = {id(p): (former_key(self._tasks[p.kind], p),) for p in distinct(problems)}
        return [keys[id(problem)] for problem in problems]

    def _share_ids(self, problems: list[Problem]) -> list[Problem]:
        """Rows that ask the same and have the same answer are one problem, in an interval too."""
        firsts: dict[Hashable, str] = {}
        shared = {}
        for problem in distinct(problems):
            gold = self._tasks[problem.kind].gold(problem.row)
            same = id(problem) if gold is None else (problem.key, repr(gold))
            shared[id(problem)] = replace(problem, id=firsts.setdefault(same, problem.id))
        return [shared[id(problem)] for problem in problems]

    def _split(self) -> tuple[list[Problem], list[Problem]]:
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
        log.warning("All training problems are also in task.eval, so a part of them is held out.")
        return self._hold_out(train)

    def _to_evaluate(self) -> list[Problem]:
        """Of a benchmark, that is all of it, unless the run has held out a part."""
        config = self._config
        if config.eval != "auto":
            return self._load("task.eval", self._given())
        source = self._source(config.train, config.name, "--task.eval FILE")
        if source.test:
            return self._load("task.eval", source.test)
        problems = self._load("task.train", source.parts)
        is_benchmark = self._tasks[problems[0].kind].traits.benchmark and config.split == "seeded"
        if is_benchmark and self._history.held_out.isdisjoint(all_keys(problems)):
            return problems
        return self._hold_out(problems)[1]

    def _given(self) -> list[DataFile]:
        source = self._source(self._config.eval, self._config.name, "--task.eval FILE")
        return source.test or source.parts

    def _further_sets(self) -> dict[str, list[Problem]]:
        sets = {}
        for name, location in self._sets.items():
            stock = name in GRADED
            if location == "auto" and not stock:
                raise UsageError(
                    f"eval.sets has {name!r}, which is no task. Name one of {', '.join(GRADED)}, "
                    f"or give its problems: --eval.sets.{name} FILE."
                )
            if stock and self._config.environment:
                raise UsageError(
                    f"eval.sets has the task {name}, which cannot be played in task.environment. "
                    f"After the run, use: ramet eval RUN --task.name {name}"
                )
            task = STOCK + name if stock else self._config.name
            source = self._source(location, task, f"--eval.sets.{name} FILE")
            reader = Reader(self._tasks, name, stock=True) if stock else self._reader
            sets[name] = self._load(f"eval.sets.{name}", source.test or source.parts, reader)
        return sets

    def _source(self, location: str | list[str], name: str, flag: str) -> Source:
        if isinstance(location, list):
            sources = [self._source(one, name, flag) for one in location]
            parts = _named_apart([part for source in sources for part in source.parts])
            return Source(parts, _named_apart([part for s in sources for part in s.test]))
        task = self._tasks[self._default if name == "auto" else name]
        hub, _, subset = (task.traits.hub or "").partition(":")
        if location != "auto":
            return open_source(location, subset or None, flag, self._config)
        if (rows := task.problems()) is not None:
            return Source(
                [DataFile("The task's own problems", OWN, lambda _: number_rows(iter(rows)))], []
            )
        if not hub:
            raise UsageError(f"The task {name} has no problems of its own. Give some with {flag}.")
        log.info("Loading %s from the Hugging Face Hub.", hub)
        return open_source(hub, subset or None, flag, self._config)

    def _load(
        self, setting: str, parts: Sequence[DataFile], reader: Reader | None = None
    ) -> list[Problem]:
        key = "eval" if setting == "task.eval" and self._config.eval != "auto" else "train"
        loaded = (reader or self._reader).load([self._select(part, key) for part in parts])
        self._hashes[setting] = loaded.hashes
        problems = with_keys(loaded.problems, self._tasks)
        check_sources(self._tasks, distinct(problems))
        check_unseen(self._tasks[problems[0].kind], distinct(problems))
        return problems

    def _without(self, train: list[Problem], held: list[Problem], what: str) -> list[Problem]:
        taken = {key for keys in self._identities(held) for key in keys}
        pairs = zip(train, self._identities(train), strict=True)
        rest = [problem for problem, keys in pairs if taken.isdisjoint(keys)]
        if 0 < (overlap := len(train) - len(rest)) < len(train):
            log.warning(
                "%d training problems are also in %s, and are not trained on.", overlap, what
            )
        return rest

    def _hold_out(self, problems: list[Problem]) -> tuple[list[Problem], list[Problem]]:
        """Chooses among distinct problems, so that the copies of one stay on the same side."""
        if self._config.split == "file_order":
            return self._in_file_order(problems)
        keys = [keys[0] for keys in self._identities(problems)]
        by_key = dict(zip(keys, problems, strict=True))
        held = {key for key, problem in by_key.items() if problem.key in self._history.held_out}
        if not held or self._is_as_before():
            held = self._choose_held_out(by_key)
        self._held_out = frozenset(by_key[key].key for key in held)
        train = [p for p, key in zip(problems, keys, strict=True) if key not in held]
        return train, [p for p, key in zip(problems, keys, strict=True) if key in held]

    def _choose_held_out(self, by_key: Mapping[Hashable, Problem]) -> set[Hashable]:
        count, history = self._config.holdout, History() if self._is_as_before() else self._history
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
                "out. Give others as --task.eval, or set task.holdout and eval.every to 0."
            )
        if held:
            among = (
                f", among the {len(by_key) - len(seen)} that are new to the model" if seen else ""
            )
            log.info(
                f"A seeded {len(held)} of {len(by_key)} distinct problems are held out{among}."
            )
        return held

    def _in_file_order(self, problems: list[Problem]) -> tuple[list[Problem], list[Problem]]:
        sizes = self._tasks[problems[0].kind].traits.file_order_split
        if sizes is None or len(problems) < sum(sizes):
            need = (
                f"takes {sum(sizes)} problems, not {len(problems)}" if sizes else "does not exist"
            )
            raise UsageError(f"This task's split in file order {need}. Set task.split to seeded.")
        held = problems[sizes[0] : sum(sizes)]
        log.info(
            "The split in file order uses the first %d of %d problems.", sum(sizes), len(problems)
        )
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
        if (count := len({problem.id for problem in sets[name]})) < len(sets[name]):
            log.info("Of those, %d are distinct. The copies of one count once together.", count)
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
