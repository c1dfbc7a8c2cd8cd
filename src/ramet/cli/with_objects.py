"""`python -m ramet.cli.with_objects FILE ARGUMENTS`: a command, with a launch's Python objects."""

import sys
from pathlib import Path

from ramet.cli.main import program
from ramet.execution.objects import providing, unpack_objects

if __name__ == "__main__":
    with providing(unpack_objects(Path(sys.argv.pop(1)).read_bytes())):
        sys.exit(program())
