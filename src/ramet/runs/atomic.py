"""Writing so that a kill, a power cut or a full disk leaves the old or the new, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ramet.errors import StorageError, first_line

_PARTIAL, _OLD, _DISCARDED = ".partial", ".old-", ".discarded"


def write_atomic(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}{_PARTIAL}")
    with _storing(path, partial):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        _sync(partial)
        partial.replace(path)


def append(path: Path, text: str) -> None:
    """A kill can leave the start of the text, which whoever reads the file must allow for."""
    with _storing(path):
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
        _sync(path)


@contextmanager
def replace_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `path` only once it is complete and on the disk."""
    partial, old = path.with_name(_PARTIAL), path.with_name(_OLD + path.name)
    with _storing(path, partial):
        recover(path.parent)
        partial.mkdir(parents=True)
        yield partial
        for written in (*partial.rglob("*"), partial):
            _sync(written)
        if path.exists():
            path.rename(old)
        partial.rename(path)
        _sync(path.parent)
        remove(old)


def remove(path: Path) -> None:
    """Renames first, so that a kill cannot leave half a folder under a name that is looked for."""
    discarded = path.with_name(_DISCARDED)
    _delete(discarded)
    if path.exists():
        _delete(path.rename(discarded))


def recover(folder: Path) -> None:
    """Clears what a killed process left in a folder, and puts back what it was replacing."""
    for leftover in (*folder.glob(f"*{_PARTIAL}*"), folder / _DISCARDED):
        if leftover.name.startswith("."):
            _delete(leftover)
    for old in list(folder.glob(f"{_OLD}*")):
        path = old.with_name(old.name.removeprefix(_OLD))
        if path.exists():
            remove(old)
        else:
            old.rename(path)


@contextmanager
def _storing(path: Path, partial: Path | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # tokenizers raises a bare Exception when it cannot write.
        if not isinstance(error, OSError | SafetensorError) and type(error) is not Exception:
            raise
        if partial is not None:
            _delete(partial)
        reason = getattr(error, "strerror", None) or first_line(error)
        raise StorageError(
            f"{path} cannot be written: {reason}. What was saved before is intact. If the disk is "
            "full, make room or move the run folder to another, and run the same command again."
        ) from error


def _delete(path: Path) -> None:
    if path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _sync(path: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
