"""The packages that only some features need."""

from importlib.util import find_spec

from ramet.errors import UsageError


def require(extra: str, feature: str) -> None:
    """Each extra is named as its package is."""
    if find_spec(extra) is None:
        raise UsageError(
            f'{feature} needs the {extra} package. In a clone of ramet: pip install ".[{extra}]"'
        )
