"""Runs a user's file so that it imports the modules beside it, whatever else has their names.

Python keeps one module for each name. A neighbour has its plain name if Python would find it under
that, so that pickles and other processes know it. Otherwise it goes into a package for its folder.
"""

import builtins
import importlib
import os
import sys
import zlib
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_folders: dict[str, list[str]] = {}
"""For each top-level module of the user's, the folders in which its imports are looked for."""
_added: set[str] = set()
"""The entries of `sys.path` that are there for a user's file. A final slash sets them apart."""


def top_folder(file: Path) -> Path:
    """The folder of the outermost package which holds the file, or else the file's own."""
    folder = file.parent
    while _is_package(folder) and _is_package(folder.parent):
        folder = folder.parent
    return folder


def run_file(path: Path) -> ModuleType:
    """Under a name of our own, so that a file called json.py does not replace that module."""
    top = top_folder(path)
    root = top.parent if _is_package(top) and "." not in top.name else top
    folders = list(dict.fromkeys([str(root), str(path.parent)]))
    _added.update(os.path.join(folder, "") for folder in folders)
    sys.path += sorted(_added.difference(sys.path))
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _forget_edited(folders)
    module = ModuleType(f"ramet_user_file_{zlib.crc32(bytes(path)):08x}")
    module.__package__ = ".".join([_package(folders), *path.parent.relative_to(root).parts])
    sys.modules[module.__name__] = module
    _Loader(module.__name__, str(path), folders).exec_module(module)
    return module


class _Loader(SourceFileLoader):
    """Gives a module an `import` statement that looks in these folders first."""

    def __init__(self, name: str, path: str, folders: list[str]) -> None:
        super().__init__(name, path)
        self.folders = folders
        self.source = self.get_data(path)

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = self.path
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        # Compiled afresh: cached bytecode can outlive an edit that was made within a second.
        exec(compile(self.source, self.path, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        prefix = "" if level else self._prefix(name)
        module = __import__(prefix + name, globals, locals, fromlist, level)
        if module is importlib:  # Its `import_module` does not go through an `import` statement.
            module = ModuleType("importlib")
            vars(module).update(__getattr__=partial(getattr, importlib), import_module=self._load)
        return sys.modules[prefix + name.partition(".")[0]] if prefix and not fromlist else module

    def _load(self, name: str, package: str | None = None) -> ModuleType:
        prefix = "" if name.startswith(".") else self._prefix(name)
        return importlib.import_module(prefix + name, package)

    def _prefix(self, name: str) -> str:
        """What has to come before a module's name for it to be the one that this file means."""
        top = name.partition(".")[0]
        near = PathFinder.find_spec(top, self.folders)
        loaded = sys.modules.get(top)
        usual = _places(getattr(loaded, "__spec__", None) if top in sys.modules else find_spec(top))
        reachable = {os.path.abspath(entry) for entry in sys.path if entry not in _added}
        # Python may know the name only as another user file's neighbour.
        if (usual - reachable - set(self.folders)) & set(map(os.path.abspath, _added)):
            if near is None:
                raise ModuleNotFoundError(f"No module named {top!r}", name=top)
            return f"{_package(self.folders)}."
        if near is None or near.origin == self.path:
            return ""
        if usual == _places(near):
            _folders[top] = self.folders
            return ""
        # As in Python, neither a bare folder nor a file inside a package hides another module.
        is_hidden = near.origin is None or all(map(_is_package, _places(near)))
        is_hidden &= bool(usual) or top in sys.stdlib_module_names
        return "" if is_hidden else f"{_package(self.folders)}."


class _Finder:
    """Has the user's modules loaded by `_Loader`."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        folders = _folders.get(name.partition(".")[0])
        spec = PathFinder.find_spec(name, path) if folders else None
        if folders and spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, folders)
        return spec


def _package(folders: list[str]) -> str:
    """The name of a package that holds the modules in these folders."""
    name = f"ramet_user_{zlib.crc32(repr(folders).encode()):08x}"
    spec = ModuleSpec(name, None)
    spec.submodule_search_locations = _folders[name] = folders
    sys.modules.setdefault(name, module_from_spec(spec))
    return name


def _forget_edited(folders: list[str]) -> None:
    """After an edit, as between two runs in a notebook, all the neighbours are read again."""
    importlib.invalidate_caches()
    names = [name for name in list(sys.modules) if _folders.get(name.partition(".")[0]) == folders]
    loaders = (getattr(sys.modules[name], "__loader__", None) for name in names)
    read = ((Path(used.path), used.source) for used in loaders if isinstance(used, _Loader))
    if any(not file.is_file() or file.read_bytes() != source for file, source in read):
        for name in names:
            del sys.modules[name]


def _places(spec: ModuleSpec | None) -> set[str]:
    """The folders in which a top-level module was found."""
    paths = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return {str(Path(path).parent) for path in paths or ()}


def _is_package(folder: str | Path) -> bool:
    return Path(folder, "__init__.py").is_file()
