"""Corrects for the drift between vLLM's log-probs and those of the policy that is trained."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from trl_agents._utils.notices import Notices
from trl_agents._utils.ranks import joined, on_every_rank, own_share
from trl_agents.episodes import Episode, Response
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.trainers.agent_config import AgentConfig

# Warn above this mean gap between a token's two log-probs. Rounding in bf16 explains a few hundredths.
_DRIFT_LIMIT = 0.1
# The drift is measured on about this many steps, spread over the rollout.
_MEASURED_STEPS = 128
# Rescoring is skipped up to this mean gap, if at most this share of the tokens would start outside the clip range.
_SMALL_DRIFT = 0.02
_RARELY_CLIPPED = 0.005


def correct_for_drift(
    episodes: Sequence[Episode], backend: TransformersBackend, args: AgentConfig, notices: Notices, exact: bool = False
) -> tuple[list[Episode], dict[str, float]]:
    """Return the episodes that vLLM played, ready to train on, and the drift metrics.

    A rescored step uses the trainer's log-probs as its old log-probs, and has an importance weight for each token. Any
    other step keeps vLLM's log-probs, so its ratio in the loss includes that weight. Both give the same gradient
    unless the weight is truncated or the ratio is clipped, so rescoring is skipped only if a sample of the steps shows
    that to be rare.

    Args:
        exact: Rescore every step, for an objective that compares the old log-probabilities with others.
    """
    responses = [step.decision.response for episode in episodes for step in episode.steps if step.decision.response]
    stride = 1 if exact else max(len(responses) // _MEASURED_STEPS, 1)
    measured = _rescored(responses[::stride], backend, args)
    rescored = measured
    if stride > 1 and _is_drift_small(measured, args):
        rescored = _rescored([one for one in responses if any(map(math.isnan, one.logps))], backend, args)
    elif stride > 1:
        measured = _rescored(responses, backend, args)
        rescored = measured
    metrics = _drift_metrics(measured.values(), notices)
    metrics["sampling/rescored_rate"] = fmean(id(response) in rescored for response in responses)
    return [_with_responses(episode, rescored) for episode in episodes], metrics


def _rescored(responses: Sequence[Response], backend: TransformersBackend, args: AgentConfig) -> dict[int, Response]:
    """Return each response with the trainer's log-probabilities, by the original's `id`. The ranks share the work."""

    def score_share() -> list[list[float]]:
        queries = [response.query for response in own_share(responses)]
        return [scores.logps[0].tolist() for scores in backend.score(queries, args.temperature)]

    rescored = {}
    for response, logps in zip(responses, joined(on_every_rank(score_share)), strict=True):
        # vLLM occasionally returns no log-prob for a token.
        gaps = (torch.tensor(logps) - torch.tensor(response.logps)).nan_to_num(0.0)
        weights = _weights(gaps, args)
        rescored[id(response)] = replace(
            response, logps=tuple(logps), sampler_gaps=tuple(gaps.tolist()), weights=tuple(weights.tolist())
        )
    return rescored


def _is_drift_small(measured: Mapping[int, Response], args: AgentConfig) -> bool:
    """Whether the loss would be nearly the same with vLLM's log-probabilities as the old ones."""
    if not args.vllm_importance_sampling_correction or args.vllm_importance_sampling_mode != "token_truncate":
        return False
    gaps, weights = _gaps_and_weights(measured.values())
    ratios = gaps.exp()
    high = args.epsilon if args.epsilon_high is None else args.epsilon_high
    clipped = (ratios < 1 - args.epsilon) | (ratios > 1 + high)
    is_cut_off = not torch.allclose(weights, ratios)
    return bool(gaps.abs().mean() <= _SMALL_DRIFT and clipped.float().mean() <= _RARELY_CLIPPED and not is_cut_off)


def _with_responses(episode: Episode, rescored: Mapping[int, Response]) -> Episode:
    steps = []
    for step in episode.steps:
        response = rescored.get(id(step.decision.response))
        steps.append(replace(step, decision=replace(step.decision, response=response)) if response else step)
    return replace(episode, steps=tuple(steps))


def _drift_metrics(measured: Collection[Response], notices: Notices) -> dict[str, float]:
    gaps, weights = _gaps_and_weights(measured)
    drift = float(gaps.abs().mean())
    if drift > _DRIFT_LIMIT:
        notices.give(
            "drift",
            f"vLLM's log-probabilities differ from the trainer's by {drift:.2f} a token, so the replies "
            "are not those of the policy that is trained. Check that both have the same model and precision, and "
            "that a server runs with `--logprobs-mode processed_logprobs`.",
        )
    return {
        "sampling/logp_gap/mean": drift,
        "sampling/logp_gap/max": float(gaps.abs().max()),
        "sampling/importance_weight/mean": float(weights.mean()),
        "sampling/masked_rate": float((weights == 0).float().mean()),
    }


def _gaps_and_weights(responses: Collection[Response]) -> tuple[Tensor, Tensor]:
    gaps = torch.tensor([gap for response in responses for gap in response.sampler_gaps])
    weights = torch.tensor([weight for response in responses for weight in response.weights])
    return gaps, weights


def _weights(gaps: Tensor, args: AgentConfig) -> Tensor:
    """Return the importance weight of each token, under one of TRL's four `vllm_importance_sampling_mode`s."""
    if not args.vllm_importance_sampling_correction:
        return torch.ones_like(gaps)
    level, _, treatment = args.vllm_importance_sampling_mode.partition("_")
    log_ratios = gaps if level == "token" else gaps.sum().expand_as(gaps)
    ratios = log_ratios.exp()
    bounded = ratios.clamp(args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max)
    return bounded if treatment == "truncate" else ratios.where(bounded == ratios, 0.0)
