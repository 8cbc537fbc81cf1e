"""PPO's clipped policy gradient on an advantage for each step, with its KL and entropy terms."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trl_agents._utils.ranks import shared
from trl_agents._utils.rounding import are_equal
from trl_agents.credit.assign import credit_episodes
from trl_agents.credit.information import information_advantages
from trl_agents.credit.lookup import SHADOW_PLUS
from trl_agents.credit.noise import Noise
from trl_agents.credit.shadow import Floats
from trl_agents.credit.value_fit import ValueFit
from trl_agents.episodes import Episode, comparable, is_rewarded
from trl_agents.models.scoring import Scores
from trl_agents.objectives.base import Objective, Rollout, RolloutData, ScoredBatch
from trl_agents.objectives.entropy import EntropyController

# About as many actions as a group of episodes can compare in one state.
FEW_ACTIONS = 4
# For returns that differ by 1, this is about the largest gradient that rewards put on a state's logits.
_SHORTFALL_WEIGHT = 0.5
# The information bonus decays to 0 over this many rollouts.
_FADING_ROLLOUTS = 60


class PolicyGradient(Objective):
    """The clipped policy gradient. A subclass computes the advantages. `args` is a `PolicyGradientConfig`."""

    name = "policy_gradient"
    needs_rewards = True

    def __init__(self, args: Any) -> None:
        self.args = args
        self.controller = EntropyController(args)

    @property
    def needs_kl(self) -> bool:  # type: ignore[override]
        return bool(self.args.beta)

    @abstractmethod
    def credit(self, rollout: Rollout) -> RolloutData:
        """Return the credit columns, "advantage" among them, with their metrics and settings, and no samples."""

    def prepare(self, rollout: Rollout) -> RolloutData:
        args = self.args
        data = self.credit(rollout)
        advantages = data.columns["advantage"] + data.columns.get("information_bonus", 0.0)
        regularised = args.beta or args.entropy_coef or args.use_adaptive_entropy or args.probability_floor
        samples = []
        for step, advantage in zip(rollout.steps, advantages.tolist(), strict=True):
            response = step.decision.response
            if response:
                has_loss = advantage or regularised
                idle = not has_loss or rollout.mode.is_forced(response)
                samples.append(rollout.sample(response, advantage=advantage, idle=idle))
        metrics = {
            "credit/advantage_std": float(advantages.std()),
            "credit/zero_advantage_rate": float(np.isclose(advantages, 0).mean()),
        }
        return replace(data, samples=samples, metrics={**data.metrics, **metrics})

    def loss(self, batch: ScoredBatch) -> dict[str, Tensor]:
        args = self.args
        terms = clipped_terms(batch, batch.per_unit("advantage"), args)
        if self.needs_kl:
            terms["kl"] = batch.kl(args.use_bias_correction_kl).sum()
        loss = terms["policy_loss"] + args.beta * terms.get("kl", 0) - self.controller.weight * terms["entropy"]
        if args.probability_floor:
            shortfall = sum(
                len(samples) * probability_shortfall(scores, args.temperature, args.probability_floor)
                for samples, scores in batch.groups
            )
            loss = loss + _SHORTFALL_WEIGHT * self.controller.limit * shortfall
        return {"loss": loss, **terms}

    def start(self, model: nn.Module, checkpoint: Path | None) -> None:
        self.controller = EntropyController(self.args, checkpoint)

    def after_update(self, figures: Mapping[str, float]) -> Mapping[str, float]:
        return self.controller.update(figures["entropy"]) if "entropy" in figures else {}

    def save(self, checkpoint: Path) -> None:
        self.controller.save(checkpoint)


class GroupPolicyGradient(PolicyGradient):
    """The advantages come from a credit method, which compares the episodes of a group. `args` is a `ShadowConfig`."""

    _fit: ValueFit | None = None

    def start(self, model: nn.Module, checkpoint: Path | None) -> None:
        super().start(model, checkpoint)
        self._fit = ValueFit(checkpoint) if self.args.credit_method == SHADOW_PLUS else None

    def save(self, checkpoint: Path) -> None:
        super().save(checkpoint)
        if self._fit:
            self._fit.save(checkpoint)

    def credit(self, rollout: Rollout) -> RolloutData:
        args = self.args
        episodes = rollout.episodes
        settings = args.credit_settings()
        with rollout.stopwatch("credit"):
            if args.information_bonus and settings.state_matching == "learned":
                # The bonus needs the state keys too. `credit_episodes` keeps the keys that it is given.
                episodes = Noise(episodes).keyed(episodes)
            try:
                credit = credit_episodes(episodes, settings, self._fit)
            except ValueError as error:
                # Every rank raises the same error, so they can still write a checkpoint together.
                shared(error)
                raise
        returns = [episode.total_reward for episode in comparable(episodes)]
        if returns and args.scale_rewards == "none":
            self.controller.grow_to(max(returns) - min(returns))

        if credit.counts.get("stochastic_transitions"):
            rollout.notices.give(
                "stochastic",
                "The same history and action led to different outcomes. SHADOW assumes a deterministic environment, "
                "and takes chance for a difference between states. Seed the environment from its task, or set "
                "`state_key` if only the text is noisy. `credit/stochastic_transitions` counts these cases.",
            )
        terms = credit.columns["episode_advantage"], credit.columns["step_advantage"] * args.step_advantage_weight
        warning = (
            "every advantage from rewards was zero, since the episodes of each task did equally well. Unless the "
            "tasks are learnt, raise `temperature` or `num_generations`, or make the reward depend on the actions."
        )
        # A rollout without any reward has its own warning.
        is_flat = np.allclose(terms, 0) and is_rewarded(episodes)
        rollout.notices.watch("flat", warning if is_flat else None, episodes)
        metrics = {f"credit/{name}": float(count) for name, count in credit.counts.items()}
        has_step_term = credit.columns["step_advantage"][_in_groups_that_differ(episodes)] != 0
        if has_step_term.size:
            metrics["credit/step_credit_rate"] = float(has_step_term.mean())
        columns = dict(credit.columns)
        if args.information_bonus:
            columns["information_bonus"] = self._information_bonus(episodes, columns["advantage"], rollout.number)
        return RolloutData((), columns, metrics, settings.to_dict())

    def _information_bonus(self, episodes: Sequence[Episode], advantages: Floats, number: int) -> Floats:
        """Return each step's information bonus, scaled by the mean absolute advantage.

        Where successes are rare, a fixed scale would outweigh them and reward endless exploration.
        """
        weight = self.args.information_bonus * abs(advantages).mean() * (1 - number / _FADING_ROLLOUTS)
        return weight * information_advantages(episodes) if weight > 0 else np.zeros_like(advantages)


def _in_groups_that_differ(episodes: Sequence[Episode]) -> list[bool]:
    """Return, for each step, whether its episode has a known reward and its group's returns are not all equal."""
    returns = defaultdict(list)
    for episode in comparable(episodes):
        returns[episode.group].append(episode.total_reward)
    differ = {group for group, some in returns.items() if not are_equal(some)}
    return [episode.reward_known and episode.group in differ for episode in episodes for _ in episode.steps]


def clipped_terms(batch: ScoredBatch, advantages: Tensor, args: Any) -> dict[str, Tensor]:
    """Return the clipped loss, the entropy and the number of clipped units, each summed over the batch."""
    ratio = (batch.logps - batch.old_logps).exp()
    low = 1 - args.epsilon
    high = 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)
    bounded = ratio if args.delta is None else ratio.clamp(max=args.delta)
    gains = torch.minimum(bounded * advantages, ratio.clamp(low, high) * advantages)
    clipped = ((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0))
    return {
        "policy_loss": -(gains * batch.weights).sum(),
        "entropy": batch.entropies.sum(),
        "clip_ratio/region_mean": clipped.sum().float(),
    }


def probability_shortfall(scores: Scores, temperature: float, floor: float) -> Tensor:
    """Return the mean, over a state's actions, of how far each log-probability lies below its floor.

    An entropy bonus can be earned in other states and by other actions, and its gradient vanishes for an action whose
    probability has collapsed. This term's gradient does not.
    """
    logps = scores.action_logps(temperature)
    least = floor / len(logps) * min(FEW_ACTIONS / len(logps), 1)
    return (math.log(least) - logps).clamp(min=0).mean()
