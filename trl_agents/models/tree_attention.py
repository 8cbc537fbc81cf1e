"""Attention over a prefix tree that skips what is masked.

In a pack of thousands of tokens, each sees only its few hundred ancestors. Plain attention would compute the rest and
throw it away, so that a large pack could be slower than the padded rows that it replaces.
"""

import logging
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

logger = logging.getLogger(__name__)

_BLOCK = 256
_FLEX_BLOCK = 128


class TreeMask(Tensor):
    """An ordinary additive mask [1, 1, queries, keys], which takes over when it is handed to SDPA.

    So the model needs no change, a layer that is run again for activation checkpointing takes the same path, and any
    other use of the mask, such as eager attention's, is the dense one.
    """

    layout_: "_Layout"

    @staticmethod
    def of(visible: Tensor, dtype: torch.dtype) -> Tensor:
        # Additive, because eager attention takes a boolean mask without complaint and adds it to the scores.
        dense = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[None, None]
        if len(visible) <= _BLOCK:
            return dense
        mask = dense.as_subclass(TreeMask)
        mask.layout_ = _Layout(visible, dense)
        return mask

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
            return func(*args, **options)


class _Layout:
    """What is worked out once for a pass, and used by all its layers."""

    def __init__(self, visible: Tensor, dense: Tensor) -> None:
        self._visible, self._dense = visible, dense

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if query.is_cuda and _flex_works(query.device, value.dtype, query.shape[-1]):
            return self.with_flex(_compiled_flex(), query, key, value, **options)
        return self.in_blocks(query, key, value, **options)

    def in_blocks(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Each run of queries against just the keys that one of them sees."""
        outputs = [
            scaled_dot_product_attention(part, key.index_select(2, seen), value.index_select(2, seen), mask, **options)
            for part, (seen, mask) in zip(query.split(_BLOCK, dim=2), self._blocks, strict=True)
        ]
        return torch.cat(outputs, dim=2)

    def with_flex(self, flex: Callable, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        # Under autocast, the rotary embedding leaves queries and keys in fp32.
        return flex(query.to(value.dtype), key.to(value.dtype), value, block_mask=self._block_mask, **options)

    @cached_property
    def _blocks(self) -> list[tuple[Tensor, Tensor]]:
        seen = [rows.any(0).nonzero()[:, 0] for rows in self._visible.split(_BLOCK)]
        return [(keys, mask[..., keys]) for keys, mask in zip(seen, self._dense.split(_BLOCK, dim=2), strict=True)]

    @cached_property
    def _block_mask(self) -> BlockMask:
        rows, columns = self._visible.shape
        # The kernel asks about whole blocks, also where they overhang.
        visible = pad(self._visible, (0, -columns % _FLEX_BLOCK, 0, -rows % _FLEX_BLOCK))
        return create_block_mask(lambda _, __, i, j: visible[i, j], None, None, rows, columns, device=visible.device)


@cache
def _compiled_flex() -> Callable:
    return torch.compile(flex_attention, dynamic=True)


@cache
def _flex_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """FlexAttention is compiled on the spot, which fails on some set-ups. Try it, on two sizes, and say if not."""
    generator = torch.Generator(device).manual_seed(0)
    try:
        # The caller may be in a checkpointed layer, which must not see the tensors that this saves.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            for size in (_BLOCK + 44, 2 * _BLOCK + 7):
                visible = torch.ones(size, size, dtype=torch.bool, device=device).tril()
                visible[size // 2 :, 9 : size // 2] = False
                layout = TreeMask.of(visible, dtype).layout_  # type: ignore[attr-defined]
                states = torch.randn(3, 1, 2, size, head_size, generator=generator, device=device, dtype=dtype)
                states.requires_grad_()
                outputs = layout.with_flex(_compiled_flex(), *states), layout.in_blocks(*states)
                results = [(output, *torch.autograd.grad(output.square().sum(), states)) for output in outputs]
                torch.testing.assert_close(*results, atol=0.2, rtol=0.05)
    except Exception as error:  # The compiler's errors have no common base.
        logger.warning(f"FlexAttention is not used ({str(error)[:200]}). Results are the same, but packs are slower.")
        return False
    return True
