"""The clipped policy-gradient loss, with its KL and entropy terms, in both action modes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_agents.episodes import Draw
from trl_agents.policy.scoring import Scores
from trl_agents.trainers.agent_config import AgentConfig


@dataclass(frozen=True)
class Units:
    """What the loss needs to know of each of a sample's units: its tokens in "generate", itself in "choose"."""

    log_ratios: Tensor
    entropies: Tensor
    kls: Tensor
    weights: Tensor


def token_units(draw: Draw, scores: Scores, reference: Scores | None, args: AgentConfig) -> Units:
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


def action_units(draw: Draw, scores: Scores, reference: Scores | None, args: AgentConfig) -> Units:
    """One ratio, of the action's normalised probability. Entropy and KL are exact sums over the actions."""
    logps = scores.action_logps(args.temperature)
    gaps = torch.zeros_like(logps) if reference is None else logps - reference.action_logps(args.temperature)
    log_ratio = logps[draw.chosen] - draw.logps[draw.chosen]
    entropy, kl = -(logps.exp() * logps).sum(), (logps.exp() * gaps).sum()
    return Units(log_ratio[None], entropy[None], kl[None], logps.new_ones(1))


def clipped_loss(units: list[Units], advantages: list[float], args: AgentConfig) -> dict[str, Tensor]:
    """The loss and its logged parts, each summed over all units. There is one advantage for each sample."""
    ratio = torch.cat([sample.log_ratios for sample in units]).exp()
    advantage = torch.cat([torch.full_like(s.log_ratios, a) for s, a in zip(units, advantages, strict=True)])
    entropy = torch.cat([sample.entropies for sample in units]).sum()
    kl = torch.cat([sample.kls for sample in units]).sum()

    low, high = 1 - args.epsilon, 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)
    bounded = ratio if args.delta is None else ratio.clamp(max=args.delta)
    gains = torch.minimum(bounded * advantage, ratio.clamp(low, high) * advantage)
    policy_loss = -(gains * torch.cat([sample.weights for sample in units])).sum()
    clipped = ((ratio < low) & (advantage < 0)) | ((ratio > high) & (advantage > 0))
    return {
        "loss": policy_loss + args.beta * kl - args.entropy_coef * entropy,
        "policy_loss": policy_loss,
        "entropy": entropy,
        "clip_ratio/region_mean": clipped.sum().float(),
        **({"kl": kl} if args.beta else {}),
    }
