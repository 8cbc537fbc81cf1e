"""A random stream of its own for an environment that uses the global ones."""

import random
from typing import Any

import numpy as np


class OwnGenerators:
    """Within this context, `random` and `numpy.random` go on from where they were when it was last left.

    Otherwise episodes that are played side by side would disturb each other, and the trainer.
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
