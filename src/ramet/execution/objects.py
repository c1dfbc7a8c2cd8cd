"""Python objects that stand in for files, such as a function or a data set from a notebook.

Settings stay plain data: they name an object as `<python>:NAME`, and it is looked up here.
"""

import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ramet.errors import UsageError, first_line
from ramet.execution.fingerprint import fingerprint, is_users_module

PREFIX = "<python>:"
DATA = {"task.train": f"{PREFIX}train_dataset", "task.eval": f"{PREFIX}eval_dataset"}
"""What the data sets are called, by their setting."""

_objects: dict[str, Any] = {}
_fingerprints: dict[str, str] = {}
_when_given: dict[str, str] = {}
_before_a_run: dict[str, str] = {}
"""For the fingerprint that a run left an object with, the one that it had before.

So a counter or a cache that the run itself has moved is not taken for a change by the user.
"""


def is_object(spec: str) -> bool:
    return spec.startswith(PREFIX)


def is_data(spec: str) -> bool:
    """Whether it names a data set. In a mix, the task's name and a dot come before the rest."""
    return is_object(spec) and PREFIX + spec.removeprefix(PREFIX).split(".")[-1] in DATA.values()


@contextmanager
def providing(objects: Mapping[str, Any]) -> Iterator[None]:
    """Makes these objects known by their `<python>:NAME`."""
    code = {spec: value for spec, value in objects.items() if not is_data(spec)}
    current = {spec: fingerprint(value) for spec, value in code.items()}
    _when_given.update(current)
    original = {spec: _before_a_run.get(digest, digest) for spec, digest in current.items()}
    outer = dict(_objects), dict(_fingerprints)
    _objects.update(objects)
    _fingerprints.update(original)
    try:
        yield
    finally:
        for table, earlier in zip((_objects, _fingerprints), outer, strict=True):
            table.clear()
            table.update(earlier)
        _before_a_run.update({fingerprint(value): original[spec] for spec, value in code.items()})


def get_object(spec: str, setting: str) -> Any:
    if spec not in _objects:
        raise UsageError(
            f"{setting} is {spec}, an object that this run was given in Python, and it is not "
            "here. Give it to ramet.train or ramet.evaluate again, or name a file in its place."
        )
    return _objects[spec]


def object_fingerprint(spec: str, setting: str) -> str:
    get_object(spec, setting)
    return _fingerprints[spec]


def has_changed(spec: str) -> bool:
    """Whether the object has changed since it was given, as one that counts its calls does."""
    return is_object(spec) and fingerprint(_objects[spec]) != _when_given[spec]


def pack_objects(specs: Mapping[str, Iterable[str]], destination: str) -> bytes:
    """The objects that each setting names, for `unpack_objects` in another process."""
    packed = {}
    for setting, named in specs.items():
        for spec in filter(is_object, named):
            value = get_object(spec, setting)
            try:
                packed[spec] = pickle_by_value(value)
            except Exception as error:  # Whatever an object's own pickling raises.
                raise UsageError(
                    f"{spec.removeprefix(PREFIX)}, given as {setting}, cannot be sent to "
                    f"{destination} ({first_line(error)}). Have it make that object in its first "
                    "call, or put it in a file and name it as my.py:name."
                ) from error
    return pickle.dumps(packed)


def unpack_objects(data: bytes) -> dict[str, Any]:
    return {spec: pickle.loads(packed) for spec, packed in pickle.loads(data).items()}


def pickle_by_value(value: Any) -> bytes:
    """With the code from the user's own modules, which another process may not find."""
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if is_users_module(name) and module.__name__ == name and name not in registered
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(value))
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
