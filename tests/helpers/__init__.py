"""What several tests share. A test file imports from here, and never from another test file."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
