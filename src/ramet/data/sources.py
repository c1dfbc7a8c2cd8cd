"""Where rows come from: a file, a folder, a data set on the Hugging Face Hub, or an object."""

import hashlib
import logging
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from ramet.config.task import TaskConfig
from ramet.data.readers import SUFFIXES, Rows, is_data_file, number_rows, read_rows, uncompressed
from ramet.data.tables import table_rows
from ramet.errors import UsageError, first_line, suggestion
from ramet.execution.objects import PREFIX, get_object, is_object

log = logging.getLogger(__name__)

TEST_NAMES = ("test", "validation", "valid", "val", "dev", "eval")
"""Names of a split to evaluate on, the most preferred first."""
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True, slots=True)
class DataFile:
    """One file, or one split of a data set."""

    where: str
    name: str
    """The start of its problems' ids."""
    rows: Callable[[Collection[str]], Rows]
    path: Path | None = None
    subfolder: str | None = None
    root: Path = Path()
    """The folder of a data set that is on this machine."""

    @property
    def folder(self) -> Path:
        """Where the paths in its rows start."""
        return self.path.parent if self.path else self.root


@dataclass(frozen=True, slots=True)
class Source:
    parts: list[DataFile]
    """The training split, or all there is."""
    test: list[DataFile]
    """A split to evaluate on, if it comes with one."""


def open_source(location: str, default_subset: str | None, flag: str, config: TaskConfig) -> Source:
    """`location` is a path or a Hub name; a data set may be followed by :SUBSET and :SPLIT."""
    if is_object(location):
        name, table = location.removeprefix(PREFIX), get_object(location, "The data")
        return Source([_table_part(name, name.removesuffix("_dataset"), table)], [])
    if Path(location).is_file():
        return Source([file_part(Path(location), config.encoding)], [])
    if Path(location).is_fifo() or Path(location).is_char_device():
        copy = file_part(Path(_spool(location).name), config.encoding)
        return Source([replace(copy, where=location, name=Path(location).stem)], [])
    name, subset, split = location, "", ""
    if not Path(location).exists():
        name, subset, split, *_ = [*location.split(":"), "", ""]
    path = Path(name)
    if path.is_dir() and not _is_data_set(path):
        inner = subset or (default_subset if (path / (default_subset or ".")).is_dir() else None)
        return _folder(path / (inner or ""), split, config)
    if path.is_dir() or (_HUB_NAME.fullmatch(name) and not is_data_file(path)):
        return _data_set(name, subset, default_subset, split, flag)
    siblings = map(str, path.parent.glob("[!.]*"))
    raise UsageError(
        f"{location} does not exist.{suggestion(location, siblings)} "
        "Give a file, a folder or a Hub name such as openai/gsm8k."
    )


def file_part(path: Path, encoding: str, root: Path | None = None) -> DataFile:
    inside = path.relative_to(root) if root else Path(path.name)
    name = uncompressed(inside).with_suffix("").as_posix()
    rows = partial(read_rows, path, encoding)
    return DataFile(str(path), name, rows, path, inside.parent.name or None)


@cache
def _spool(pipe: str) -> IO[bytes]:
    """A copy of what a pipe holds, which can be read twice. It lasts as long as the process."""
    copy = tempfile.NamedTemporaryFile(prefix="ramet-", suffix=Path(pipe).suffix)  # noqa: SIM115
    copy.write(Path(pipe).read_bytes())
    copy.flush()
    return copy


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_data_set(folder: Path) -> bool:
    """Whether the folder is a copy of a Hub repository, or was saved by `datasets`."""
    card = folder / "README.md"
    declares = card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()) is not None
    return declares or _was_saved(folder)


def _was_saved(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))


def _folder(folder: Path, split: str, config: TaskConfig) -> Source:
    """A file's split is its name or its subfolder's, after any start that all the files share."""
    parts = [
        file_part(path, config.encoding, folder)
        for path in sorted(folder.rglob("*"))
        if is_data_file(path) and path.name not in _NOT_DATA
        if not any(name.startswith((".", "~$")) for name in path.relative_to(folder).parts)
    ]
    if not parts:
        raise UsageError(f"{folder} holds no file of these kinds: {', '.join(SUFFIXES)}.")
    prefixes = {re.sub(r"[^_.-]*\Z", "", Path(part.name).name) for part in parts}
    shared = prefixes.pop() if len(prefixes) == 1 else ""
    splits: dict[str, list[DataFile]] = {}
    unclear = []
    namesakes = Counter(part.name for part in parts)
    for part in parts:
        words = re.findall(r"([a-z]+?)(?:ing|sets?|data)?(?![a-z])", part.name.lower())
        word = next((word for word in reversed(words) if word in ("train", *TEST_NAMES)), "other")
        exact = rf"(?i)(?:^|/)(?:{re.escape(shared)})?{word}(?:ing|_?data|_?set)?(?:$|[/-]|[._]?\d)"
        unclear += [] if re.search(exact, part.name) else [part.where]
        if namesakes[part.name] > 1:  # a.csv and a.jsonl would give their problems the same ids.
            part = replace(part, name=Path(part.where).relative_to(folder).as_posix())
        if config.strict and "test" in namesakes and re.fullmatch(r"test-\D.*", part.name):
            word = part.name  # It is a further set, as `ramet data` writes one, and no shard.
        splits.setdefault(word, []).append(part)
    if config.strict and unclear and len(splits) > 1:
        raise UsageError(
            f"The name of {unclear[0]} does not say which split it is. Name it or its folder "
            "train, test or validation, or give the files with --task.train and --task.eval."
        )
    if "train" not in splits and "other" in splits:
        splits["train"] = splits.pop("other")
    return _choose_splits(str(folder), splits, split)


def _data_set(name: str, subset: str, default_subset: str | None, split: str, flag: str) -> Source:
    import datasets

    try:
        if _was_saved(Path(name)):
            loaded = datasets.load_from_disk(name)
        else:
            if not subset and default_subset in datasets.get_dataset_config_names(name):
                subset = default_subset or ""
            loaded = datasets.load_dataset(name, subset or None)
    except Exception as error:  # The library and the Hub's client have many kinds of their own.
        raise UsageError(
            f"The data set {name} cannot be loaded ({first_line(error)}). If the Hub is out of "
            f"reach, give a local file or folder: {flag}. Name a subset as {name}:SUBSET."
        ) from error

    tables = loaded if isinstance(loaded, dict) else {"train": loaded}
    root = Path(name) if Path(name).is_dir() else Path()
    splits = {
        str(key): [replace(_table_part(f"{name} ({key})", str(key), table), root=root)]
        for key, table in tables.items()
    }
    return _choose_splits(name, splits, split)


def _table_part(where: str, name: str, table: Any) -> DataFile:
    return DataFile(where, name, lambda _: number_rows(table_rows(table)))


def _choose_splits(where: str, splits: dict[str, list[DataFile]], wanted: str) -> Source:
    test = next((name for name in TEST_NAMES if name in splits), None)
    only = next(iter(splits)) if len(splits) == 1 else None
    main = wanted or only or ("train" if "train" in splits else test)
    if main not in splits:
        raise UsageError(
            f"{where} has the splits {', '.join(splits)}. Choose one as {where}:SUBSET:SPLIT, "
            "where SUBSET may be empty."
        )
    if wanted or main == test:
        test = None
    unused = [part.where for key in splits.keys() - {main, test} for part in splits[key]]
    if unused and not wanted:
        log.warning("Of %s, these are not used: %s.", where, ", ".join(sorted(unused)))
    return Source(splits[main], splits[test] if test else [])
