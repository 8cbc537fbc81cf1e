"""Eq. 1 of the RICOL paper (Chen et al., Fine-tuning LLM Agents with Retrospective In-Context Online Learning)."""

import torch
from torch import Tensor

from trl_agents._utils.checks import check_choice, check_range

# The minimum alpha of each target. Below 1, "ratio" would give the old policy a negative weight.
_LEAST_ALPHA = {"product": 1e-6, "ratio": 1.0}


def ricol_target(logp: Tensor, logp_feedback: Tensor, alpha: float, target: str = "product") -> Tensor:
    """Return the distribution that the policy is trained towards, as probabilities [..., actions].

    Args:
        logp: log pi_k, the policy's log-probabilities. -inf marks an action that is not admissible.
        logp_feedback: log pi', the same with the feedback in the prompt.
        alpha: The trust region. The larger it is, the closer the target stays to pi_k.
        target: "product" is the paper's pi_k * pi' ** (1 / alpha). It sharpens the policy even when the feedback says
            nothing. "ratio" is pi_k * (pi' / pi_k) ** (1 / alpha), which then leaves the policy alone.
    """
    check_target(target, alpha)
    if logp.shape != logp_feedback.shape:
        raise ValueError(f"`logp` has the shape {list(logp.shape)}, but `logp_feedback` {list(logp_feedback.shape)}.")
    shift = logp_feedback if target == "product" else logp_feedback - logp
    return torch.where(logp.isneginf(), logp, logp + shift / alpha).softmax(-1)


def kl_divergence(target: Tensor, logp: Tensor) -> Tensor:
    """Return the exact KL(target || pi) over the last dimension."""
    return (torch.xlogy(target, target) - target * logp).sum(-1)


def check_target(target: str, alpha: float) -> None:
    check_choice("target", target, _LEAST_ALPHA)
    check_range("alpha", alpha, _LEAST_ALPHA[target])
