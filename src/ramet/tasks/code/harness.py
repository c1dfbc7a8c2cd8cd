"""What runs in the sandbox to test functions. It imports nothing of ramet.

Two processes run this file. One holds the model's code, and answers calls. The other, the checker,
holds the tests, and makes the calls. Only arguments go one way and plain values the other, so the
model's code can neither see an expected value nor take part in a comparison.
"""

import builtins
import importlib
import json
import os
import random
import reprlib
import sys
import traceback
from collections import deque
from collections.abc import Callable, KeysView
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from fractions import Fraction
from types import ModuleType
from typing import Any

PEER_FD = 5
FILE_NAME = "solution.py"
CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
SPELLED: dict[str, Any] = {
    k.__name__: k for k in (complex, Decimal, Fraction, datetime, date, time)
}
"""What is made again from its text."""
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, args, kwargs: function(*args, **kwargs),
    "getattr": getattr,
    "setattr": setattr,
    "getitem": lambda container, key: container[key],
    "bool": bool,
    "len": len,
    "iter": iter,
    "next": lambda iterator: [*map(next, [iterator])],  # Empty once it is exhausted.
}
"""All that a test can do with one of the model's objects. No comparison is among them."""

shortened = reprlib.Repr()
shortened.maxlist = shortened.maxtuple = shortened.maxset = shortened.maxdict = 20
shortened.maxstring = shortened.maxother = 200


def encode(value: Any, refer: Callable[[Any], list[Any]]) -> Any:
    """As JSON, in which a list starts with its type. `refer` stands in for any other object."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, range):
        return ["range", [value.start, value.stop, value.step]]
    if isinstance(value, KeysView):
        return ["keys", encode([*value], refer)]
    if isinstance(value, dict):
        return ["dict", encode([*value.items()], refer)]
    for name, kind in CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [encode(item, refer) for item in value]]
    for name, kind in SPELLED.items():
        if isinstance(value, kind):
            return [name, str(value)]
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        items = encode(value.tolist(), refer)
        return ["array", items] if value.ndim else items
    return refer(value)


def decode(data: Any, find: Callable[[Any], Any]) -> Any:
    if not isinstance(data, list):
        return data
    name, content = data
    if name in CONTAINERS:
        return CONTAINERS[name](decode(item, find) for item in content)
    if name in SPELLED:
        return getattr(SPELLED[name], "fromisoformat", SPELLED[name])(content)
    if name == "range":
        return range(*content)
    if name == "keys":
        return dict.fromkeys(decode(content, find)).keys()
    if name == "bytes":
        return bytes.fromhex(content)
    if name == "dict":
        return dict(decode(content, find))
    if name == "array":
        return importlib.import_module("numpy").array(decode(content, find))
    return find(content)


class Link:
    """One end of the socket between the two processes."""

    def __init__(self) -> None:
        self._reader = os.fdopen(PEER_FD, "rb")
        self._writer = os.fdopen(PEER_FD, "wb", closefd=False)

    def send(self, message: Any) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")
        self._writer.flush()

    def receive(self) -> Any:
        return json.loads(self._reader.readline())


def serve(source: str, others: list[str]) -> None:
    """The model's side. Its code is imported, so a block under `__main__` does not run."""
    link, objects = Link(), [ModuleType("solution")]
    module = sys.modules["solution"] = objects[0]

    def refer(value: Any) -> list[Any]:
        if not any(value is known for known in objects):
            objects.append(value)
        place = next(i for i, known in enumerate(objects) if value is known)
        return ["object", [place, type(value).__name__]]

    def answer(work: Callable[..., Any], arguments: list[Any]) -> None:
        try:
            given = arguments[1] if work is OPERATIONS["call"] else ()
            before, result = encode(given, refer), work(*arguments)
            changed = given if encode(given, refer) != before else ()
            reply = {"result": encode(result, refer), "changed": encode(changed, refer)}
        except BaseException as error:
            reply = _describe(error, source)
        link.send(reply)

    for block in others:  # It may as well be an earlier attempt, or an example of use.
        with suppress(BaseException):
            exec(block, vars(module))
    answer(lambda: exec(compile(source, FILE_NAME, "exec"), vars(module)), [])
    while True:
        operation, arguments = link.receive()
        answer(OPERATIONS[operation], decode(arguments, objects.__getitem__))


def _describe(error: BaseException, source: str) -> dict[str, Any]:
    """With the nearest built-in class, by which a test may catch it, and the line at fault."""
    frames = traceback.walk_tb(error.__traceback__)
    numbers = [number for frame, number in frames if frame.f_code.co_filename == FILE_NAME]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename == FILE_NAME:
        numbers, text = [error.lineno or 1], error.msg
    lines = source.split("\n")
    line = lines[numbers[-1] - 1].strip() if numbers and numbers[-1] <= len(lines) else ""
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    summary = f"{type(error).__name__}: {text[:300]}".removesuffix(": ")
    where = f"\n  in the line: {line[:200]}" if line else ""
    return {"error": kind.__name__, "text": text[:300], "summary": summary + where}


class BrokenError(BaseException):
    """The model's process has ended, or has sent nonsense. No later test can pass."""


class UnusableError(BaseException):
    """A test asks for what cannot be done from another process, whatever the code is."""


class Solution:
    """The model's code, as the checker sees it."""

    def __init__(self) -> None:
        self._link = Link()
        self._remotes: dict[int, Remote] = {}
        self.is_broken = False
        self.last_call = ""
        """What the latest call was given and returned, for the feedback."""
        self.last_error: tuple[Exception, str] | None = None

    def ask(self, operation: str, *arguments: Any) -> Any:
        message = [operation, encode(arguments, _refer_to_remote)]
        try:
            self._link.send(message)
        except OSError:
            self.is_broken = True
        result, changed = self.receive()
        for ours, theirs in zip(arguments[1] if changed else (), changed, strict=False):
            if isinstance(ours, list | dict | set | deque) and type(ours) is type(theirs):
                ours.clear()
                (ours.extend if isinstance(ours, list | deque) else ours.update)(theirs)
        return result

    def receive(self) -> tuple[Any, tuple[Any, ...]]:
        """A result and the changed arguments. An exception of the model's is raised again here."""
        try:
            reply = self._link.receive()
            if "error" not in reply:
                return decode(reply["result"], self.remote), (
                    *decode(reply["changed"], self.remote),
                )
            error = _exception(reply["error"], str(reply["text"]))
            self.last_error = error, str(reply["summary"])
        except Exception:
            self.is_broken = True
            raise BrokenError from None
        raise error

    def remote(self, reference: Any) -> "Remote":
        place, name = reference
        return self._remotes.setdefault(int(place), Remote(self, int(place), str(name)))


def _exception(name: str, text: str) -> Exception:
    """StopIteration would quietly end a test's own loop."""
    kind = getattr(builtins, name)
    if not issubclass(kind, Exception) or issubclass(kind, StopIteration):
        return RuntimeError(text)
    error: Exception = kind.__new__(kind, text)  # Some kinds would ask for other arguments.
    return error


class Remote:
    """An object in the model's process. It equals nothing but itself."""

    def __init__(self, solution: Solution, place: int, name: str) -> None:
        vars(self).update(_solution=solution, _place=place, _name=name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shown = [
            *map(shortened.repr, args),
            *(f"{k}={shortened.repr(v)}" for k, v in kwargs.items()),
        ]
        call = self._solution.last_call = f"{self._name}({', '.join(shown)})"
        result = self._solution.ask("call", self, args, kwargs)
        self._solution.last_call = f"{call} returned {shortened.repr(result)}"
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Or numpy and others would ask it how to be compared.
            raise AttributeError(name)
        return self._solution.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._solution.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._solution.ask("getitem", self, key)

    def __bool__(self) -> bool:
        return self._solution.ask("bool", self) is True

    def __len__(self) -> int:
        return int(self._solution.ask("len", self))

    def __iter__(self) -> Any:
        iterator = self._solution.ask("iter", self)
        while items := self._solution.ask("next", iterator):
            yield items[0]

    def __next__(self) -> Any:
        return next(iter(self._solution.ask("next", self)))

    def __repr__(self) -> str:
        return f"<{self._name} object>"


def _refer_to_remote(value: Any) -> list[Any]:
    if not isinstance(value, Remote):
        raise UnusableError(f"it gives the code a {type(value).__name__}, which is no plain value")
    return ["object", value._place]


def check(suite: dict[str, Any]) -> None:
    """The checker's side. It writes a line for each test as it ends: its outcome, and why."""
    report = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What the tests themselves print must not pass for an outcome.
    solution, namespace = Solution(), {"__name__": "tests"}

    def attempt(work: Callable[[], Any]) -> tuple[str, str]:
        solution.last_call = ""
        try:
            work()
        except BrokenError:
            pass
        except UnusableError as error:
            return "unusable", str(error)
        except Exception as error:
            if solution.last_error and solution.last_error[0] is error:
                return (
                    "error",
                    f"{solution.last_call or 'The code'} raised {solution.last_error[1]}",
                )
            other = "" if isinstance(error, AssertionError) else f", which gave {error!r:.200}"
            return "failed", (solution.last_call or "It failed") + other
        return ("error", "The program ended early.") if solution.is_broken else ("passed", "")

    def load() -> None:
        solution.receive()
        module = solution.remote([0, "module"])
        for name in suite["names"]:
            try:
                namespace[name] = function = solution.ask("getattr", module, name)
            except AttributeError as error:
                solution.last_error = error, f"NameError: name {name!r} is not defined"
                raise
            if isinstance(function, Remote):
                vars(function)["_name"] = name
        exec(suite["setup"], namespace)

    exec(suite["prelude"], namespace)
    print(json.dumps(["ready", ""]), file=report)
    outcome = attempt(load)
    print(json.dumps(outcome), file=report)
    for test in suite["tests"] if outcome[0] == "passed" else ():
        print(json.dumps(attempt(lambda: exec(test, namespace))), file=report)  # noqa: B023


if __name__ == "__main__":
    random.seed(0)  # Tests that draw their inputs then give the same verdict each time.
    job = json.load(sys.stdin)
    try:
        if "tests" in job:
            check(job)
        else:
            serve(job["source"], job["others"])
    except Exception:
        traceback.print_exc()
    os._exit(0)
