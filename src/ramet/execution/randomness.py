"""The global random generators, which all the episodes in a process would otherwise share."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def global_states() -> set[bytes]:
    """The states of Python's generator and of NumPy's. Each draw changes one."""
    return {pickle.dumps(random.getstate()), pickle.dumps(np.random.get_state())}


class EpisodeRandomness:
    """One episode's states of the global generators."""

    def __init__(self, seed: int) -> None:
        self._states = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        python, numpy = self._states
        self._states = random.getstate(), np.random.get_state()
        random.setstate(python)
        np.random.set_state(numpy)
