"""How ramet writes and removes files.

A kill, a power cut or a full disk leaves the old or the new, never a part. And only ramet's own
files are removed or replaced: a hidden manifest has the checksums of what it put in a folder.
"""

import filecmp
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ramet.errors import StorageError, UsageError, first_line

log = logging.getLogger(__name__)

MANIFEST = ".ramet-files.json"
DEPENDANTS = ".ramet-needed-by"
STATE, CHECKSUMS = "state.json", "checksums.json"
"""The files that every checkpoint has."""
MODEL_WEIGHTS = (
    "adapter_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
)
_PARTIAL, _OLD, _DISCARDED = ".ramet-partial-", ".ramet-old-", ".ramet-discarded-"
_SCRATCH = ".ramet-scratch-"
_SWEEP = "import shutil, sys; sys.stdin.readline(); shutil.rmtree(sys.argv[1], ignore_errors=True)"
"""A program that removes a folder when its parent sends it a line, or dies."""


def write_atomic(path: Path, text: str | bytes) -> None:
    """Only for a name that the format of a run's or a study's folder gives to ramet."""
    partial = path.with_name(_PARTIAL + path.name)
    with _storing(path, partial):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(text.encode() if isinstance(text, str) else text)
        _sync(partial)
        partial.replace(path)


def append(path: Path, text: str) -> None:
    """A kill can leave the start of the text, which whoever reads the file must allow for."""
    with _storing(path):
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
        _sync(path)


@contextmanager
def writing_into(
    folder: Path,
    *,
    stale: Iterable[str] = (),
    is_ours: Callable[[Path], bool] = lambda _: False,
    is_large: bool = True,
) -> Iterator[Path]:
    """A scratch folder, whose files then move into `folder`. If one may not, none does.

    Args:
        folder: It is made if it is missing, and may hold files of the user's.
        stale: Patterns of files that must not remain beside the new ones.
        is_ours: Tells ramet's files by their content, where no manifest lists them.
        is_large: Whether what a kill leaves must go at once, and not only with the next write.
    """
    with _storing(folder), _scratch(folder, is_swept=is_large) as scratch:
        yield scratch
        _sync_all(scratch)
        new = checksums(scratch)
        manifest = _read(folder / MANIFEST)
        outdated = {name for pattern in stale for name in _names(folder, pattern)} - new.keys()
        for name in sorted(new.keys() | outdated):
            path = folder / name
            if not is_foreign(folder, name) or (name not in manifest and is_ours(path)):
                continue
            if not path.is_file() or checksum(path) != new.get(name):
                raise UsageError(
                    f"{path} is in the way, and ramet did not write it or it has been edited "
                    "since. Move it, or choose another place. Nothing has been changed."
                )
            del new[name]  # It is what would be written, and stays the user's.
        # A kill leaves each file with its old checksum or its new one, so both are listed first.
        both = {name: [*manifest.get(name, []), total] for name, total in new.items()}
        write_atomic(folder / MANIFEST, json.dumps(manifest | both))
        for name in outdated:
            (folder / name).unlink()
        for name in new:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(folder / name)
        left = {name: manifest[name] for name in manifest.keys() - outdated}
        write_atomic(folder / MANIFEST, json.dumps(left | {n: [t] for n, t in new.items()}))


def is_foreign(folder: Path, name: str) -> bool:
    """Whether something has this name in the folder, other than a file as ramet wrote it."""
    path = folder / name
    if path.is_symlink() or not path.is_file():
        return os.path.lexists(path) or any(parent.is_file() for parent in path.parents)
    written = _read(folder / MANIFEST).get(name)
    return not written or checksum(path) not in written


def claim(folder: Path, patterns: Iterable[str] = ("**/*",)) -> None:
    """Records that ramet wrote these files, unless the folder has a manifest already."""
    if not (folder / MANIFEST).exists() and not _checkpoint_files(folder):
        names = (name for pattern in patterns for name in _names(folder, pattern))
        write_atomic(folder / MANIFEST, json.dumps({n: [checksum(folder / n)] for n in names}))


def add_dependant(folder: Path, run: Path) -> None:
    """Notes in a model's folder that a run or adapter needs it. Without a manifest, it is safe."""
    if (folder / MANIFEST).is_file() and run.resolve() not in dependants(folder):
        with suppress(OSError):  # What cannot be written in cannot be replaced either.
            append(folder / DEPENDANTS, os.path.relpath(run.resolve(), folder.resolve()) + "\n")


def dependants(folder: Path) -> list[Path]:
    """The runs and adapters that started from the model in this folder, and are still there."""
    file = folder / DEPENDANTS
    lines = file.read_text(encoding="utf-8").splitlines() if file.is_file() else []
    return [run for line in lines if (run := (folder / line).resolve()).is_dir()]


def checksums(folder: Path) -> dict[str, int]:
    return {name: checksum(folder / name) for name in _names(folder)}


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total


@contextmanager
def replace_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `path` only once it is complete and on the disk.

    What the user has put in the folder that it replaces moves over into it.
    """
    partial = path.with_name(_PARTIAL + path.name)
    with _storing(path, partial):
        recover(path.parent)
        partial.mkdir(parents=True)
        yield partial
        claim(partial)
        _sync_all(partial)
        if path.is_symlink() or path.is_file():
            _set_aside(path, path)
        elif path.exists():
            path.rename(path.with_name(_OLD + path.name))
        partial.rename(path)
        _sync(path.parent)
        recover(path.parent)


def remove(path: Path) -> None:
    """Removes ramet's files from a folder, and the folder too if it holds nothing else.

    It renames first, so that a kill cannot leave half of them under a name that is looked for.
    """
    if path.is_dir() and not path.is_symlink():
        _clear(path.rename(path.with_name(_DISCARDED + path.name)), path)


def recover(folder: Path) -> None:
    """Clears what a killed process left in a folder, and puts back what it was replacing."""
    for partial in folder.glob(f"{_PARTIAL}*"):
        _delete(partial)
    for prefix in (_OLD, _DISCARDED):
        for old in list(folder.glob(f"{prefix}*")):
            path = old.with_name(old.name.removeprefix(prefix))
            if prefix == _OLD and not path.exists():
                old.rename(path)
            else:
                _clear(old, path)


def _clear(old: Path, path: Path) -> None:
    """Deletes ramet's files in `old`, which was called `path`, and moves all else back there."""
    listed = [MANIFEST, *_checkpoint_files(old)]
    names = [name for name in _names(old) if name in listed or not is_foreign(old, name)]
    for name in sorted(names, key=lambda name: name in (MANIFEST, CHECKSUMS)):  # Those go last.
        (old / name).unlink()
        with suppress(OSError):  # It is not empty yet.
            (old / name).parent.rmdir()
    for entry in list(old.glob("*")):
        place = path / entry.name
        path.mkdir(exist_ok=True)
        is_copy = entry.is_file() and place.is_file() and filecmp.cmp(entry, place, shallow=False)
        if is_copy or not os.path.lexists(place):
            entry.replace(place)
        else:
            _set_aside(entry, place)
    with suppress(FileNotFoundError):  # It has gone with its last file.
        old.rmdir()


def _set_aside(entry: Path, place: Path) -> None:
    """Keeps something of the user's beside the place that ramet needs."""
    kept = place
    while os.path.lexists(kept):
        kept = kept.with_name(f"{kept.name}.kept")
    entry.rename(kept)
    log.warning("%s was not as ramet had written it, so that is kept as %s.", place, kept.name)


def _names(folder: Path, pattern: str = "**/*") -> list[str]:
    """The paths, within the folder, of the files and links that match."""
    paths = (path for path in folder.glob(pattern) if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _checkpoint_files(folder: Path) -> list[str]:
    """The files that a checkpoint lists. One that has changed is damaged, and not edited."""
    listed = _read(folder / CHECKSUMS)
    return [*listed, CHECKSUMS] if isinstance(listed.get(STATE), int) else []


def _read(manifest: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(manifest.read_bytes()))
    return {}


@contextmanager
def _scratch(folder: Path, *, is_swept: bool) -> Iterator[Path]:
    """A hidden folder inside `folder`. One that `is_swept` goes even if this process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f"{_SCRATCH}*"):  # As after a power cut.
        with suppress(Timeout), FileLock(leftover / "lock", timeout=0):
            shutil.rmtree(leftover, ignore_errors=True)
    home = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=folder.absolute()))
    command = [sys.executable, "-I", "-S", "-c", _SWEEP, str(home)]
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        if is_swept:
            sweeper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            stack.callback(sweeper.communicate, b"\n")
        stack.enter_context(FileLock(home / "lock"))
        (home / "files").mkdir()
        yield home / "files"


@contextmanager
def _storing(path: Path, partial: Path | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # tokenizers raises a bare Exception when it cannot write.
        is_storage = isinstance(error, OSError | SafetensorError) or type(error) is Exception
        if not is_storage or isinstance(error, StorageError):
            raise
        if partial is not None:
            _delete(partial)
        reason = getattr(error, "strerror", None) or first_line(error)
        raise StorageError(
            f"{path} cannot be written: {reason}. What was saved before is intact. If the disk is "
            "full, make room or move the folder to another, and run the same command again."
        ) from error


def _delete(path: Path) -> None:
    if path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _sync_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        _sync(path)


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
