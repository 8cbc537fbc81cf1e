"""Start-up checks that the optimised code paths match a model's plain forward pass. Some models fail silently."""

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
from trl_agents.models.scoring import Scores, score, score_after_prompt

logger = logging.getLogger(__name__)

_PREFIX = tuple(range(20, 32))
_WINDOW = 7
_QUERIES = [Query(_PREFIX + tuple(range(start, start + 9)), ((5, 6, 7), (5, 8), (9,))) for start in (33, 43, 53)]
_MODEL_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)


class Shortcuts(NamedTuple):
    share_prefixes: bool = False
    chunk_head: bool = False


@torch.no_grad()
def probe(model: PreTrainedModel) -> Shortcuts:
    """Return the shortcuts that the model supports, and warn if it cannot use a prefix tree."""
    with narrowed(model.config, _WINDOW):
        reason = _ruled_out(model)
        if not reason:
            reason = _disagreement(model, chunk_head=False)
        if not reason:
            chunk_head = _returns_bare_logits(model) and not _disagreement(model, chunk_head=True)
            return Shortcuts(share_prefixes=True, chunk_head=chunk_head)
    logger.warning(f"Prefixes are not shared in updates, because {reason}. Results are the same, but take longer.")
    return Shortcuts()


def _ruled_out(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    if config._attn_implementation not in ("eager", "sdpa"):
        return f"{config._attn_implementation} attention takes no tree mask (sdpa does)"
    return None if windows_of(config) else "some of the model's layers take no mask, such as recurrent ones"


@torch.no_grad()
def can_share_a_prompt(model: PreTrainedModel) -> bool:
    """Return whether `score_after_prompt` matches the plain forward pass, and warn if it does not."""
    try:
        shared = [score_after_prompt(model, query, 1.0).logps for query in _QUERIES]
        gap = _gap([one.logps for one in score(model, _QUERIES, share_prefixes=False)], shared)
        reason = None if gap < _tolerance(model) else f"a copy of its cache moves the log-probabilities by {gap:.2g}"
    except (*_MODEL_ERRORS, KeyError) as error:
        reason = f"the model's cache cannot be copied ({error})"
    if reason:
        logger.warning(f"A prompt is computed again for each action, because {reason}.")
    return not reason


def _disagreement(model: PreTrainedModel, chunk_head: bool) -> str | None:
    plain = score(model, _QUERIES, share_prefixes=False)
    cache = PrefixCache(capacity=256)
    try:
        packed: list[Scores] = []
        for part in (_QUERIES[:2], _QUERIES[2:]):
            packed += score(model, part, share_prefixes=True, cache=cache, chunk_head=chunk_head)
    except _MODEL_ERRORS as error:
        return f"the model rejects a tree mask ({error})"
    gap = _gap([one.logps for one in plain], [one.logps for one in packed])
    return None if gap < _tolerance(model) else f"a prefix tree moves the log-probabilities by {gap:.2g}"


@torch.no_grad()
def can_refill(model: PreTrainedModel) -> bool:
    """Return whether `ContinuousSampler` matches the plain forward pass, and warn if it does not.

    The model must support prefix trees.
    """
    limits = ReplyLimits(temperature=1.0, max_tokens=3, is_complete=lambda _: False)
    sampler = ContinuousSampler(model, limits, batch_size=2, prefixes=PrefixCache(256), max_packed_tokens=256)
    for seed, query in enumerate(_QUERIES[:2]):
        sampler.add(seed, query.prompt[: len(_PREFIX) + 4 * seed], seed)
    try:
        with narrowed(model.config, _WINDOW):
            replies = [reply for _ in range(3) for reply in sampler.advance().values()]
            plain = score(model, [reply.query for reply in replies], share_prefixes=False)
        gap = _gap([one.logps[0].cpu() for one in plain], [torch.tensor(reply.logps) for reply in replies])
        reason = None if gap < _tolerance(model) else f"that moves the log-probabilities by {gap:.2g}"
    except _MODEL_ERRORS as error:
        reason = f"the model rejects a cache with a row for each ({error})"
    if reason:
        logger.warning(f"Replies do not join a running batch, because {reason}. They are the same, but take longer.")
    return not reason


def _gap(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    return float((torch.stack(ours) - torch.stack(theirs)).abs().mean())


def _tolerance(model: PreTrainedModel) -> float:
    """Return the largest acceptable mean difference in log-probabilities.

    In half precision it grows with the model's rounding error, which is measured by changing the batch's shape.
    """
    weight = next(model.parameters())
    if weight.dtype == torch.float32 and weight.is_cpu and not torch.is_autocast_enabled("cpu"):
        return 1e-3
    alone = [score(model, [query], share_prefixes=False)[0].logps for query in _QUERIES]
    padded = score(model, [*_QUERIES, Query(_PREFIX * 3, ((5,),))], share_prefixes=False)[:-1]
    return max(0.15, min(4 * _gap(alone, [one.logps for one in padded]), 0.5))


def _returns_bare_logits(model: PreTrainedModel) -> bool:
    """Return whether the logits are exactly the output layer's result, which some models scale or cap.

    The comparison is exact because a mild cap could hide in bf16's rounding error.
    """
    given: list[torch.Tensor] = []
    with model.get_output_embeddings().register_forward_hook(lambda _, __, output: given.append(output.clone())):
        logits = forward(model, torch.tensor([_PREFIX], device=model.device), use_cache=False).logits
    return len(given) == 1 and torch.equal(given[0].float(), logits.float())
