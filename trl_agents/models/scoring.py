"""Log-probabilities of replies, from one forward pass over a prefix tree or over padded rows."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from trl_agents.episodes import Query
from trl_agents.models.head import capturing_states, plain_head, read_out, reading_out
from trl_agents.models.inputs import cache_keyword, left_padded
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.prefix_tree import PrefixTree
from trl_agents.models.tree_attention import TreeMask


@dataclass(frozen=True)
class Scores:
    """One query's results.

    Attributes:
        logps, entropies: Of each token, as [replies, tokens of the longest reply], and 0 past a reply's end.
        state: The last hidden state at the end of the prompt.
    """

    logps: Tensor
    entropies: Tensor | None = None
    state: Tensor | None = None

    def cpu(self) -> "Scores":
        return Scores(*(None if part is None else part.cpu() for part in (self.logps, self.entropies, self.state)))

    def action_logps(self, temperature: float) -> Tensor:
        """The "choose" policy: a log-softmax, over the replies, of their summed token log-probabilities."""
        return (self.logps.sum(-1) / temperature).log_softmax(-1)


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
        chunk_head: Never hold all the logits. Only for a tree, and a model that does not scale or cap them.
    """
    device = next(model.parameters()).device
    targets = torch.tensor([token for query in queries for reply in query.replies for token in reply], device=device)
    reading = {"targets": targets, "temperature": temperature, "with_entropy": with_entropy}

    def from_logits(logits: Tensor, rows: Tensor) -> Tensor:
        return read_out(nn.Identity(), logits, rows, targets, temperature, with_entropy, logits.shape[-1])

    with capturing_states(model) if with_states else nullcontext([]) as states:
        if share_prefixes:
            tree = PrefixTree()
            predictors = [node for query in queries for node in tree.add_query(query)]
            kept, places = np.unique(predictors, return_inverse=True)
            rows = torch.tensor(places, device=device)
            if chunk_head and (head := plain_head(model)):
                with reading_out(head, rows=rows, **reading):
                    results = run_tree(model, tree, kept.tolist(), cache)
            else:
                results = from_logits(run_tree(model, tree, kept.tolist(), cache), rows)
        else:
            logits, rows = _padded_logits(model, queries, device)
            results = from_logits(logits.flatten(0, 1), rows)
            states[:] = [state[:, -logits.shape[1] :] for state in states]
    scores = by_query(queries, results[:, 0], results[:, 1] if with_entropy else None)
    if not with_states:
        return scores
    firsts = [0, *accumulate(sum(map(len, query.replies)) for query in queries)][:-1]
    at_prompt_ends = states[0].flatten(0, 1)[rows[firsts]]
    return [replace(one, state=state) for one, state in zip(scores, at_prompt_ends, strict=True)]


def by_query(queries: Sequence[Query], logps: Tensor, entropies: Tensor | None) -> list[Scores]:
    """Sort out figures that run over all reply tokens, reply after reply."""

    lengths = torch.tensor([len(reply) for query in queries for reply in query.replies], device=logps.device)
    widths = [max(map(len, query.replies)) for query in queries]
    filled = torch.arange(max(widths), device=logps.device) < lengths[:, None]

    def tables(per_token: Tensor) -> list[Tensor]:
        padded = per_token.new_zeros(filled.shape).masked_scatter(filled, per_token)
        parts = padded.split([len(query.replies) for query in queries])
        return [part[:, :width] for part, width in zip(parts, widths, strict=True)]

    columns = [tables(logps)] if entropies is None else [tables(logps), tables(entropies)]
    return [Scores(*parts) for parts in zip(*columns, strict=True)]


def run_tree(model: nn.Module, tree: PrefixTree, predicting: Collection[int], cache: PrefixCache | None) -> Tensor:
    """Feed the nodes that `cache` lacks, add them to it, and return the model's output at the `predicting` nodes."""
    wanted = set(predicting)
    cached = cache.find(tree, wanted) if cache else {}
    fresh = [node for node in range(len(tree)) if node not in cached]
    if not fresh:
        return torch.empty(0)
    order, weight = [*cached, *fresh], next(model.parameters())
    positions = {node: position for position, node in enumerate(fresh)}
    visible = torch.from_numpy(tree.ancestors()[fresh][:, order] if cached else tree.ancestors())
    past = cache.load(list(cached.values())) if cache else None
    output = model(
        input_ids=torch.tensor([[tree.tokens[node] for node in fresh]], device=weight.device),
        position_ids=torch.tensor([[tree.depths[node] for node in fresh]], device=weight.device),
        attention_mask=TreeMask.of(visible.to(weight.device), weight.dtype),
        logits_to_keep=torch.tensor([positions[node] for node in predicting] or [0], device=weight.device),
        use_cache=cache is not None,
        **({cache_keyword(model): past} if cache else {}),
    )
    if cache:
        cache.store(tree, order, past, wanted)
    return output.logits[0]


def _padded_logits(model: nn.Module, queries: Sequence[Query], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return logits [replies, positions, vocabulary], and which of all those positions predicts each reply token."""
    pairs = [(query.prompt, reply) for query in queries for reply in query.replies]
    inputs = left_padded([prompt + reply[:-1] for prompt, reply in pairs], device)
    longest = max(len(reply) for _, reply in pairs)
    # A model that does not know `logits_to_keep` returns every position.
    logits = model(**inputs, logits_to_keep=longest, use_cache=False).logits[:, -longest:]
    rows = [row for i, (_, reply) in enumerate(pairs, 1) for row in range(i * longest - len(reply), i * longest)]
    return logits, torch.tensor(rows, device=device)
