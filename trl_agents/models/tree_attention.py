"""Attention over a prefix tree that skips masked blocks and never builds the full mask.

In a packed batch of thousands of tokens, each token attends only to its few hundred ancestors. Dense attention would
compute and discard the rest, so a large packed batch could be slower than the padded rows that it replaces.
"""

import logging
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

from trl_agents.models.prefix_tree import PrefixTree

logger = logging.getLogger(__name__)

_BLOCK = 256
_FLEX_BLOCK = 128
# A stretch of this many tokens without a branch gets the causal kernel, which needs no mask.
_LONG_CHAIN = 128
# Each shape, gradient mode and dtype recompiles the kernel, and PyTorch's default limit is 8 recompilations.
_RECOMPILE_LIMIT = 64
# Tensor methods that do not need the mask's values.
_METADATA_METHODS = {"__get__", "__len__", "dim", "size", "numel", "is_floating_point", "get_device", "to"}
# The (device, dtype, heads, head size) for which a recompilation failed after `_flex_works` had passed.
_FLEX_FAILURES: set[tuple] = set()


class TreeMask(Tensor):
    """A lazy additive mask [1, 1, queries, keys] that replaces SDPA with tree attention when it is passed to SDPA.

    The model therefore needs no change, and a layer that gradient checkpointing recomputes takes the same path. Any
    other use of the mask, such as in eager attention, gets the dense mask.
    """

    layout_: "_Layout"

    @staticmethod
    def of(
        starts: NDArray,
        ends: NDArray,
        queries: int,
        dtype: torch.dtype,
        device: torch.device,
        window: tuple[NDArray, NDArray] | None = None,
    ) -> Tensor:
        """Build the mask. `starts` and `ends` are the keys' `PrefixTree.spans`, and the queries are the last keys.

        `window` holds each key's depth, and the minimum depth that each query attends to.
        """
        layout = _Layout(starts, ends, queries, dtype, device, window)
        if queries <= _BLOCK:
            return layout.dense
        # The values are NaN, so that code which bypasses this class fails visibly.
        mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(1, 1, queries, len(starts))
        tree_mask = mask.as_subclass(TreeMask)
        tree_mask.layout_ = layout
        return tree_mask

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func is scaled_dot_product_attention and len(args) == 3 and not options.get("dropout_p"):
            mask = options.get("attn_mask")
            if isinstance(mask, TreeMask):
                return mask.layout_.attend(
                    *args, scale=options.get("scale"), enable_gqa=options.get("enable_gqa", False)
                )
        with torch._C.DisableTorchFunctionSubclass():
            if getattr(func, "__name__", "") in _METADATA_METHODS:
                result = func(*args, **options)
                if result is args[0] or not isinstance(result, Tensor):
                    return result
            args, options = tree_map_only(TreeMask, lambda mask: mask.layout_.dense, (args, options))
            return func(*args, **options)


class _Layout:
    """The attention pattern of one forward pass, computed once and shared by all layers.

    A query attends to key j if the query's own start lies in [starts[j], ends[j]).
    """

    def __init__(
        self,
        starts: NDArray,
        ends: NDArray,
        queries: int,
        dtype: torch.dtype,
        device: torch.device,
        window: tuple[NDArray, NDArray] | None = None,
    ) -> None:
        self._starts = starts
        self._ends = ends
        self._places = starts[len(starts) - queries :]
        self._dtype = dtype
        self._device = device
        self._window = window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        kind = query.device, value.dtype, query.shape[1], query.shape[-1]
        if query.is_cuda and not self._window and kind not in _FLEX_FAILURES and _flex_works(*kind):
            try:
                return self.with_flex(_compiled_flex(), query, key, value, **options)
            except torch._dynamo.exc.TorchDynamoException as error:
                _FLEX_FAILURES.add(kind)
                _warn_of_flex(error)
        return self.in_blocks(query, key, value, **options)

    def in_blocks(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Compute attention for each block of queries, against only the keys that some query in it attends to."""
        outputs = []
        parts = query.split([size for size, _, _ in self._blocks], 2)
        for part, (_, seen, mask) in zip(parts, self._blocks, strict=True):
            if isinstance(seen, slice):
                keys = key[:, :, seen]
                values = value[:, :, seen]
            else:
                keys = key.index_select(2, seen)
                values = value.index_select(2, seen)
            if mask is None:
                # The causal kernel aligns to the first key, so the chain's ancestors get zero queries as padding.
                before = keys.shape[2] - part.shape[2]
                padded = pad(part, (0, 0, before, 0)) if before else part
                output = scaled_dot_product_attention(padded, keys, values, is_causal=True, **options)[:, :, before:]
            else:
                output = scaled_dot_product_attention(part, keys, values, mask, **options)
            outputs.append(output)
        return torch.cat(outputs, dim=2)

    def with_flex(self, flex: Callable, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        # Under autocast, the rotary embedding leaves queries and keys in fp32.
        return flex(query.to(value.dtype), key.to(value.dtype), value, block_mask=self.block_mask, **options)

    @cached_property
    def dense(self) -> Tensor:
        return self._additive(slice(None), slice(None))

    @cached_property
    def block_mask(self) -> BlockMask:
        """FlexAttention's block mask, which lists the partly visible blocks and the fully visible ones."""
        # The kernel evaluates whole blocks, including the part past the end of the sequence.
        starts, ends = (np.pad(one, (0, -len(one) % _FLEX_BLOCK)) for one in (self._starts, self._ends))
        places = np.pad(self._places, (0, -len(self._places) % _FLEX_BLOCK), mode="edge")
        touched, full = np.empty((2, len(places) // _FLEX_BLOCK, len(starts) // _FLEX_BLOCK), dtype=bool)
        for row, block in enumerate(places.reshape(-1, _FLEX_BLOCK)):
            low = block.min()
            high = block.max()
            touched[row] = ((starts <= high) & (ends > low)).reshape(-1, _FLEX_BLOCK).any(1)
            full[row] = ((starts <= low) & (ends > high)).reshape(-1, _FLEX_BLOCK).all(1)
        lists = [one for table in (touched & ~full, full) for one in (table.sum(1), np.argsort(~table, kind="stable"))]
        first, last, own = map(self._on_device, (starts, ends, places))
        counts, blocks, full_counts, full_blocks = (self._on_device(one)[None, None] for one in lists)
        return BlockMask.from_kv_blocks(
            counts,
            blocks,
            full_counts,
            full_blocks,
            BLOCK_SIZE=_FLEX_BLOCK,
            mask_mod=lambda _, __, i, j: (first[j] <= own[i]) & (own[i] < last[j]),
            seq_lengths=(len(self._places), len(self._starts)),
        )

    @cached_property
    def _blocks(self) -> list[tuple[int, Tensor | slice, Tensor | None]]:
        """For each block of queries: its size, the keys that it attends to, and its mask (None for a long chain)."""
        blocks = []
        for start, end, is_chain in self._runs():
            ordered = np.sort(self._places[start:end])
            seen = np.flatnonzero(ordered.searchsorted(self._starts) < ordered.searchsorted(self._ends))
            if self._window:
                seen = seen[self._window[0][seen] >= self._window[1][start:end].min()]
            mask = None if is_chain else self._additive(slice(start, end), seen)
            # Contiguous keys are sliced, which avoids a copy.
            stretch = slice(int(seen[0]), int(seen[-1]) + 1)
            is_contiguous = stretch.stop - stretch.start == len(seen)
            blocks.append((end - start, stretch if is_contiguous else torch.from_numpy(seen).to(self._device), mask))
        return blocks

    def _runs(self) -> Iterator[tuple[int, int, bool]]:
        places = self._places
        ends = self._ends[len(self._ends) - len(self._places) :]
        # A token's parent comes before it, so if the token just before is an ancestor, it is the parent.
        branches = np.flatnonzero((places[1:] < places[:-1]) | (places[1:] >= ends[:-1])) + 1
        # Tokens with the same start attend to each other, as an image's tokens may.
        is_causal = not self._window and (places[1:] != places[:-1]).all()
        chains = [
            (start, end)
            for start, end in pairwise([0, *branches.tolist(), len(places)])
            if end - start >= _LONG_CHAIN
            and is_causal
            and ((self._starts < places[start]) & (self._ends > places[start])).sum() <= 2 * (end - start)
        ]
        done = 0
        for start, end in [*chains, (len(places), len(places))]:
            yield from ((at, min(at + _BLOCK, start), False) for at in range(done, start, _BLOCK))
            if end > start:
                yield start, end, True
            done = end

    def _additive(self, queries: slice, keys: Any) -> Tensor:
        """Return an additive mask. Eager attention would silently add a boolean mask to the scores."""
        own, starts, ends = map(self._on_device, (self._places[queries, None], self._starts[keys], self._ends[keys]))
        hidden = (own < starts) | (own >= ends)
        if self._window:
            hidden |= self._on_device(self._window[0][keys]) < self._on_device(self._window[1][queries, None])
        return (hidden.to(self._dtype) * torch.finfo(self._dtype).min)[None, None]

    def _on_device(self, numbers: NDArray) -> Tensor:
        return torch.from_numpy(numbers.astype(np.int32)).to(self._device)


@cache
def _compiled_flex() -> Callable:
    """Compile FlexAttention. With `fullgraph`, too many recompilations raise instead of silently running eagerly."""
    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT)(compiled)


@cache
def _flex_works(device: torch.device, dtype: torch.dtype, heads: int, head_size: int) -> bool:
    """Return whether FlexAttention compiles and gives the right result at two sizes. Warn if it does not."""
    generator = torch.Generator(device).manual_seed(0)
    try:
        # The caller may be in a checkpointed layer, which must not see the tensors that this saves.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            for length in (_BLOCK - 90, _BLOCK + 44):
                tree = PrefixTree.of([*range(9), *[branch] * length] for branch in (9, 10))
                layout = _Layout(*tree.spans(), len(tree), dtype, device)
                states = torch.randn(
                    3, 1, len(tree), heads, head_size, generator=generator, device=device, dtype=dtype
                )
                # The inputs have the same layout and scale as in a model.
                inputs = states.requires_grad_().transpose(2, 3)
                scale = head_size**-0.5
                outputs = layout.with_flex(_compiled_flex(), *inputs, scale=scale), layout.in_blocks(*inputs)
                results = [(output, *torch.autograd.grad(output.square().sum(), states)) for output in outputs]
                torch.testing.assert_close(*results, atol=0.2, rtol=0.05)
    except Exception as error:  # The compiler's errors have no common base.
        _warn_of_flex(error)
        return False
    return True


def _warn_of_flex(error: Exception) -> None:
    logger.warning(f"FlexAttention is not used ({str(error)[:200]}). Results are the same, but packs are slower.")
