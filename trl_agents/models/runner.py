"""Runs forward passes with the optimisations that a model supports."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from trl_agents.episodes import Query, image_tokens
from trl_agents.models.cuda_graphs import CUDAGraphs
from trl_agents.models.decoding import ContinuousSampler
from trl_agents.models.head import transformers_model
from trl_agents.models.memory import cache_capacity, device_memory
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.prefix_tree import Packing
from trl_agents.models.probe import Shortcuts, can_refill, can_share_a_prompt, probe
from trl_agents.models.reach import longrope_threshold
from trl_agents.models.sampling import BatchSampler, ReplyLimits, Sampler, SplitSampler, sample_replies
from trl_agents.models.scoring import Scores, score
from trl_agents.models.vision import vision_of

logger = logging.getLogger(__name__)


class ModelRunner:
    """Scores and samples with the model that is passed to each call, so one runner also serves the reference model.

    Args:
        max_packed_tokens: The most tokens in one scoring pass.
        share_prefixes: False computes each reply in a padded row of its own.
    """

    def __init__(self, max_packed_tokens: int = 2048, share_prefixes: bool = True) -> None:
        self.max_packed_tokens = max_packed_tokens
        self._merge_equal = share_prefixes
        self.shortcuts: Shortcuts | None = None if share_prefixes else Shortcuts()
        self._can_refill: bool | None = None
        self._can_share_a_prompt: bool | None = None if share_prefixes else False
        self._border: int | None = None
        self._pads_images = False
        self.is_examined = False

    def examine(self, model: nn.Module) -> Shortcuts:
        """Detect which shortcuts the model supports, and cache the result. The weights must not be sharded."""
        self.is_examined = True
        self._border = longrope_threshold(transformers_model(model).config)
        if self.shortcuts is None:
            self.shortcuts = probe(model)
            vision = vision_of(model)
            self._pads_images = bool(self.shortcuts.share_prefixes and vision and not vision.allows_tree)
            if self._pads_images:
                logger.warning(
                    "Prefixes are not shared in prompts with images, because the model gives those a mask of its own. "
                    "Results are the same, but take longer."
                )
        return self.shortcuts

    def packing(self, max_queries: int) -> Packing:
        assert self.shortcuts is not None
        return Packing(
            max_queries,
            self.max_packed_tokens,
            share_prefixes=self.shortcuts.share_prefixes,
            merge_equal=self._merge_equal,
            border=self._border,
            pads_images=self._pads_images,
        )

    def new_cache(self, model: nn.Module) -> PrefixCache | None:
        """Return a prefix cache that is valid until the weights change, or None if the model cannot use one."""
        # With LongRoPE, the keys of a prefix depend on the length of what follows it.
        if not self.examine(model).share_prefixes or self._border:
            return None
        config = transformers_model(model).config
        weight = next(model.parameters())
        size = 2 if torch.is_autocast_enabled(weight.device.type) else weight.element_size()
        return PrefixCache(cache_capacity(config, size, self.max_packed_tokens, device_memory(weight.device)))

    def score(
        self,
        model: nn.Module,
        queries: Sequence[Query],
        temperature: float = 1.0,
        with_entropy: bool = False,
        cache: PrefixCache | None = None,
        with_states: bool = False,
    ) -> list[Scores]:
        """Score the queries in one forward pass."""
        assert self.shortcuts is not None
        is_padded = self._pads_images and any(image_tokens(query.prompt) for query in queries)
        return score(
            model,
            queries,
            share_prefixes=self.shortcuts.share_prefixes and not is_padded,
            temperature=temperature,
            with_entropy=with_entropy,
            cache=cache,
            chunk_head=self.shortcuts.chunk_head,
            with_states=with_states,
        )

    def shares_only_prompts(self, model: nn.Module) -> bool:
        """Return whether a model without tree support can reuse a prompt's cache to score actions in inference."""
        if self.examine(model).share_prefixes or self._border:
            return False
        if self._can_share_a_prompt is None:
            self._can_share_a_prompt = can_share_a_prompt(model)
        return self._can_share_a_prompt

    def sampler(self, model: nn.Module, limits: ReplyLimits, batch_size: int, cache: PrefixCache | None) -> Sampler:
        # Continuous batching needs its KV buffers and CUDA graphs on one device.
        if len({parameter.device for parameter in model.parameters()}) != 1:
            cache = None
        if cache and self._can_refill is None:
            self._can_refill = can_refill(model)
        sample = partial(sample_replies, model, **limits.keywords)
        in_batches = BatchSampler(sample, batch_size, partial(self._batch_key, limits))
        if not (cache and self._can_refill):
            return in_batches
        weight = next(model.parameters())
        capture = CUDAGraphs(weight.device) if weight.is_cuda else None
        continuous = ContinuousSampler(model, limits, batch_size, cache, self.max_packed_tokens, capture)
        return SplitSampler(continuous, in_batches) if self._pads_images else continuous

    def _batch_key(self, limits: ReplyLimits, length: int) -> int:
        """Return a batching key for a prompt's length.

        Replies that may cross LongRoPE's threshold share a batch only if they would cross it at the same token.
        """
        return min(max(length, self._border - limits.max_tokens), self._border + 1) if self._border else 0
