"""Making up for the difference between vLLM's probabilities and those of the policy that is trained."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trl_agents._utils.notices import Notices
from trl_agents._utils.ranks import joined, on_every_rank, own_share
from trl_agents.episodes import Episode, Response, Step
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.trainers.agent_config import AgentConfig

# The mean gap between the two log-probabilities of a token. Rounding in bf16 explains a few hundredths.
_DRIFT_LIMIT = 0.1


def correct_for_drift(
    episodes: Sequence[Episode], backend: TransformersBackend, args: AgentConfig, notices: Notices
) -> tuple[list[Episode], dict[str, float]]:
    """Return the episodes that vLLM played, ready to train on, and the metrics of the drift."""
    corrected = rescored(episodes, backend, args)
    return corrected, drift_metrics(corrected, notices)


def rescored(episodes: Sequence[Episode], backend: TransformersBackend, args: AgentConfig) -> list[Episode]:
    """Return the episodes with the trainer's log-probabilities as the old ones, and each token's importance weight.

    With vLLM's, the ratios would start out away from 1. The ranks share the work.
    """

    def corrected(step: Step, logps: Tensor) -> Step:
        assert step.decision.response is not None
        # vLLM has no figure for a token now and then.
        gaps = (logps - torch.tensor(step.decision.response.logps)).nan_to_num(0.0)
        figures = {"logps": logps, "sampler_gaps": gaps, "weights": _weights(gaps, args)}
        response = replace(step.decision.response, **{name: tuple(one.tolist()) for name, one in figures.items()})  # type: ignore[arg-type]
        return replace(step, decision=replace(step.decision, response=response))

    def of_share() -> list[Episode]:
        own = own_share(episodes)
        scores = iter(backend.score([response.query for response in _responses(own)], args.temperature))
        return [replace(e, steps=tuple(corrected(step, next(scores).logps[0]) for step in e.steps)) for e in own]

    return joined(on_every_rank(of_share))


def drift_metrics(episodes: Sequence[Episode], notices: Notices) -> dict[str, float]:
    responses = _responses(episodes)
    gaps = torch.tensor([gap for response in responses for gap in response.sampler_gaps]).abs()
    weights = torch.tensor([weight for response in responses for weight in response.weights])
    if gaps.mean() > _DRIFT_LIMIT:
        notices.give(
            "drift",
            f"vLLM's log-probabilities differ from the trainer's by {gaps.mean():.2f} a token, so the replies "
            "are not those of the policy that is trained. Check that both have the same model and precision, and "
            "that a server runs with `--logprobs-mode processed_logprobs`.",
        )
    return {
        "sampling/logp_gap/mean": float(gaps.mean()),
        "sampling/logp_gap/max": float(gaps.max()),
        "sampling/importance_weight/mean": float(weights.mean()),
        "sampling/masked_rate": float((weights == 0).float().mean()),
    }


def _responses(episodes: Sequence[Episode]) -> list[Response]:
    return [step.decision.response for episode in episodes for step in episode.steps if step.decision.response]


def _weights(gaps: Tensor, args: AgentConfig) -> Tensor:
    """TRL's four modes."""
    if not args.vllm_importance_sampling_correction:
        return torch.ones_like(gaps)
    level, _, treatment = args.vllm_importance_sampling_mode.partition("_")
    ratios = (gaps if level == "token" else gaps.sum().expand_as(gaps)).exp()
    bounded = ratios.clamp(args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max)
    return bounded if treatment == "truncate" else ratios.where(bounded == ratios, 0.0)
