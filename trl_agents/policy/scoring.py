"""Log-probabilities of replies, from one forward pass over a prefix tree or over padded rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from trl_agents.episodes import Query
from trl_agents.policy.model_inputs import cache_keyword, left_padded
from trl_agents.policy.prefix_cache import PrefixCache
from trl_agents.policy.prefix_tree import PrefixTree

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    """One query's results, each [replies, tokens of the longest reply] and 0 past a reply's end."""

    logps: Tensor
    entropies: Tensor | None = None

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
) -> list[Scores]:
    """Score every reply of every query in exactly one call of `model`, which may be wrapped for several ranks."""
    logits, rows = _tree_logits(model, queries, cache) if share_prefixes else _padded_logits(model, queries)
    replies = [reply for query in queries for reply in query.replies]
    targets = torch.tensor([token for reply in replies for token in reply], device=logits.device)
    rows = rows.to(logits.device)
    distributions = (logits.float() / temperature).log_softmax(-1)

    def by_query(per_token: Tensor) -> list[Tensor]:
        by_reply = iter(per_token.split([len(reply) for reply in replies]))
        return [pad_sequence([next(by_reply) for _ in query.replies], batch_first=True) for query in queries]

    logps = by_query(distributions[rows, targets])
    if not with_entropy:
        return [Scores(query_logps) for query_logps in logps]
    entropies = by_query(-(distributions.exp() * distributions).sum(-1)[rows])
    return [Scores(*pair) for pair in zip(logps, entropies, strict=True)]


def can_share_prefixes(model: PreTrainedModel) -> bool:
    """Check that a prefix tree gives this model's plain result, and say so if not: some models fail silently."""
    reason = _why_no_prefix_tree(model)
    if reason:
        logger.warning(f"Prefixes are not shared, because {reason}. Results are the same, but scoring is slower.")
    return reason is None


@torch.no_grad()
def _why_no_prefix_tree(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    if config._attn_implementation not in ("eager", "sdpa"):
        return f"{config._attn_implementation} attention takes no tree mask (sdpa does)"
    # A window shows only in sequences longer than itself, so the probe below would miss it.
    windowed = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    layer_types = getattr(config, "layer_types", None) or ["windowed" if windowed else "full_attention"]
    if set(layer_types) != {"full_attention"} or "local" in getattr(config, "attention_layers", ()):
        return "some of the model's layers do not attend to the whole sequence"

    stem = tuple(range(20, 32))
    queries = [Query(stem + tuple(range(start, start + 9)), ((5, 6, 7), (5, 8), (9,))) for start in (33, 43, 53)]
    plain = score(model, queries, share_prefixes=False)
    cache = PrefixCache(capacity=256)
    try:
        packed = [*score(model, queries[:2], True, cache=cache), *score(model, queries[2:], True, cache=cache)]
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        return f"the model rejects a tree mask ({error})"
    gap = float(torch.stack([a.logps - b.logps for a, b in zip(plain, packed, strict=True)]).abs().mean())
    weight = next(model.parameters())
    exact = weight.dtype == torch.float32 and weight.is_cpu and not torch.is_autocast_enabled("cpu")
    return None if gap < (1e-3 if exact else 0.15) else f"a prefix tree moves the log-probabilities by {gap:.2g}"


def _tree_logits(model: nn.Module, queries: Sequence[Query], cache: PrefixCache | None) -> tuple[Tensor, Tensor]:
    """Return logits [predicting nodes, vocabulary], and the row of them that predicts each reply token."""
    tree = PrefixTree()
    predictors = [node for query in queries for node in tree.add_query(query)]
    predicting = set(predictors)
    cached = cache.find(tree, predicting) if cache else {}
    fresh = [node for node in range(len(tree)) if node not in cached]
    order = [*cached, *fresh]

    # The mask is additive because eager attention takes a boolean one without complaint and adds it to the scores.
    weight = next(model.parameters())
    visible = torch.from_numpy(tree.ancestors()[fresh][:, order]).to(weight.device)
    mask = torch.zeros_like(visible, dtype=weight.dtype).masked_fill_(~visible, torch.finfo(weight.dtype).min)
    positions = {node: position for position, node in enumerate(fresh)}
    kept, rows = torch.tensor([positions[node] for node in predictors]).unique(return_inverse=True)
    past = cache.load(list(cached.values())) if cache else None
    logits = _logits_at(
        model,
        kept.to(weight.device),
        input_ids=torch.tensor([[tree.tokens[node] for node in fresh]], device=weight.device),
        position_ids=torch.tensor([[tree.depths[node] for node in fresh]], device=weight.device),
        attention_mask=mask[None, None],
        use_cache=cache is not None,
        **({cache_keyword(model): past} if cache else {}),
    )
    if cache:
        cache.store(tree, order, past, predicting)
    return logits[0], rows


def _padded_logits(model: nn.Module, queries: Sequence[Query]) -> tuple[Tensor, Tensor]:
    """Like `_tree_logits`, with a row of its own for each reply."""
    pairs = [(query.prompt, reply) for query in queries for reply in query.replies]
    device = next(model.parameters()).device
    inputs = left_padded([prompt + reply[:-1] for prompt, reply in pairs], device)
    width, longest = inputs["input_ids"].shape[1], max(len(reply) for _, reply in pairs)
    logits = _logits_at(model, torch.arange(width - longest, width, device=device), **inputs, use_cache=False)
    rows = [row for i, (_, reply) in enumerate(pairs, 1) for row in range(i * longest - len(reply), i * longest)]
    return logits.flatten(0, 1), torch.tensor(rows)


def _logits_at(model: nn.Module, positions: Tensor, **inputs: object) -> Tensor:
    logits = model(**inputs, logits_to_keep=positions).logits
    # A model that does not know `logits_to_keep` returns every position.
    return logits if logits.shape[1] == len(positions) else logits[:, positions]
