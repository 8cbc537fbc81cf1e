"""Keys and values of prompt prefixes, kept from one turn to the next while the weights stand still."""

from collections.abc import Collection, Sequence

import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from trl_agents.policy.prefix_tree import ROOT, PrefixTree


class PrefixCache:
    """Holds up to `capacity` tokens, and starts afresh when it is full."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tree = PrefixTree()
        self._layers: list[list[torch.Tensor]] = []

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
            for number, (keys, values) in enumerate(self._layers):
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
            if number == len(self._layers):
                self._layers.append([state[:, :, :0] for state in states])
            if self._layers[number][0].shape[2] < len(self._tree):
                room = min(2 * len(self._tree), self._capacity) - start
                self._layers[number] = [pad(kept[:, :, :start], (0, 0, 0, room)) for kept in self._layers[number]]
            for kept, new in zip(self._layers[number], states, strict=True):
                kept[:, :, start : len(self._tree)] = new[:, :, index.to(new.device)]
