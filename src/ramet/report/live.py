"""The report that a run rewrites as it goes."""

import logging
import time

from ramet.errors import first_line
from ramet.report.folder import RunFolder
from ramet.report.page import write_page
from ramet.report.stored import StoredRun

log = logging.getLogger(__name__)

QUICK_SECONDS = 0.5
MAX_SHARE = 0.02
"""A report that is not quick takes at most this share of the time, however long the run grows."""


class LiveReport:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._next = 0.0

    def write(self, *, final: bool = False) -> None:
        if (start := time.monotonic()) < self._next and not final:
            return
        try:
            if run := StoredRun.read(self._folder):
                name = self._folder.path.absolute().name
                write_page(self._folder.report, name, {name: [run]})
        except Exception as error:  # The run matters more than its picture.
            log.warning("%s could not be written (%s).", self._folder.report, first_line(error))
        taken = time.monotonic() - start
        self._next = start + taken / MAX_SHARE if taken > QUICK_SECONDS else 0.0
