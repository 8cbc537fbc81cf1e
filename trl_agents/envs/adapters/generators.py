"""Private RNG state for an environment that uses the global generators."""

import random
from typing import Any

import numpy as np


class OwnGenerators:
    """A context in which `random` and `numpy.random` continue from the state that they had at its last exit.

    Otherwise concurrent episodes would disturb each other's random numbers, and the trainer's.
    """

    def __init__(self) -> None:
        self._set_aside = (random.getstate(), np.random.get_state())

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: Any) -> None:
        self._swap()

    def _swap(self) -> None:
        python_state, numpy_state = self._set_aside
        self._set_aside = (random.getstate(), np.random.get_state())
        random.setstate(python_state)
        np.random.set_state(numpy_state)
