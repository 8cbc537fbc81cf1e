"""The key-value cache that a batch of replies starts from, with each distinct prefix computed once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer

from trl_agents.episodes import Query, TokenIds
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.prefix_tree import Packing, PrefixTree
from trl_agents.models.scoring import run_tree

_SPARE_TOKENS = 128


def prefill(model: nn.Module, prefixes: Sequence[TokenIds], cache: PrefixCache, max_tokens: int) -> DynamicCache:
    """A row for each prefix, padded on the left. What `cache` has from earlier turns is not computed again."""
    cache.make_room(len(PrefixTree.of(prefixes)))
    queries = [Query(prefix, ()) for prefix in set(prefixes) if prefix]
    for batch in Packing(len(queries), max_tokens).cut(queries):
        run_tree(model, PrefixTree.of(query.prompt for query in batch), (), cache)
    width = max(map(len, prefixes))
    slots = torch.tensor([[0] * (width - len(prefix)) + cache.slots(prefix) for prefix in prefixes], dtype=torch.long)
    past = DynamicCache()
    for keys, values in cache.layers if width else ():
        slots = slots.to(keys.device)
        past.layers.append(layer := _RoomyLayer())
        layer.update(keys[0][:, slots].transpose(0, 1), values[0][:, slots].transpose(0, 1))
    return past


class _RoomyLayer(DynamicLayer):
    """`DynamicLayer` copies all its keys and values for each new token. This one keeps room to write them into."""

    keys: Tensor
    values: Tensor
    _buffers: Sequence[Tensor]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self.keys, self.values = self._buffers = key_states[:, :, :0], value_states[:, :, :0]
        start, end = self.keys.shape[2], self.keys.shape[2] + key_states.shape[2]
        if end > self._buffers[0].shape[2]:
            self._buffers = [pad(kept, (0, 0, 0, end - start + _SPARE_TOKENS)) for kept in (self.keys, self.values)]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:end] = new
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Only the rows that change their place are copied."""
        sources = beam_idx.to(self.keys.device)
        if len(sources) > len(self.keys):
            self._buffers = [buffer[sources] for buffer in self._buffers]
        else:
            moved = (sources != torch.arange(len(sources), device=sources.device)).nonzero()[:, 0]
            for buffer in self._buffers:
                buffer[moved] = buffer[sources[moved]]
            self._buffers = [buffer[: len(sources)] for buffer in self._buffers]
        self.keys, self.values = (buffer[:, :, : self.keys.shape[2]] for buffer in self._buffers)
