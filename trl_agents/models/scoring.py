"""Computes the log-probabilities of replies in one forward pass, over a prefix tree or over padded rows."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trl_agents.episodes import Query, image_tokens
from trl_agents.models.head import capturing_states, plain_head, read_out, reading_out, transformers_model
from trl_agents.models.inputs import cache_keyword, forward, left_padded
from trl_agents.models.prefix_cache import ABSENT, PrefixCache
from trl_agents.models.prefix_tree import ROOT, PrefixTree, padded_size
from trl_agents.models.reach import Window, masks_for
from trl_agents.models.tree_attention import TreeMask
from trl_agents.models.vision import vision_for_images

# Tree attention costs more per token, so a tree is used only if it has at most this fraction of the padded tokens.
_MAX_TOKEN_FRACTION = {"sdpa": 0.85, "eager": 0.4}


@dataclass(frozen=True)
class Scores:
    """One query's results.

    Attributes:
        logps, entropies: Per-token values, as [replies, tokens of the longest reply], padded with 0.
        state: The last hidden state at the end of the prompt.
    """

    logps: Tensor
    entropies: Tensor | None = None
    state: Tensor | None = None

    def cpu(self) -> "Scores":
        return Scores(
            logps=self.logps.cpu(),
            entropies=None if self.entropies is None else self.entropies.cpu(),
            state=None if self.state is None else self.state.cpu(),
        )

    def action_logps(self, temperature: float) -> Tensor:
        """Return the "choose" policy: a log-softmax, over the replies, of their summed token log-probabilities."""
        return (self.logps.sum(-1) / temperature).log_softmax(-1)


def action_table(scores: Sequence[Scores], temperature: float) -> Tensor:
    """Return `action_logps` for many queries at once, as [queries, most replies], padded with 0."""
    totals = torch.cat([one.logps.sum(-1) for one in scores]) / temperature
    counts = torch.tensor([len(one.logps) for one in scores], device=totals.device)
    is_action = torch.arange(max(len(one.logps) for one in scores), device=totals.device) < counts[:, None]
    logps = totals.new_full(is_action.shape, -torch.inf).masked_scatter(is_action, totals).log_softmax(-1)
    return logps.masked_fill(~is_action, 0.0)


def score(
    model: nn.Module,
    queries: Sequence[Query],
    share_prefixes: bool,
    temperature: float = 1.0,
    with_entropy: bool = False,
    cache: PrefixCache | None = None,
    chunk_head: bool = False,
    with_states: bool = False,
) -> list[Scores]:
    """Score every reply of every query in exactly one call of `model`, which may be wrapped for several ranks.

    Args:
        chunk_head: Compute the logits in chunks. This is only valid for a model that does not scale or cap them.
    """
    device = next(model.parameters()).device
    targets = torch.tensor([token for query in queries for reply in query.replies for token in reply], device=device)
    reading = {"targets": targets, "temperature": temperature, "with_entropy": with_entropy}

    tree = PrefixTree()
    head = plain_head(model) if chunk_head else None
    predictors = [node for query in queries for node in tree.add_query(query)] if share_prefixes else []
    kept, places = np.unique(predictors, return_inverse=True)
    fresh = int((cache.find(tree, kept.tolist()) == ABSENT).sum()) if cache else len(tree)
    if share_prefixes and _is_worth_sharing(model, fresh, queries):
        run = partial(run_tree, model, tree, kept.tolist(), cache)
        width = len(kept)
    else:
        lengths = [len(reply) for query in queries for reply in query.replies]
        width = max(lengths)
        places = np.concatenate([np.arange(i * width - length, i * width) for i, length in enumerate(lengths, 1)])
        run = partial(_run_padded, model, queries, width)
    rows = torch.from_numpy(places).to(device)
    capturing: Any = capturing_states(model) if with_states else nullcontext()
    with capturing as states:
        if head:
            with reading_out(head, width, rows=rows, **reading):
                results = run()[0]
        else:
            logits = run()[:, -width:].flatten(0, 1)
            results = read_out(nn.Identity(), logits, rows, targets, temperature, with_entropy, logits.shape[-1])
    scores = by_query(queries, results[:, 0], results[:, 1] if with_entropy else None)
    if not with_states:
        return scores
    firsts = [0, *accumulate(sum(map(len, query.replies)) for query in queries)][:-1]
    at_prompt_ends = states[0][:, -width:].flatten(0, 1)[rows[firsts]]
    return [replace(one, state=state) for one, state in zip(scores, at_prompt_ends, strict=True)]


@torch.no_grad()
def score_after_prompt(model: nn.Module, query: Query, temperature: float, most_rows: int = 64) -> Scores:
    """Score a query without a prefix tree, by computing the prompt once and copying its KV cache for each reply."""
    device = next(model.parameters()).device
    keyword = cache_keyword(model)
    inputs = left_padded(model, [query.prompt])
    first = forward(model, **inputs, use_cache=True, logits_to_keep=1)
    start = inputs["position_ids"].max() + 1
    logps = []
    for offset in range(0, len(query.replies), most_rows):
        replies = query.replies[offset : offset + most_rows]
        # Right padding does not affect the tokens before it.
        width = max(2, *map(len, replies))
        ids = torch.tensor([reply + (0,) * (width - len(reply)) for reply in replies], device=device)
        past = copy.deepcopy(first[keyword])
        past.reorder_cache(torch.zeros_like(ids[:, 0]))
        positions = torch.arange(width - 1, device=device).expand(len(ids), -1) + start
        later = forward(model, input_ids=ids[:, :-1], position_ids=positions, use_cache=True, **{keyword: past}).logits
        for row, reply in enumerate(replies):
            logits = torch.cat([first.logits[0, -1:], later[row, : len(reply) - 1]]).float() / temperature
            logps.append(logits.log_softmax(-1).gather(1, ids[row, : len(reply), None])[:, 0])
    return by_query([query], torch.cat(logps), None)[0]


def by_query(queries: Sequence[Query], logps: Tensor, entropies: Tensor | None) -> list[Scores]:
    """Split flat per-token values, which are ordered by reply, into one `Scores` for each query."""
    lengths = torch.tensor([len(reply) for query in queries for reply in query.replies], device=logps.device)
    widths = [max(map(len, query.replies)) for query in queries]
    widest = max(widths)
    filled = torch.arange(widest, device=logps.device) < lengths[:, None]

    def tables(per_token: Tensor) -> list[Tensor]:
        padded = per_token.new_zeros(filled.shape).masked_scatter(filled, per_token)
        parts = padded.split([len(query.replies) for query in queries])
        return [part if width == widest else part[:, :width] for part, width in zip(parts, widths, strict=True)]

    if entropies is None:
        return [Scores(table) for table in tables(logps)]
    pairs = zip(tables(logps), tables(entropies), strict=True)
    return [Scores(logp_table, entropy_table) for logp_table, entropy_table in pairs]


def run_tree(model: nn.Module, tree: PrefixTree, predicting: Sequence[int], cache: PrefixCache | None) -> Tensor:
    """Feed the nodes that `cache` lacks, add them to it, and return the model's output at the `predicting` nodes."""
    slots = cache.find(tree, predicting) if cache else np.full(len(tree), ABSENT)
    if not (slots == ABSENT).any():
        return torch.empty(0)
    weight = next(model.parameters())
    past: Any = cache.load(slots[slots != ABSENT]) if cache else None
    config = transformers_model(model).config
    fresh = np.flatnonzero(slots == ABSENT)
    # No branch or cached prefix ends inside an image, so a pass always has complete images.
    images = image_tokens([tree.tokens[node] for node in fresh]) if min(tree.tokens) < 0 else None
    vision = None if images is None else vision_for_images(model)
    both_ways = bool(vision and vision.attends_both_ways)
    inputs, order = tree_inputs(tree, slots, predicting, weight.dtype, weight.device, config, both_ways)
    inputs["images"] = images or ()
    if vision and vision.has_rope_rows:
        inputs["position_ids"] = torch.from_numpy(_rope_rows(model, tree)[:, None, fresh]).to(weight.device)
    if cache:
        inputs[cache_keyword(model)] = past
    output = forward(model, **inputs, use_cache=cache is not None)
    if cache:
        cache.store(tree, order, past, predicting)
    return output.logits


def tree_inputs(
    tree: PrefixTree,
    slots: NDArray,
    predicting: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    config: Any = None,
    images_both_ways: bool = False,
) -> tuple[dict[str, Any], NDArray]:
    """Return the model inputs for the uncached nodes, and the order of all nodes among the attention keys."""
    fresh = np.flatnonzero(slots == ABSENT)
    order = np.concatenate([np.flatnonzero(slots != ABSENT), fresh])
    depths = np.array(tree.depths)
    numbers = {
        "input_ids": np.array(tree.tokens)[None, fresh],
        "position_ids": depths[None, fresh],
        "logits_to_keep": fresh.searchsorted(predicting or fresh[:1]),
    }
    inputs: dict[str, Any] = {name: torch.from_numpy(one).to(device) for name, one in numbers.items()}
    # A tree without a branch is an ordinary sequence.
    if len(fresh) < len(tree) or depths[-1] + 1 < len(tree) or images_both_ways:
        starts, ends = tree.spans()
        if images_both_ways:
            # Tokens with the same span start attend to each other.
            tokens = np.array(tree.tokens)
            continues_image = (tokens < 0) & (tokens == np.roll(tokens, 1))
            starts = starts[np.maximum.accumulate(np.where(continues_image, 0, np.arange(len(tree))))]

        def mask(window: Window | None) -> Tensor:
            near = (depths[order], window.floor(depths[fresh])) if window else None
            return TreeMask.of(starts[order], ends[order], len(fresh), dtype, device, near)

        inputs["attention_mask"] = masks_for(config, int(depths.max()) + 1, mask) if config else mask(None)
    return inputs, order


def _rope_rows(model: nn.Module, tree: PrefixTree) -> NDArray:
    """Return the M-RoPE positions of all nodes, as [3, nodes]."""
    positions = np.zeros((3, len(tree)), np.int64)
    for parent, start, end in tree.runs():
        first = 0 if parent == ROOT else positions[:, parent].max() + 1
        positions[:, start:end] = vision_for_images(model).positions(model, tree.tokens[start:end], first)
    return positions


def _is_worth_sharing(model: nn.Module, tokens: int, queries: Sequence[Query]) -> bool:
    attention = transformers_model(model).config.get_text_config()._attn_implementation
    return tokens <= _MAX_TOKEN_FRACTION.get(attention, 1) * padded_size(queries)


def _run_padded(model: nn.Module, queries: Sequence[Query], width: int) -> Tensor:
    """Return the output at the last `width` positions. A model that ignores `logits_to_keep` returns all."""
    rows = [query.prompt + reply[:-1] for query in queries for reply in query.replies]
    return forward(model, **left_padded(model, rows), logits_to_keep=width, use_cache=False).logits
