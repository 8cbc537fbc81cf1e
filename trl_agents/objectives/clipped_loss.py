"""The clipped policy-gradient loss, with its KL and entropy terms, in both action modes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trl_agents.episodes import Response
from trl_agents.models.scoring import Scores
from trl_agents.trainers.agent_config import AgentConfig

# About as many actions as a group of episodes can compare in one state.
FEW_ACTIONS = 4


@dataclass(frozen=True)
class Units:
    """What the loss needs to know of each unit: a token in "generate", a step in "choose"."""

    log_ratios: Tensor
    entropies: Tensor
    kls: Tensor
    weights: Tensor


def token_units(draw: Response, scores: Scores, reference: Scores | None, args: AgentConfig) -> Units:
    """As in TRL's GRPO: a ratio for each token, and the KL estimated from the sampled tokens."""
    assert scores.entropies is not None
    logps = scores.logps[0]
    log_ratios = logps - logps.new_tensor(draw.logps)
    kls = torch.zeros_like(logps)
    if reference is not None:
        gaps = reference.logps[0] - logps
        kls = gaps.exp() - gaps - 1
        if args.use_bias_correction_kl:
            kls = kls * log_ratios.exp()
    return Units(log_ratios, scores.entropies[0], kls, logps.new_tensor(draw.weights or [1.0] * len(logps)))


def action_units(draws: Sequence[Response], scores: Scores, reference: Scores | None, args: AgentConfig) -> Units:
    """For each draw from one state, the ratio of its action's probability. Entropy and KL are exact sums."""
    logps = scores.action_logps(args.temperature)
    gaps = torch.zeros_like(logps) if reference is None else logps - reference.action_logps(args.temperature)
    old = logps.new_tensor([draw.logps[draw.chosen] for draw in draws])
    entropy, kl = -(logps.exp() * logps).sum(), (logps.exp() * gaps).sum()
    log_ratios = logps[[draw.chosen for draw in draws]] - old
    return Units(log_ratios, entropy.expand_as(old), kl.expand_as(old), torch.ones_like(old))


def probability_shortfall(scores: Scores, temperature: float, floor: float) -> Tensor:
    """The mean, over a state's actions, of how far each log-probability lies below its floor.

    An entropy bonus can be earned in other states and by other actions, and it has no gradient for an action that
    has died out. This term has.
    """
    logps = scores.action_logps(temperature)
    least = floor / len(logps) * min(FEW_ACTIONS / len(logps), 1)
    return (math.log(least) - logps).clamp(min=0).mean()


def clipped_loss(
    units: list[Units], advantages: list[float], args: AgentConfig, entropy_weight: float
) -> dict[str, Tensor]:
    """The loss and its logged parts, each summed over all units. There is one advantage for each unit."""
    ratio = torch.cat([sample.log_ratios for sample in units]).exp()
    advantage = ratio.new_tensor(advantages)
    entropy = torch.cat([sample.entropies for sample in units]).sum()
    kl = torch.cat([sample.kls for sample in units]).sum()

    low, high = 1 - args.epsilon, 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)
    bounded = ratio if args.delta is None else ratio.clamp(max=args.delta)
    gains = torch.minimum(bounded * advantage, ratio.clamp(low, high) * advantage)
    policy_loss = -(gains * torch.cat([sample.weights for sample in units])).sum()
    clipped = ((ratio < low) & (advantage < 0)) | ((ratio > high) & (advantage > 0))
    return {
        "loss": policy_loss + args.beta * kl - entropy_weight * entropy,
        "policy_loss": policy_loss,
        "entropy": entropy,
        "clip_ratio/region_mean": clipped.sum().float(),
        **({"kl": kl} if args.beta else {}),
    }
