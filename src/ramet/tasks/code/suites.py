"""A row's tests, read from the layouts of MBPP, HumanEval and APPS. They are parsed, never run."""

import ast
import builtins
import json
import symtable
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from ramet.tasks.cells import as_literal
from ramet.types import Row

LAYOUTS = "MBPP's `test_list`, HumanEval's `test` and `entry_point`, or APPS's `input_output`"
_parsing = threading.Lock()
"""Before Python 3.11.8, two threads must not build syntax trees at once."""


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
    """HumanEval's `prompt`. An export has messages in that column, so a read row has a copy."""
    return _text(row, "function_header") or _text(row, "prompt")


def reference_code(row: Row) -> str:
    """The published solution, or the first of several. It is empty if there is none."""
    if body := _text(row, "canonical_solution"):
        return function_header(row) + body
    return _text(row, "code") or next(iter(_texts(row, "solutions")), "")


@cache
def _assertions(tests: Sequence[str], setup: str, reference: str, entry: str) -> FunctionSuite:
    if not tests:
        raise ValueError("`test_list` is empty")
    for test in tests:
        if not any(isinstance(node, ast.Assert | ast.Raise) for node in _walk(test, "test_list")):
            raise ValueError(f"the test {test!r:.80} asserts nothing. Write it as `assert ...`")
    statements = _parse(setup, "test_setup_code").body
    imports = [s for s in statements if isinstance(s, ast.Import | ast.ImportFrom)]
    free = _free_names("\n".join([setup, *tests]))
    # One of MBPP's functions is called `sum`, and many of its tests use `math` without an import.
    defined = {entry, *_definitions(reference)}
    taken = [n for n in free if n in defined or not (hasattr(builtins, n) or _is_module(n))]
    if not taken:
        raise ValueError(
            "the tests call nothing that the code would define. Name it in a column `entry_point`"
        )
    header = "".join(f"{ast.unparse(statement)}\n" for statement in imports)
    prelude = "".join(f"import {n}\n" for n in free if n not in taken and _is_module(n))
    return FunctionSuite(tuple(tests), tuple(taken), prelude, setup, header)


@cache
def _check_function(source: str, entry_point: str, prompt: str) -> FunctionSuite:
    """Each statement of `check` that asserts something is a test, with those that lead up to it."""
    statements = _parse(source, "test").body
    check = next((s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "check"), 0)
    if not (isinstance(check, ast.FunctionDef) and len(check.args.args) == 1):
        raise ValueError("`test` should define a function check(candidate), as HumanEval's does")
    candidate, tests, pending = check.args.args[0].arg, list[str](), list[str]()
    for statement in check.body:
        if isinstance(statement, ast.Assert) and isinstance(statement.test, ast.Constant):
            continue
        pending.append(ast.unparse(statement))
        asserts = any(isinstance(node, ast.Assert) for node in ast.walk(statement))
        if asserts and not isinstance(statement, ast.FunctionDef):
            tests.append("\n".join(pending))
            pending = []
    rest = "\n".join(pending)
    for test in [*tests, rest]:
        _parse(test, "test")  # Outside its function, a `return` is an error.
    if {candidate, entry_point} & {*_free_names(rest)}:  # It asserts through a helper.
        tests.append(rest)
    elif rest and tests:
        tests[-1] += f"\n{rest}"
    if not tests:
        raise ValueError("the function `check` tests nothing")
    header = prompt if _is_python(prompt) else ""  # Others ask in words.
    # Some files end with a call of `check`, which would run the tests twice.
    helpers = [ast.unparse(s) for s in statements if s is not check and not isinstance(s, ast.Expr)]
    prelude = "\n".join([header, *helpers])
    return FunctionSuite(
        tuple(tests), (entry_point,), prelude, f"{candidate} = {entry_point}", header
    )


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
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)


def _text(row: Row, column: str) -> str:
    return value if isinstance(value := row.get(column), str) else ""


def _texts(row: Row, column: str) -> tuple[str, ...]:
    """A table holds a list as its text, and a cell may also have a single test, or one a line."""
    cell = row.get(column) or []
    if isinstance(cell, str):
        is_list = cell.lstrip().startswith("[")
        cell = as_literal(cell) if is_list else [*map(ast.unparse, _parse(cell, column).body)]
    if not (isinstance(cell, list | tuple) and all(isinstance(item, str) for item in cell)):
        raise ValueError(f"`{column}` is {row[column]!r:.60}, and should be a list of texts")
    return tuple(cell)


def _parse(source: str, column: str) -> ast.Module:
    try:
        with _parsing, warnings.catch_warnings(action="ignore"):  # Such as of "\d" in a string.
            compile(source, column, "exec", dont_inherit=True)  # It finds more than the parser.
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"`{column}` is not valid Python ({error}): {source!r:.80}") from None


def _walk(source: str, column: str) -> Iterator[ast.AST]:
    return ast.walk(_parse(source, column))


def _is_python(source: str) -> bool:
    with suppress(ValueError):
        return bool(_parse(source, "").body)
    return False


def _is_module(name: str) -> bool:
    return name in sys.stdlib_module_names


def _definitions(source: str) -> list[str]:
    statements = _parse(source, "code").body if _is_python(source) else []
    return [s.name for s in statements if isinstance(s, ast.FunctionDef | ast.ClassDef)]


def _free_names(source: str) -> list[str]:
    """The global names that the source reads and does not bind."""
    with _parsing, warnings.catch_warnings(action="ignore"):
        tables = [symtable.symtable(source, "tests", "exec")]
    bound = {s.get_name() for s in tables[0].get_symbols() if s.is_assigned() or s.is_imported()}
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    read = (s.get_name() for s in symbols if s.is_global() and s.is_referenced())
    return [name for name in dict.fromkeys(read) if name not in bound]
