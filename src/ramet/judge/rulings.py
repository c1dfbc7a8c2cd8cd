"""The judge's answers, and judge.jsonl, which keeps each one that has been paid for."""

import json
import logging
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ramet.errors import first_line

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Ruling:
    """What came of one question, with the cost of all the replies that it took."""

    scores: list[float] | None
    """None if the judge has given no readable verdict."""
    reasons: str
    """Its reply, or else what went wrong."""
    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def cost(self) -> Counter[str]:
        names = ("calls", "prompt_tokens", "completion_tokens")
        return Counter({name: getattr(self, name) for name in names})


class Rulings:
    """A cache that all of a run's processes append to, once the run's folder is there."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._lock = threading.Lock()
        self._by_key: dict[str, Ruling] = {}
        self._unwritten: list[tuple[str, Ruling]] = []
        self._bytes_read = 0
        self._stored_cost = Counter[str]()
        self.own_cost = Counter[str]()
        """Of the questions that this process has asked."""

    def keep_in(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> Ruling | None:
        with self._lock:
            if key not in self._by_key:
                self._read()
            return self._by_key.get(key)

    def add(self, key: str, ruling: Ruling) -> None:
        """One without scores is kept for its cost alone, and its question is asked again."""
        with self._lock:
            if ruling.scores is not None:
                self._by_key[key] = ruling
            if ruling.calls:
                self.own_cost += ruling.cost()
                self._unwritten.append((key, ruling))
                self._write()

    def total_cost(self) -> Counter[str]:
        """Of the whole run, over all its processes and resumes."""
        with self._lock:
            self._write()
            self._read()
            return sum((ruling.cost() for _, ruling in self._unwritten), self._stored_cost)

    def _path(self) -> Path | None:
        is_run = self._folder and (self._folder / "run.json").is_file()
        return self._folder / "judge.jsonl" if self._folder and is_run else None

    def _write(self) -> None:
        if not (self._unwritten and (path := self._path())):
            return
        lines = "".join(json.dumps({"key": k, **asdict(r)}) + "\n" for k, r in self._unwritten)
        try:
            with path.open("a+b", buffering=0) as file:
                file.seek(max(0, file.seek(0, 2) - 1))
                is_torn = file.read(1) not in (b"", b"\n")  # By a kill in the middle of a line.
                file.write(("\n" * is_torn + lines).encode())
        except OSError as error:
            message = f"The judge's verdicts cannot be kept in {path} ({first_line(error)})."
            log.warning(message, extra={"once": "judge's cache"})
        else:
            self._unwritten.clear()

    def _read(self) -> None:
        """The lines that any process has added since the last time."""
        if not ((path := self._path()) and path.is_file()):
            return
        with path.open("rb") as file:
            file.seek(self._bytes_read)
            for line in (line for line in file if line.endswith(b"\n")):
                self._bytes_read += len(line)
                with suppress(ValueError, TypeError, KeyError, AttributeError):
                    stored = json.loads(line)
                    key, ruling = stored.pop("key"), Ruling(**stored)
                    self._stored_cost += ruling.cost()
                    if ruling.scores is not None:
                        self._by_key.setdefault(key, ruling)
