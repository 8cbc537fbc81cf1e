"""Sampling with continuous batching, on a fixed-shape KV cache that CUDA graphs can replay."""

import logging
from collections import deque
from collections.abc import Callable, Container, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer

from trl_agents.episodes import Query, Response, TokenIds, image_tokens
from trl_agents.models.cuda_graphs import Step
from trl_agents.models.head import transformers_model
from trl_agents.models.inputs import cache_keyword, forward
from trl_agents.models.packed_weights import PackedWeights
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.prefix_tree import Packing, PrefixTree
from trl_agents.models.reach import Window, masks_for
from trl_agents.models.sampling import EndTest, ReplyLimits, check_logp, draw_tokens
from trl_agents.models.scoring import run_tree
from trl_agents.models.vision import vision_of

logger = logging.getLogger(__name__)

# A prefill is a separate forward pass, so new prompts wait until they number this fraction of the running replies.
_JOINING_SHARE = 1 / 8
# A captured step's batch size is padded to a power of 2, and its length to a multiple of this.
_LENGTH_STEP = 256
# Packing the weights costs about as much time as it saves on this many tokens, so short jobs skip it.
_TOKENS_BEFORE_PACKING = 256
# A decoding step reads all the weights, so packing speeds it up as much as this many prompt tokens.
_TOKENS_OF_A_STEP = 16


@dataclass
class _Reply:
    key: Hashable
    prompt: TokenIds
    seed: int
    is_complete: EndTest
    # With M-RoPE an image takes fewer positions than tokens, and this is the difference.
    lag: int
    tokens: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)

    @property
    def position(self) -> int:
        """The position of the token that is fed next. The cache holds all earlier positions."""
        return len(self.prompt) + len(self.tokens) - 1


class ContinuousSampler:
    """A `Sampler` that adds waiting prompts to the running batch as replies finish.

    Each running reply has a row of the KV cache. A step sends one tensor to the device and reads one back. On a CPU,
    where a step's time grows with its rows, replies to the same prompt share a row until their tokens differ.

    Args:
        prefixes: The prefix cache for prefills, so that a prefix shared with earlier prompts is not recomputed.
        max_packed_tokens: The most tokens in one prefill pass.
        capture: A function that captures a step and returns a function to replay it.
    """

    def __init__(
        self,
        model: nn.Module,
        limits: ReplyLimits,
        batch_size: int,
        prefixes: PrefixCache,
        max_packed_tokens: int,
        capture: Callable[[Step], Step] | None = None,
    ) -> None:
        self._model = model
        self._limits = limits
        self._batch_size = batch_size
        self._prefixes = prefixes
        self._packing = Packing(batch_size, max_packed_tokens)
        self._capture = capture
        self._keyword = cache_keyword(model)
        weight = next(model.parameters())
        self._dtype = weight.dtype
        self._device = weight.device
        self._waiting: deque[_Reply] = deque()
        self._rows: list[list[_Reply]] = []
        self._shares_rows = weight.is_cpu and capture is None
        # For each layer, its keys and its values as [rows, heads, length, head size].
        self._layers: list[list[Tensor]] = []
        # Each row's token, position, seed, count of drawn tokens and lag.
        self._inputs = torch.zeros(batch_size, 5, dtype=torch.long, device=self._device)
        self._replays: dict[tuple[int, int], Step] = {}
        self._tokens = 0
        self._packed: PackedWeights | None = None

    def add(self, key: Hashable, prompt: TokenIds, seed: int, ends: EndTest | None = None) -> None:
        vision = vision_of(self._model)
        lag = 0
        if vision and vision.has_rope_rows and image_tokens(prompt):
            lag = len(prompt) - 1 - int(vision.positions(self._model, prompt).max())
        self._waiting.append(_Reply(key, prompt, seed, is_complete=self._limits.end_test(ends), lag=lag))

    @torch.no_grad()
    def advance(self) -> dict[Hashable, Response]:
        """Sample one token for each running reply, and return the replies that have finished."""
        self._admit()
        self._close_gaps()
        if not self._rows:
            return {}
        replies = [reply for row in self._rows for reply in row]
        inputs = [
            [(one.tokens or one.prompt)[-1], one.position, one.seed, len(one.tokens), one.lag] for one in replies
        ]
        step, rows = self._step_for(len(replies), max(one.position for one in replies) + 1)
        self._inputs[:rows] = torch.tensor(inputs + [[0] * 5] * (rows - len(inputs)))

        with self._weights_for(_TOKENS_OF_A_STEP):
            drawn = step().tolist()

        ended: dict[Hashable, Response] = {}
        for reply, (token, logp) in zip(replies, drawn, strict=False):
            reply.logps.append(check_logp(logp))
            reply.tokens.append(int(token))
            if len(reply.tokens) == self._limits.max_tokens or reply.is_complete(reply.tokens):
                ended[reply.key] = Response(Query(reply.prompt, (tuple(reply.tokens),)), 0, tuple(reply.logps))
        self._branch(ended)
        return ended

    def _branch(self, ended: Container[Hashable]) -> None:
        """Remove finished replies, and copy a shared row for the replies that sampled a different token."""
        for row in range(len(self._rows)):
            by_token: dict[int, list[_Reply]] = {}
            for reply in self._rows[row]:
                if reply.key not in ended:
                    by_token.setdefault(reply.tokens[-1], []).append(reply)
            self._rows[row] = by_token.pop(next(iter(by_token))) if by_token else []
            for replies in by_token.values():
                self._move(replies, row, self._free_row())

    def _free_row(self) -> int:
        if all(self._rows):
            self._rows.append([])
        return self._rows.index([])

    def _move(self, replies: list[_Reply], source: int, target: int) -> None:
        self._rows[target] = replies
        length = replies[0].position
        for buffer in (one for layer in self._layers for one in layer):
            buffer[target, :, :length] = buffer[source, :, :length]

    def _admit(self) -> None:
        running = sum(map(len, self._rows))
        count = min(len(self._waiting), self._batch_size - running)
        if not count or count < _JOINING_SHARE * running:
            return
        joining: dict[Hashable, list[_Reply]] = {}
        for place in range(count):
            reply = self._waiting.popleft()
            joining.setdefault(reply.prompt if self._shares_rows else place, []).append(reply)
        rows_of: dict[TokenIds, list[int]] = {}
        for replies in joining.values():
            row = self._free_row()
            self._rows[row] = replies
            reply = replies[0]
            # The first step feeds the last prompt token to get its logits. A one-token prompt is prefilled whole.
            rows_of.setdefault(reply.prompt[:-1] or reply.prompt, []).append(row)

        length = max(map(len, rows_of)) + self._limits.max_tokens
        for pack in self._packing.cut(Query(prefix, ()) for prefix in rows_of):
            tree = PrefixTree.of(query.prompt for query in pack)
            self._prefixes.make_room(len(tree))
            with self._weights_for(len(tree)):
                run_tree(self._model, tree, (), self._prefixes)
            self._grow(max(len(self._rows), running + count), length)
            places = [(row, self._prefixes.slots(query.prompt)) for query in pack for row in rows_of[query.prompt]]
            width = max(len(slots) for _, slots in places)
            rows = torch.tensor([row for row, _ in places], device=self._device)
            index = torch.from_numpy(np.concatenate([np.resize(slots, width) for _, slots in places])).to(self._device)
            for buffers, stored in zip(self._layers, self._prefixes.layers, strict=True):
                for buffer, states in zip(buffers, stored, strict=True):
                    taken = states[0].index_select(1, index).unflatten(1, (len(places), width))
                    buffer[:, :, :width].index_copy_(0, rows, taken.transpose(0, 1))

    def _weights_for(self, tokens: int) -> AbstractContextManager:
        self._tokens += tokens
        if self._tokens > _TOKENS_BEFORE_PACKING and not self._packed:
            self._packed = PackedWeights(self._model)
        return self._packed.in_use() if self._packed else nullcontext()

    def _grow(self, rows: int, length: int) -> None:
        """Enlarge the KV buffers if needed. They are reallocated only here, which invalidates the captured steps."""
        if not self._layers:
            self._layers = [[one[:0, :, :0] for one in layer] for layer in self._prefixes.layers]
        has_rows, _, has_length, _ = self._layers[0][0].shape
        more_rows = self._padded_rows(rows) - has_rows
        more_length = _padded_length(length) - has_length
        if more_rows > 0 or more_length > 0:
            self._replays.clear()
            for layer in self._layers:
                layer[:] = [pad(one, (0, 0, 0, max(more_length, 0), 0, 0, 0, max(more_rows, 0))) for one in layer]

    def _close_gaps(self) -> None:
        """Move the last rows into the free ones, so that a step does not compute empty rows."""
        while not all(self._rows):
            last = self._rows.pop()
            if last:
                self._move(last, len(self._rows), self._rows.index([]))

    def _step_for(self, rows: int, length: int) -> tuple[Step, int]:
        """Return the step, and the number of rows of `_inputs` that it reads."""
        if rows > len(self._rows):
            return partial(self._shared_step, rows, length), rows
        if self._capture is None:
            return partial(self._step, rows, length), rows
        padded_rows = self._padded_rows(rows)
        shape = (padded_rows, _padded_length(length))
        if shape in self._replays:
            return self._replays[shape], padded_rows
        return partial(self._captured_step, shape), padded_rows

    def _captured_step(self, shape: tuple[int, int]) -> Tensor:
        """Capture a step of this shape and run it. Repeating a step is safe, since it rewrites the same KV entries."""
        assert self._capture is not None
        step: Step = partial(self._step, *shape)
        try:
            step = self._capture(step)
            self._replays[shape] = step
        except RuntimeError as error:
            logger.warning(f"CUDA graphs are not used ({str(error)[:200]}). Replies are the same, but take longer.")
            self._capture = None
        return step()

    def _step(self, rows: int, length: int) -> Tensor:
        """Return [rows, 2]: the sampled token and its log-probability. This never synchronises with the device."""
        tokens, positions, seeds, counts, lags = self._inputs[:rows].unbind(1)
        return self._draw(self._logits(tokens, positions, lags, length), seeds, counts)

    def _shared_step(self, replies: int, length: int) -> Tensor:
        """Run `_step` for a batch in which several replies share a row of the cache."""
        tokens, positions, seeds, counts, lags = self._inputs[:replies].unbind(1)
        sizes = torch.tensor(list(map(len, self._rows)))
        firsts = sizes.cumsum(0) - sizes
        logits = self._logits(tokens[firsts], positions[firsts], lags[firsts], length)
        return self._draw(logits.repeat_interleave(sizes, dim=0), seeds, counts)

    def _draw(self, logits: Tensor, seeds: Tensor, counts: Tensor) -> Tensor:
        limits = self._limits
        return draw_tokens(logits, seeds, counts, limits.temperature, limits.top_p, limits.top_k)

    def _logits(self, tokens: Tensor, positions: Tensor, lags: Tensor, length: int) -> Tensor:
        rows = len(tokens)
        row_indices = torch.arange(rows, device=self._device)
        past = DynamicCache()
        past.layers = [
            _Rows(k[:rows, :, :length], v[:rows, :, :length], row_indices, positions) for k, v in self._layers
        ]
        places = torch.arange(length, device=self._device)
        own = positions[:, None, None, None]

        def mask(window: Window | None) -> Tensor:
            hidden = places > own
            if window:
                hidden = hidden | (places < window.floor(own))
            return hidden.to(self._dtype) * torch.finfo(self._dtype).min

        return forward(
            self._model,
            input_ids=tokens[:, None],
            position_ids=(positions - lags)[:, None],
            attention_mask=masks_for(transformers_model(self._model).config, length, mask),
            use_cache=True,
            **{self._keyword: past},
        ).logits[:, -1]

    def _padded_rows(self, rows: int) -> int:
        return min(1 << (rows - 1).bit_length(), self._batch_size)


class _Rows(DynamicLayer):
    """A layer's cache for one step. Each row's new key and value go to that row's own position."""

    def __init__(self, keys: Tensor, values: Tensor, rows: Tensor, positions: Tensor) -> None:
        super().__init__()
        self.keys = keys
        self.values = values
        self.is_initialized = True
        self._where = rows, slice(None), positions

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys[self._where] = key_states[:, :, 0].to(self.keys.dtype)
        self.values[self._where] = value_states[:, :, 0].to(self.values.dtype)
        return self.keys, self.values


def _padded_length(length: int) -> int:
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP
