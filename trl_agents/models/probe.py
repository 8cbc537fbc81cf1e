"""The check, at start-up, that the short cuts give a model's plain result. Some models would fail silently."""

import logging
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from trl_agents.episodes import Query
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.scoring import score

logger = logging.getLogger(__name__)

_STEM = tuple(range(20, 32))
_QUERIES = [Query(_STEM + tuple(range(start, start + 9)), ((5, 6, 7), (5, 8), (9,))) for start in (33, 43, 53)]


class Shortcuts(NamedTuple):
    share_prefixes: bool = False
    chunk_head: bool = False


@torch.no_grad()
def probe(model: PreTrainedModel) -> Shortcuts:
    """What the model can take. If it cannot take a prefix tree, say so."""
    if reason := _ruled_out(model) or _disagreement(model, chunk_head=False):
        logger.warning(f"Prefixes are not shared, because {reason}. Results are the same, but scoring is slower.")
        return Shortcuts()
    return Shortcuts(True, _returns_bare_logits(model) and not _disagreement(model, chunk_head=True))


def _ruled_out(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    if config._attn_implementation not in ("eager", "sdpa"):
        return f"{config._attn_implementation} attention takes no tree mask (sdpa does)"
    # A window shows only in sequences longer than itself, so a short trial would miss it.
    windowed = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    layer_types = getattr(config, "layer_types", None) or ["windowed" if windowed else "full_attention"]
    if set(layer_types) != {"full_attention"} or "local" in getattr(config, "attention_layers", ()):
        return "some of the model's layers do not attend to the whole sequence"
    return None


def _disagreement(model: PreTrainedModel, chunk_head: bool) -> str | None:
    plain, cache = score(model, _QUERIES, share_prefixes=False), PrefixCache(capacity=256)
    try:
        packed = [
            s
            for part in (_QUERIES[:2], _QUERIES[2:])
            for s in score(model, part, True, cache=cache, chunk_head=chunk_head)
        ]
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        return f"the model rejects a tree mask ({error})"
    gap = float(torch.stack([a.logps - b.logps for a, b in zip(plain, packed, strict=True)]).abs().mean())
    weight = next(model.parameters())
    exact = weight.dtype == torch.float32 and weight.is_cpu and not torch.is_autocast_enabled("cpu")
    return None if gap < (1e-3 if exact else 0.15) else f"a prefix tree moves the log-probabilities by {gap:.2g}"


def _returns_bare_logits(model: PreTrainedModel) -> bool:
    """Some models scale or cap what their output layer gives. A mild cap could hide in the rounding of bf16."""
    given: list[torch.Tensor] = []
    with model.get_output_embeddings().register_forward_hook(lambda _, __, output: given.append(output.clone())):
        logits = model(torch.tensor([_STEM], device=model.device), use_cache=False).logits
    return len(given) == 1 and torch.equal(given[0].float(), logits.float())
