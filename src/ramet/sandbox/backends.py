"""The two ways to start the fork server so that it can read Python's own files and no others."""

import json
import shutil
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ramet.sandbox.program import PACKAGES

SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
SERVER = Path(__file__).with_name("server.py").resolve()
PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
"""The interpreter itself, and not the one of a virtual environment."""
LIBRARY_FOLDER = Path(sysconfig.get_path("stdlib")).parent


def sandlock() -> list[str]:
    """Landlock, which needs Linux 6.12. The server confines itself before it runs any code."""
    hidden = _installed_packages()
    readable = [path for folder in _libraries() for path in _without(folder, hidden)]
    readable += _package_folders()
    return _server(sandlock=_parent_folder("sandlock"), readable=[*map(str, readable)])


def bubblewrap(*options: str) -> list[str]:
    """A mount namespace that holds only those files.

    The network and other processes are left to seccomp. Under gVisor, bubblewrap cannot set up a
    network namespace, and a process in a pid namespace cannot be found from outside it.
    """
    if (program := shutil.which("bwrap")) is None:
        raise OSError("it is not installed")
    command = [program, *options, "--unshare-ipc", "--cap-drop", "ALL"]
    for path in [*_libraries(), PYTHON, SERVER]:
        command += ["--ro-bind", str(path), str(path)]
    for library in _libraries():  # /lib is often a link to /usr/lib, and is then mounted twice.
        for folder in _installed_packages():
            if folder.is_relative_to(library.resolve()):
                command += ["--tmpfs", str(library / folder.relative_to(library.resolve()))]
    for path in _package_folders():
        command += ["--ro-bind", str(path), str(path)]
    return [*command, "--remount-ro", "/", "--chdir", "/", *_server()]


BACKENDS: dict[str, Callable[[], list[str]]] = {
    "sandlock": sandlock,
    "bubblewrap": partial(bubblewrap, "--unshare-user"),
    "bubblewrap as root": bubblewrap,  # Under gVisor, it cannot mount inside a user namespace.
}
"""Each gives the server's command. The first that proves to confine is used."""


def _server(**settings: object) -> list[str]:
    packages = {name: _parent_folder(name) for name in PACKAGES if find_spec(name)}
    return [str(PYTHON), "-SPB", str(SERVER), json.dumps({"packages": packages, **settings})]


def _parent_folder(package: str) -> str:
    if (spec := find_spec(package)) is None or spec.origin is None:
        raise OSError(f"the package {package} is not installed")
    return str(Path(spec.origin).resolve().parents[1])


def _package_folders() -> list[Path]:
    """A wheel keeps its shared libraries in NAME.libs."""
    folders = [Path(_parent_folder(name), name) for name in PACKAGES if find_spec(name)]
    folders += [folder.with_suffix(".libs") for folder in folders]
    return [folder for folder in folders if folder.exists()]


def _libraries() -> list[Path]:
    """The system's and the interpreter's."""
    paths = [*map(Path, SYSTEM_LIBRARIES), LIBRARY_FOLDER, LIBRARY_FOLDER.resolve()]
    return [path for path in dict.fromkeys(paths) if path.exists()]


def _installed_packages() -> list[Path]:
    """Their folders can lie among the libraries, and may hold the user's own code or data."""
    folders = map(Path, site.getsitepackages([sys.base_prefix, sys.prefix]))
    return sorted({folder.resolve() for folder in folders if folder.exists()})


def _without(path: Path, hidden: Sequence[Path]) -> Iterator[Path]:
    """Landlock can only allow, so a folder with something hidden in it is given entry by entry."""
    path = path.resolve()
    if not any(folder.is_relative_to(path) for folder in hidden):
        yield path
    elif path not in hidden:
        for entry in path.iterdir():
            if not entry.is_symlink():  # What it points to is allowed where it lies, or not at all.
                yield from _without(entry, hidden)
