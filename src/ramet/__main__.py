import sys

from ramet.cli import program

sys.exit(program())
