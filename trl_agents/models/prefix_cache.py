"""A KV cache of prompt prefixes, which is reused across turns until the weights change."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad
from transformers import DynamicCache

from trl_agents.models.prefix_tree import ROOT, PrefixTree

ABSENT = -2


class PrefixCache:
    """Caches the keys and values of up to `capacity` tokens, and is cleared when it is full."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tree = PrefixTree()
        self.layers: list[list[torch.Tensor]] = []

    def make_room(self, tokens: int) -> None:
        """Raise the capacity if needed, so that a tree of this many tokens can be cached."""
        self._capacity = max(self._capacity, tokens)

    def slots(self, tokens: Sequence[int]) -> list[int]:
        """Return the indices of a cached sequence along the third axis of `layers`."""
        return self._tree.match(tokens)

    def find(self, tree: PrefixTree, predicting: Sequence[int]) -> NDArray:
        """Return the slot of each cached node of `tree`, and ABSENT for the nodes that have to be computed.

        Logits are not cached, so the `predicting` nodes, which must be sorted, are always computed.
        """
        if len(self._tree) + len(tree) > self._capacity:
            self._tree = PrefixTree()
        return _slots_of(tree, predicting, self._tree.match)

    def load(self, slots: NDArray) -> DynamicCache:
        """Return a transformers cache that holds these slots, in this order."""
        past = DynamicCache()
        index = torch.from_numpy(slots)
        for number, (keys, values) in enumerate(self.layers if len(slots) else ()):
            index = index.to(keys.device)
            past.update(keys.index_select(2, index), values.index_select(2, index), number)
        return past

    def store(self, tree: PrefixTree, order: NDArray, past: DynamicCache, predicting: Sequence[int]) -> None:
        """Cache the new prompt tokens of a pass. `order` lists the nodes of `tree` as `past` holds them."""
        if len(self._tree) + len(tree) > self._capacity:
            return
        start = len(self._tree)
        slots = _slots_of(tree, predicting, self._tree.add)
        index = torch.from_numpy(np.flatnonzero(slots[order] >= start))
        for number, layer in enumerate(past.layers):
            states = (layer.keys, layer.values)
            index = index.to(layer.keys.device)
            if number == len(self.layers):
                # Under autocast the keys come in fp32, and attention rounds them to the values' precision.
                self.layers.append([state[:, :, :0].to(layer.values.dtype) for state in states])
            if self.layers[number][0].shape[2] < len(self._tree):
                room = min(2 * len(self._tree), self._capacity) - start
                self.layers[number] = [pad(kept[:, :, :start], (0, 0, 0, room)) for kept in self.layers[number]]
            for kept, new in zip(self.layers[number], states, strict=True):
                kept[:, :, start : len(self._tree)] = new.index_select(2, index)


def _slots_of(tree: PrefixTree, predicting: Sequence[int], place: Callable[[list[int], int], list[int]]) -> NDArray:
    """Return each node's slot, visiting every run of the tree up to its first predicting node.

    `place` looks up or inserts a run's tokens below its parent's slot.
    """
    slots = np.full(len(tree), ABSENT)
    for parent, start, end in tree.runs():
        above = ROOT if parent == ROOT else int(slots[parent])
        if above != ABSENT:
            later = bisect_left(predicting, start)
            found = place(tree.tokens[start : min([end, *predicting[later : later + 1]])], above)
            slots[start : start + len(found)] = found
    return slots
