"""Computes log-probabilities and entropies from a model's output layer, in chunks of bounded size."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Logits in one chunk: 64 MB in fp32. A GPU needs several hundred rows at a time to be kept busy.
MAX_LOGITS = 2**24
MAX_LOGITS_ON_A_GPU = 2**26


def read_out(
    logits_of: Callable[[Tensor], Tensor],
    states: Tensor,
    rows: Tensor,
    targets: Tensor,
    temperature: float,
    with_entropy: bool,
    vocabulary: int,
) -> Tensor:
    """Return [targets, 2]: each target token's log-probability, and the entropy (or 0) at its row of `states`.

    Only the last chunk's logits are kept for the backward pass. The others are recomputed there.
    """

    def chunk(part: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        logps = (logits_of(part).float() / temperature).log_softmax(-1)
        entropies = -(logps.exp() * logps).sum(-1) if with_entropy else logps.new_zeros(len(logps))
        return torch.stack([logps[rows, targets], entropies[rows]], dim=1)

    size = max((MAX_LOGITS if states.is_cpu else MAX_LOGITS_ON_A_GPU) // vocabulary, 1)
    order = rows.argsort(stable=True)
    parts = states.split(size)
    counts = torch.bincount(rows // size, minlength=len(parts)).tolist()
    results: list[Tensor] = []
    for part, members in zip(parts, order.split(counts), strict=True):
        recompute = torch.is_grad_enabled() and len(results) < len(parts) - 1
        run = partial(checkpoint, chunk, use_reentrant=False) if recompute else chunk
        results.append(run(part, rows[members] % size, targets[members]))
    return torch.cat(results)[order.argsort()]


def plain_head(model: nn.Module) -> nn.Linear | None:
    """Return the output layer if it is a plain `nn.Linear`, or None if it is adapted, quantized or offloaded."""
    head = transformers_model(model).get_output_embeddings()
    return head if type(head) is nn.Linear and "forward" not in vars(head) else None


@contextmanager
def reading_out(head: nn.Linear, width: int, **arguments: Any) -> Iterator[None]:
    """Make the output layer return `read_out` of its last `width` positions in place of logits.

    The layer is still called once inside the model's forward pass, which DDP and ZeRO-3 rely on.
    """

    def forward(states: Tensor) -> Tensor:
        logits_of = partial(nn.Linear.forward, head)
        return read_out(logits_of, states[:, -width:].flatten(0, 1), vocabulary=head.out_features, **arguments)[None]

    vars(head)["forward"] = forward
    try:
        yield
    finally:
        del vars(head)["forward"]


@contextmanager
def capturing_states(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list to which each forward pass appends the hidden states that reach the output layer."""
    states: list[Tensor] = []
    head = transformers_model(model).get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]), prepend=True):
        yield states


def transformers_model(model: nn.Module) -> Any:
    """Return the transformers model inside any adapter or distributed wrapper."""
    return next(module for module in model.modules() if hasattr(type(module), "get_output_embeddings"))
