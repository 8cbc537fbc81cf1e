"""Keys and values of prompt prefixes, kept from one turn to the next while the weights stand still."""

from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from trl_agents.models.prefix_tree import ROOT, PrefixTree


class PrefixCache:
    """Holds up to `capacity` tokens, and starts afresh when it is full."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tree = PrefixTree()
        self.layers: list[list[torch.Tensor]] = []

    def make_room(self, tokens: int) -> None:
        """See to it that passes over a tree of this size all stay here, even if that takes more than the capacity."""
        self._capacity = max(self._capacity, 2 * tokens)
        if len(self._tree) + 2 * tokens > self._capacity:
            self._tree = PrefixTree()

    def slots(self, tokens: Iterable[int]) -> list[int]:
        """Where a stored sequence lies along the third axis of `layers`."""
        return list(accumulate(tokens, lambda slot, token: self._tree.children[slot, token], initial=ROOT))[1:]

    def find(self, tree: PrefixTree, predicting: Collection[int]) -> dict[int, int]:
        """Map the nodes of `tree` that need no computing to their slots here. Logits are not kept, so the
        `predicting` nodes are always computed."""
        if len(self._tree) + len(tree) > self._capacity:
            self._tree = PrefixTree()
        slots = {ROOT: ROOT}
        for node, (parent, token) in enumerate(zip(tree.parents, tree.tokens, strict=True)):
            if parent in slots and node not in predicting and (slots[parent], token) in self._tree.children:
                slots[node] = self._tree.children[slots[parent], token]
        del slots[ROOT]
        return slots

    def load(self, slots: Sequence[int]) -> DynamicCache:
        """A transformers cache that holds these slots, in this order."""
        past = DynamicCache()
        if slots:
            index = torch.tensor(slots)
            for number, (keys, values) in enumerate(self.layers):
                index = index.to(keys.device)
                past.update(keys[:, :, index], values[:, :, index], number)
        return past

    def store(self, tree: PrefixTree, order: Sequence[int], past: DynamicCache, predicting: Collection[int]) -> None:
        """Keep the new prompt tokens of a pass. `order` lists the nodes of `tree` as `past` holds them."""
        if len(self._tree) + len(tree) > self._capacity:
            return
        start, slots, columns = len(self._tree), {ROOT: ROOT}, list[int]()
        for column, node in enumerate(order):
            if tree.parents[node] in slots and node not in predicting:
                (slots[node],) = self._tree.add([tree.tokens[node]], slots[tree.parents[node]])
                if slots[node] == start + len(columns):
                    columns.append(column)
        index = torch.tensor(columns, dtype=torch.long)
        for number, layer in enumerate(past.layers):
            states = (layer.keys, layer.values)
            if number == len(self.layers):
                self.layers.append([state[:, :, :0] for state in states])
            if self.layers[number][0].shape[2] < len(self._tree):
                room = min(2 * len(self._tree), self._capacity) - start
                self.layers[number] = [pad(kept[:, :, :start], (0, 0, 0, room)) for kept in self.layers[number]]
            for kept, new in zip(self.layers[number], states, strict=True):
                kept[:, :, start : len(self._tree)] = new[:, :, index.to(new.device)]
