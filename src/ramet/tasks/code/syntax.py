"""Reads the Python in a row without running it."""

import ast
import symtable
import threading
import warnings
from dataclasses import dataclass, field
from functools import cache

_parsing = threading.Lock()
"""Before Python 3.11.8, two threads must not build syntax trees at once."""


@dataclass(frozen=True, slots=True)
class Names:
    """The global names of some source."""

    defined: frozenset[str] = frozenset()
    imported: dict[str, str] = field(default_factory=dict)
    """With the statement that imports each."""
    free: tuple[str, ...] = ()
    """Those that it reads and does not bind."""


def parse(source: str, column: str) -> ast.Module:
    try:
        with _parsing, warnings.catch_warnings(action="ignore"):  # Such as of a "\d" in a string.
            compile(source, column, "exec", dont_inherit=True)  # It finds more than the parser.
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"`{column}` is not valid Python ({error}): {source!r:.80}") from None


@cache
def read_names(source: str) -> Names:
    """A text that is not Python has none."""
    try:
        statements = parse(source, "").body
    except ValueError:
        return Names()
    imported = {
        alias.asname or alias.name.partition(".")[0]: ast.unparse(statement)
        for statement in statements
        if isinstance(statement, ast.Import | ast.ImportFrom)
        for alias in statement.names
    }
    with _parsing, warnings.catch_warnings(action="ignore"):
        tables = [symtable.symtable(source, "source", "exec")]
    defined = frozenset(s.get_name() for s in tables[0].get_symbols() if s.is_assigned())
    bound = defined | {s.get_name() for s in tables[0].get_symbols() if s.is_imported()}
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    read = dict.fromkeys(s.get_name() for s in symbols if s.is_global() and s.is_referenced())
    return Names(defined, imported, tuple(name for name in read if name not in bound))
