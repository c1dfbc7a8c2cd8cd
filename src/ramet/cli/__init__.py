"""The `ramet` command."""

from ramet.cli.main import program

__all__ = ["program"]
