"""The check, at start-up, that the short cuts give a model's plain result. Some models would fail silently."""

import logging
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from trl_agents.episodes import Query
from trl_agents.models.decoding import ContinuousSampler
from trl_agents.models.inputs import forward
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.reach import narrowed, windows_of
from trl_agents.models.sampling import ReplyLimits
from trl_agents.models.scoring import score, score_after_prompt

logger = logging.getLogger(__name__)

_STEM = tuple(range(20, 32))
_WINDOW = 7
_QUERIES = [Query(_STEM + tuple(range(start, start + 9)), ((5, 6, 7), (5, 8), (9,))) for start in (33, 43, 53)]
_REJECTIONS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)


class Shortcuts(NamedTuple):
    share_prefixes: bool = False
    chunk_head: bool = False


@torch.no_grad()
def probe(model: PreTrainedModel) -> Shortcuts:
    """What the model can take. If it cannot take a prefix tree, say so."""
    with narrowed(model.config, _WINDOW):
        reason = _ruled_out(model) or _disagreement(model, chunk_head=False)
        if not reason:
            return Shortcuts(True, _returns_bare_logits(model) and not _disagreement(model, chunk_head=True))
    logger.warning(f"Prefixes are not shared in updates, because {reason}. Results are the same, but take longer.")
    return Shortcuts()


def _ruled_out(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    if config._attn_implementation not in ("eager", "sdpa"):
        return f"{config._attn_implementation} attention takes no tree mask (sdpa does)"
    return None if windows_of(config) else "some of the model's layers take no mask, such as recurrent ones"


@torch.no_grad()
def can_share_a_prompt(model: PreTrainedModel) -> bool:
    """Whether `score_after_prompt` gives the plain result. If not, say so."""
    try:
        shared = [score_after_prompt(model, query, 1.0).logps for query in _QUERIES]
        gap = _gap([one.logps for one in score(model, _QUERIES, share_prefixes=False)], shared)
        reason = None if gap < _tolerance(model) else f"a copy of its cache moves the log-probabilities by {gap:.2g}"
    except (*_REJECTIONS, KeyError) as error:
        reason = f"the model's cache cannot be copied ({error})"
    if reason:
        logger.warning(f"A prompt is computed again for each action, because {reason}.")
    return not reason


def _disagreement(model: PreTrainedModel, chunk_head: bool) -> str | None:
    plain = score(model, _QUERIES, share_prefixes=False)
    cache = PrefixCache(capacity=256)
    try:
        packed = [
            s
            for part in (_QUERIES[:2], _QUERIES[2:])
            for s in score(model, part, True, cache=cache, chunk_head=chunk_head)
        ]
    except _REJECTIONS as error:
        return f"the model rejects a tree mask ({error})"
    gap = _gap([one.logps for one in plain], [one.logps for one in packed])
    return None if gap < _tolerance(model) else f"a prefix tree moves the log-probabilities by {gap:.2g}"


@torch.no_grad()
def can_refill(model: PreTrainedModel) -> bool:
    """Whether a model that takes a prefix tree also gives its plain result in `ContinuousSampler`. If not, say so."""
    sampler = ContinuousSampler(model, ReplyLimits(1.0, 3, lambda _: False), 2, PrefixCache(256), 256)
    for seed, query in enumerate(_QUERIES[:2]):
        sampler.add(seed, query.prompt[: len(_STEM) + 4 * seed], seed)
    try:
        with narrowed(model.config, _WINDOW):
            replies = [reply for _ in range(3) for reply in sampler.advance().values()]
            plain = score(model, [reply.query for reply in replies], share_prefixes=False)
        gap = _gap([one.logps[0].cpu() for one in plain], [torch.tensor(reply.logps) for reply in replies])
        reason = None if gap < _tolerance(model) else f"that moves the log-probabilities by {gap:.2g}"
    except _REJECTIONS as error:
        reason = f"the model rejects a cache with a row for each ({error})"
    if reason:
        logger.warning(f"Replies do not join a running batch, because {reason}. They are the same, but take longer.")
    return not reason


def _gap(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    return float((torch.stack(ours) - torch.stack(theirs)).abs().mean())


def _tolerance(model: PreTrainedModel) -> float:
    """In half precision it grows with the model's own rounding, which a change of the batch's shape brings out."""
    weight = next(model.parameters())
    if weight.dtype == torch.float32 and weight.is_cpu and not torch.is_autocast_enabled("cpu"):
        return 1e-3
    alone = [score(model, [query], share_prefixes=False)[0].logps for query in _QUERIES]
    padded = score(model, [*_QUERIES, Query(_STEM * 3, ((5,),))], share_prefixes=False)[:-1]
    return max(0.15, min(4 * _gap(alone, [one.logps for one in padded]), 0.5))


def _returns_bare_logits(model: PreTrainedModel) -> bool:
    """Some models scale or cap what their output layer gives. A mild cap could hide in the rounding of bf16."""
    given: list[torch.Tensor] = []
    with model.get_output_embeddings().register_forward_hook(lambda _, __, output: given.append(output.clone())):
        logits = forward(model, torch.tensor([_STEM], device=model.device), use_cache=False).logits
    return len(given) == 1 and torch.equal(given[0].float(), logits.float())
