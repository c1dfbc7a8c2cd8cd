import sys

from ramet.cli.main import program

sys.exit(program())
