"""Progress and warnings: a live bar in a terminal or a notebook, and plain lines in a pipe."""

import html
import logging
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TextColumn

from ramet.errors import ClusterError, StorageError, UsageError, about_task
from ramet.utils.redact import hide_credentials, hide_folders

log = logging.getLogger(__name__)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Display(logging.Handler):
    """The log handler that shows progress and warnings, and keeps them for the run's log file.

    Lines logged with `extra={"routine": True}` repeat the bar, so a terminal is spared them. Of
    those with `extra={"once": KIND}`, only the first of each kind is shown and kept.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cell = CellOutput() if in_notebook() else None
        self._next_drawing = 0.0
        plain: dict[str, Any] = {"highlight": False, "markup": False, "emoji": False}
        if self._cell:  # A notebook shows standard error in red, and a terminal's bar as noise.
            self._console = Console(force_jupyter=False, force_terminal=False, **plain)
        else:
            self._console = Console(stderr=True, **plain)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._logger = logging.getLogger("ramet")
        self._unwritten: list[str] = []
        self._file: Path | None = None
        self._phases: list[Phase] = []
        self._kinds_shown: set[str] = set()

    @contextmanager
    def showing(self) -> Iterator["Display"]:
        level, propagate = self._logger.level, self._logger.propagate
        self._logger.addHandler(self)
        self._logger.setLevel(logging.INFO)
        self._logger.propagate = False
        try:
            yield self
        finally:
            self._logger.removeHandler(self)
            self._logger.setLevel(level)
            self._logger.propagate = propagate

    def log_to(self, path: Path) -> None:
        """Appends to this file what was logged so far, and all that follows."""
        self._file = path

    def emit(self, record: logging.LogRecord) -> None:
        if kind := getattr(record, "once", ""):
            if kind in self._kinds_shown:
                return
            self._kinds_shown.add(kind)
        warning = record.levelno >= logging.WARNING
        text = ("Warning: " if warning else "") + hide_credentials(about_task(record.getMessage()))
        self._draw_in_cell()
        if not ((self._console.is_terminal or self._cell) and getattr(record, "routine", False)):
            style = "yellow" if warning else None
            self._console.print(escape_control(text), style=style, soft_wrap=True)
        self._write(text)

    def log_error(self, error: BaseException) -> None:
        """Into the file only: whoever catches the error shows it."""
        if isinstance(error, KeyboardInterrupt):
            text = "Interrupted."
        elif isinstance(error, UsageError | StorageError | ClusterError):
            text = f"Stopped: {error}"
        else:
            text = "".join(traceback.format_exception(error)).rstrip()
        self._write(hide_credentials(text))

    def _write(self, text: str) -> None:
        """A log is passed around, so it has no absolute paths."""
        self._unwritten.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {escape_control(text)}\n")
        if self._file is None:
            return
        # A full disk is reported when something that matters more cannot be written.
        with suppress(OSError):
            with self._file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(map(hide_folders, self._unwritten))
            self._unwritten.clear()

    @contextmanager
    def phase(self, name: str, total: int | None = None, done: int = 0) -> Iterator["Phase"]:
        phase = Phase(self._progress, name, total, done)
        self._phases.append(phase)
        self._progress.start()
        try:
            yield phase
        finally:
            self._progress.remove_task(self._phases.pop().task)
            if not self._phases and not self._progress.disable:
                self._progress.stop()
            self._draw_in_cell()

    def count_tokens(self, count: int) -> None:
        if self._phases:
            self._phases[-1].count_tokens(count)
        if time.monotonic() >= self._next_drawing:
            self._draw_in_cell()

    def _draw_in_cell(self) -> None:
        if self._cell:
            self._next_drawing = time.monotonic() + 0.5
            self._cell.show("".join(map(_html_bar, self._progress.tasks)))


def _html_bar(task: Task) -> str:
    value = f' value="{task.completed:g}" max="{task.total:g}"' if task.total else ""
    name, status = html.escape(task.description), html.escape(task.fields["status"])
    return f"<div>{name} <progress{value}></progress> {status}</div>"


class CellOutput:
    """One output of a notebook's cell, which is replaced in place. It needs no widgets."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown = ""

    def show(self, markup: str) -> None:
        from IPython.display import HTML, display

        if markup != self._shown and self._handle:
            self._handle.update(HTML(markup))
        elif markup != self._shown:
            self._handle = display(HTML(markup), display_id=True)
        self._shown = markup


@contextmanager
def quietly(level: int = logging.ERROR) -> Iterator[None]:
    """Hides what is logged below `level`, for work that is only being repeated."""
    logger = logging.getLogger("ramet")
    level_before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(level_before)


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return getattr(shell, "kernel", None) is not None


class Phase:
    """One bar. Without a total it counts generated tokens instead."""

    def __init__(self, progress: Progress, name: str, total: int | None, done: int) -> None:
        self._progress = progress
        self._name = name
        self._total, self._first = total, done
        self._start = time.monotonic()
        self._tokens = 0
        status = "" if total is None else f"{done}/{total}"
        self.task = progress.add_task(name, total=total, completed=done, status=status)

    def reached(self, done: int, note: str) -> None:
        seconds_each = (time.monotonic() - self._start) / (done - self._first)
        left = duration(seconds_each * ((self._total or done) - done))
        status = f"{done}/{self._total}  {note}  {left} left"
        self._progress.update(self.task, completed=done, status=escape_control(status))
        log.info("%s %s", self._name, status, extra={"routine": True})

    def count_tokens(self, count: int) -> None:
        self._tokens += count
        if self._total is None:
            rate = self._tokens / max(time.monotonic() - self._start, 1e-9)
            self._progress.update(self.task, status=f"{self._tokens:,} tokens  {rate:.0f} tokens/s")


def show(text: str, file: TextIO | None = None) -> None:
    """Prints text that may hold a path, a model's words or a key."""
    print(escape_control(hide_credentials(text)), file=file)


def escape_control(text: str) -> str:
    """A reward's error can quote a model's text, which must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
