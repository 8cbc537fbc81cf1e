"""Attention over a prefix tree that skips what is masked, and never builds the whole mask.

In a pack of thousands of tokens, each sees only its few hundred ancestors. Plain attention would compute the rest and
throw it away, so that a large pack could be slower than the padded rows that it replaces.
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
# Sizes, gradients and precisions each bring a variant of the kernel, and PyTorch's own limit is 8.
_MOST_VARIANTS = 64
# What can be asked of a mask without its values.
_WITHOUT_VALUES = {"__get__", "__len__", "dim", "size", "numel", "is_floating_point", "get_device", "to"}
# The devices, precisions and heads for which a variant has failed to compile after the trial.
_FLEX_FAILURES: set[tuple] = set()


class TreeMask(Tensor):
    """Stands for an additive mask [1, 1, queries, keys], and takes over when it is handed to SDPA.

    So the model needs no change, and a layer that is run again for activation checkpointing takes the same path. Any
    other use of the mask, such as eager attention's, gets the dense one.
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
        """`starts` and `ends` are the keys' `PrefixTree.spans`. The queries are the last of the keys. A `window` has
        each key's depth, and the least depth that each query sees."""
        layout = _Layout(starts, ends, queries, dtype, device, window)
        if queries <= _BLOCK:
            return layout.dense
        # Whatever got past this class to the values would fail loudly.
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
            if getattr(func, "__name__", "") in _WITHOUT_VALUES:
                result = func(*args, **options)
                if result is args[0] or not isinstance(result, Tensor):
                    return result
            args, options = tree_map_only(TreeMask, lambda mask: mask.layout_.dense, (args, options))
            return func(*args, **options)


class _Layout:
    """What is worked out once for a pass, and used by all its layers. Key j is seen by the query whose own start lies
    in [starts[j], ends[j])."""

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
        """Each run of queries against just the keys that one of them sees."""
        outputs = []
        for part, (_, seen, mask) in zip(
            query.split([size for size, *_ in self._blocks], 2), self._blocks, strict=True
        ):
            keys, values = (
                one[:, :, seen] if isinstance(seen, slice) else one.index_select(2, seen) for one in (key, value)
            )
            if mask is None:
                # The causal kernel counts from the first key, so the chain's ancestors get empty queries.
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
        """FlexAttention's table of blocks: those that a query may see a part of, and those that all see in full."""
        # The kernel asks about whole blocks, also where they overhang.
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
        """For each run of queries: its size, the keys that it sees, and its mask, which a long chain does without."""
        blocks = []
        for start, end, is_chain in self._runs():
            ordered = np.sort(self._places[start:end])
            seen = np.flatnonzero(ordered.searchsorted(self._starts) < ordered.searchsorted(self._ends))
            if self._window:
                seen = seen[self._window[0][seen] >= self._window[1][start:end].min()]
            mask = None if is_chain else self._additive(slice(start, end), seen)
            # Keys that lie side by side need no copy.
            stretch = slice(int(seen[0]), int(seen[-1]) + 1)
            is_unbroken = stretch.stop - stretch.start == len(seen)
            blocks.append((end - start, stretch if is_unbroken else torch.from_numpy(seen).to(self._device), mask))
        return blocks

    def _runs(self) -> Iterator[tuple[int, int, bool]]:
        places = self._places
        ends = self._ends[len(self._ends) - len(self._places) :]
        # A token's parent comes before it, so if the token just before is an ancestor, it is the parent.
        branches = np.flatnonzero((places[1:] < places[:-1]) | (places[1:] >= ends[:-1])) + 1
        # Tokens that share a place see each other, as those of an image may.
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
            yield from [(start, end, True)] * (end > start)
            done = end

    def _additive(self, queries: slice, keys: Any) -> Tensor:
        """Eager attention would take a boolean mask without complaint, and add it to the scores."""
        own, starts, ends = map(self._on_device, (self._places[queries, None], self._starts[keys], self._ends[keys]))
        hidden = (own < starts) | (own >= ends)
        if self._window:
            hidden |= self._on_device(self._window[0][keys]) < self._on_device(self._window[1][queries, None])
        return (hidden.to(self._dtype) * torch.finfo(self._dtype).min)[None, None]

    def _on_device(self, numbers: NDArray) -> Tensor:
        return torch.from_numpy(numbers.astype(np.int32)).to(self._device)


@cache
def _compiled_flex() -> Callable:
    """With `fullgraph`, too many variants are an error, and no silent return to dense eager attention."""
    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS)(compiled)


@cache
def _flex_works(device: torch.device, dtype: torch.dtype, heads: int, head_size: int) -> bool:
    """FlexAttention is compiled on the spot, which fails on some set-ups. Try it, on two sizes, and say if not."""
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
                # Laid out and scaled as in a model.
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
