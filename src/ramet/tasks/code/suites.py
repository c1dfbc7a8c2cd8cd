"""A row's tests, read from the layouts of MBPP, HumanEval and APPS. They are parsed, never run."""

import ast
import builtins
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from ramet.sandbox.program import PACKAGES
from ramet.tasks.cells import as_literal
from ramet.tasks.code.syntax import parse, read_names
from ramet.types import Row

LAYOUTS = "MBPP's `test_list`, HumanEval's `test` and `entry_point`, or APPS's `input_output`"


@dataclass(frozen=True, slots=True)
class FunctionSuite:
    """Tests that call what the code defines."""

    tests: tuple[str, ...]
    names: tuple[str, ...]
    """What the tests take from the model's code. Any other name is their own."""
    prelude: str = ""
    """Runs before the tests have those names."""
    setup: str = ""
    """Runs once they have them."""
    header: str = ""
    """Goes before the model's code."""
    examples: tuple[int, ...] = ()
    """The tests that the header's docstring gives away."""


@dataclass(frozen=True, slots=True)
class StdinSuite:
    """Tests that run the code as a program: each an input and the expected output."""

    tests: tuple[tuple[str, str], ...]


Suite = FunctionSuite | StdinSuite


def read_suite(row: Row) -> Suite:
    """Raises ValueError for tests that are damaged. APPS has rows without any."""
    entry_point = _text(row, "entry_point").strip()
    if row.get("test_list") is not None:
        setup = "\n".join([*_texts(row, "test_imports"), _text(row, "test_setup_code")])
        return _assertions(_texts(row, "test_list"), setup, _text(row, "code"), entry_point)
    if row.get("test") is not None and entry_point:
        return _check_function(_text(row, "test"), entry_point, function_header(row))
    if "input_output" in row:
        cell = row["input_output"] or ""
        return _inputs_and_outputs(cell if isinstance(cell, str) else json.dumps(cell))
    raise ValueError(
        f"there are no tests. A row needs {LAYOUTS}, and this one has: {', '.join(row)}. Name "
        "another column as in --task.columns.test_list NAME"
    )


def function_header(row: Row) -> str:
    """HumanEval's `prompt`, unless the problem is put in words.

    An export has messages in that column, so a row that has been read has a copy.
    """
    entry_point = _text(row, "entry_point").strip()
    texts = (_text(row, column) for column in ("function_header", "prompt", "question"))
    return next(
        (f"{text.rstrip()}\n" for text in texts if entry_point in read_names(text).defined), ""
    )


def reference_code(row: Row) -> str:
    """The published solution, or the first of several. It is empty if there is none."""
    if body := _text(row, "canonical_solution"):
        return function_header(row) + body
    return _text(row, "code") or next(iter(_texts(row, "solutions")), "")


@cache
def _assertions(tests: Sequence[str], setup: str, reference: str, entry: str) -> FunctionSuite:
    """A helper that the model could define would let it decide the test, so each name that the
    tests use must be known to be the model's or their own."""
    if not tests:
        raise ValueError("`test_list` is empty")
    for test in tests:
        nodes = ast.walk(parse(test, "test_list"))
        if not any(isinstance(node, ast.Assert | ast.Raise) for node in nodes):
            raise ValueError(f"the test {test!r:.80} asserts nothing. Write it as `assert ...`")
    parse(setup, "test_setup_code")
    free, solution = read_names("\n".join([setup, *tests])).free, read_names(reference)
    # One of MBPP's functions is called `sum`, and many of its tests use `math` without an import.
    asked = {*entry.replace(",", " ").split()} or solution.defined
    taken = [name for name in free if name in asked]
    others = [n for n in free if not (n in asked or n in solution.imported or hasattr(builtins, n))]
    modules = [name for name in others if name in (*sys.stdlib_module_names, *PACKAGES)]
    unknown = [name for name in others if name not in modules]
    if not taken and len(unknown) == 1:
        taken, unknown = unknown, []
    if unknown:
        raise ValueError(
            f"the tests use {', '.join(unknown)}. Name what the model is to define in a column "
            "`entry_point`, and import the rest in the tests or in `test_setup_code`"
        )
    if not taken:
        raise ValueError(
            "the tests call nothing that the code would define. Name it in a column `entry_point`"
        )
    prelude = [f"import {name}" for name in modules]
    prelude += [solution.imported[name] for name in free if name in solution.imported]
    header = "".join(f"{line}\n" for line in dict.fromkeys(read_names(setup).imported.values()))
    return FunctionSuite(tuple(tests), tuple(taken), "\n".join(prelude), setup, header)


@cache
def _check_function(source: str, entry_point: str, header: str) -> FunctionSuite:
    """Each statement of `check` that asserts something is a test, with those that lead up to it."""
    statements = parse(source, "test").body
    check = next((s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "check"), 0)
    if not (isinstance(check, ast.FunctionDef) and len(check.args.args) == 1):
        raise ValueError("`test` should define a function check(candidate), as HumanEval's does")
    candidate, tests, pending = check.args.args[0].arg, list[str](), list[str]()
    for statement in [*check.body, *(s for s in statements if isinstance(s, ast.Assert))]:
        if isinstance(statement, ast.Assert) and isinstance(statement.test, ast.Constant):
            continue
        pending.append(ast.unparse(statement))
        asserts = any(isinstance(node, ast.Assert) for node in ast.walk(statement))
        if asserts and not isinstance(statement, ast.FunctionDef):
            tests.append("\n".join(pending))
            pending = []
    rest = "\n".join(pending)
    if {candidate, entry_point} & {*read_names(rest).free}:  # It asserts through a helper.
        tests.append(rest)
    elif rest and tests:
        tests[-1] += f"\n{rest}"
    if not tests:
        raise ValueError("the function `check` tests nothing")
    # Some files end with a call of `check`, which would run the tests twice.
    helpers = (s for s in statements if s is not check and not isinstance(s, ast.Expr | ast.Assert))
    prelude = "\n".join([header, *map(ast.unparse, helpers)])
    shown = [i for i, test in enumerate(tests) if _is_example(test, candidate, entry_point, header)]
    setup = f"{candidate} = {entry_point}"
    return FunctionSuite(tuple(tests), (entry_point,), prelude, setup, header, tuple(shown))


def _is_example(test: str, candidate: str, entry_point: str, header: str) -> bool:
    """Whether the docstring has each call that the test makes."""

    def plain(text: str) -> str:
        return "".join(text.replace('"', "'").split())

    calls = [
        node
        for node in ast.walk(parse(test, "test"))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in (candidate, entry_point)
    ]
    arguments = [node for call in calls for argument in call.args for node in ast.walk(argument)]
    if not calls or any(isinstance(node, ast.Name) for node in arguments):
        return False
    written = (f"{entry_point}({', '.join(map(ast.unparse, call.args))})" for call in calls)
    return all(plain(call) in plain(header) for call in written)


@lru_cache(maxsize=256)
def _inputs_and_outputs(cell: str) -> StdinSuite:
    """A problem that gives `fn_name` is not for standard input, and has no tests here."""
    try:
        table = json.loads(cell, parse_int=str) if cell.strip() else {}
    except ValueError:
        table = as_literal(cell)
    if not isinstance(table, dict) or (table and not {"inputs", "outputs"} <= table.keys()):
        raise ValueError(f"`input_output` is {cell!r:.60}, and should have `inputs` and `outputs`")
    if not table or table.get("fn_name"):
        return StdinSuite(())
    inputs, outputs = table["inputs"], table["outputs"]
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise ValueError("`input_output` should have a list of inputs, and one output for each")
    return StdinSuite(tuple(zip(map(_lines, inputs), map(_lines, outputs), strict=True)))


def _lines(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    lines = (" ".join(map(str, line)) if isinstance(line, list) else line for line in value)
    return "".join(f"{line}\n" for line in lines)


def _text(row: Row, column: str) -> str:
    return value if isinstance(value := row.get(column), str) else ""


def _texts(row: Row, column: str) -> tuple[str, ...]:
    """A table holds a list as its text, and a cell may also have a single test, or one a line."""
    cell = row.get(column) or []
    if isinstance(cell, str):
        is_list = cell.lstrip().startswith("[")
        cell = as_literal(cell) if is_list else [*map(ast.unparse, parse(cell, column).body)]
    if not (isinstance(cell, list | tuple) and all(isinstance(item, str) for item in cell)):
        raise ValueError(f"`{column}` is {row[column]!r:.60}, and should be a list of texts")
    return tuple(cell)
