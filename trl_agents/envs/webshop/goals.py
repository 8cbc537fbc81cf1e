"""WebShop's goals as task rows, and their splits. The full shop has millions, so they are generated on demand."""

import random
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trl_agents._utils.hashing import derive_seed
from trl_agents.envs.webshop.catalogue import Product, as_strings
from trl_agents.envs.webshop.files import HUMAN_INSTRUCTIONS
from trl_agents.envs.webshop.store import Store

Task = dict[str, Any]

SPLITS = ("train", "validation", "test")
NO_PRICE_CAP = 1_000_000.0
_SHUFFLE_SEED = 233


class Goals:
    """The goals of a shop, ordered by product.

    Args:
        written: The instructions of WebShop's crowd workers, by asin. If None, the goals are the synthetic ones.
        held_out: The maximum numbers of validation goals and of test goals.
    """

    def __init__(
        self, store: Store, written: Mapping[str, Any] | None, split_by: str, held_out: tuple[int, int], seed: int
    ) -> None:
        self._store = store
        self._split_by = split_by
        self._held_out = held_out
        self._seed = seed
        self.kind = "synthetic" if written is None else "human"
        self._written = {}
        for asin, entries in (written or {}).items():
            number = store.asins.find(asin)
            if number is not None:
                self._written[number] = _usable(asin, entries)

    def rows(self, split: str) -> Iterable[Task]:
        """Yield a split's goals, shuffled as in the original and numbered: test first, then validation, then train."""
        counts = self._store.goal_counts
        if self.kind == "human":
            counts = np.zeros_like(counts)
            counts[list(self._written)] = list(map(len, self._written.values()))
        ends = np.cumsum(counts)
        shuffled = array("q", range(counts.sum()))
        random.Random(_SHUFFLE_SEED).shuffle(shuffled)
        owners = ends.searchsorted(shuffled, side="right")
        for place in np.flatnonzero(self._splits(owners, counts) == SPLITS.index(split)):
            owner = int(owners[place])
            make = self._human if self.kind == "human" else self._synthetic
            goal = make(owner, int(shuffled[place] - ends[owner] + counts[owner]))
            yield {"task_id": f"{self.kind}/{place:08d}", **goal}

    def _splits(self, owners: NDArray, counts: NDArray) -> NDArray:
        """Return, for each shuffled goal, the index of its split in `SPLITS`."""
        room = [0, *(min(most, len(owners) // 5) for most in self._held_out)]
        if self._split_by == "goal":
            return np.repeat(np.array([2, 1, 0], np.int8), [room[2], room[1], len(owners) - sum(room)])
        by_product = np.zeros(len(counts), np.int8)
        # Order the products by a hash. Ordered by their first goals, products with hundreds of goals would come first.
        for owner in sorted(
            np.flatnonzero(counts).tolist(), key=lambda n: derive_seed(_SHUFFLE_SEED, self._store.at(n).asin)
        ):
            split = next((split for split in (2, 1) if counts[owner] <= room[split]), 0)
            by_product[owner] = split
            room[split] -= counts[owner]
        return by_product[owners]

    def _synthetic(self, owner: int, number: int) -> Task:
        product = self._store.at(owner)
        options: list[tuple[str, str]] = []
        # The last name varies fastest.
        for name in sorted(product.options, reverse=True):
            number, choice = divmod(number, len(product.options[name]))
            options.insert(0, (name, product.options[name][choice]))
        wanted = ", and ".join(f"{name}: {value}" for name, value in options)
        text = f"{product.instruction} with {wanted}" if wanted else f"{product.instruction}"
        cap = _price_cap(product.price, derive_seed(self._seed, "cap", product.asin))
        return _task(product, text, product.instruction_attributes, options, cap)

    def _human(self, owner: int, number: int) -> Task:
        """Return a crowd worker's goal. Its options have no names."""
        product = self._store.at(owner)
        place, entry = self._written[owner][number]
        cap = _price_cap(product.price, derive_seed(self._seed, "cap", product.asin, place))
        options = [("", value) for value in as_strings(entry.get("instruction_options"))]
        return _task(
            product, entry["instruction"].strip("."), as_strings(entry["instruction_attributes"]), options, cap
        )


def _usable(asin: str, entries: Any) -> list[tuple[int, Mapping[str, Any]]]:
    """Return a product's human goals that ask for an attribute, each with its index among all of its goals."""
    if not isinstance(entries, list):
        raise ValueError(f"{HUMAN_INSTRUCTIONS}: {asin} has {entries!r:.60}, and not a list of goals.")
    for place, entry in enumerate(entries):
        if not isinstance(entry, dict) or not isinstance(entry.get("instruction"), str):
            raise ValueError(f"{HUMAN_INSTRUCTIONS}: goal {place + 1} of {asin} has no text in `instruction`.")
    return [(place, entry) for place, entry in enumerate(entries) if as_strings(entry.get("instruction_attributes"))]


def _price_cap(price: float, seed: int) -> float:
    candidates = [float(cap) for cap in range(10, 1000, 10) if cap > price][:4]
    return max(random.Random(seed).sample(candidates, 2)) if len(candidates) >= 2 else NO_PRICE_CAP


def _task(
    product: Product, text: str, attributes: Sequence[str], options: Sequence[tuple[str, str]], cap: float
) -> Task:
    return {
        "instruction": text if cap == NO_PRICE_CAP else f"{text}, and price lower than {cap:.2f} dollars",
        "asin": product.asin,
        "attributes": list(attributes),
        "options": [{"name": name, "value": value} for name, value in options],
        "price_cap": cap,
    }
