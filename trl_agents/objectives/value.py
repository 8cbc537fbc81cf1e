"""PPO's value loss, and generalised advantage estimation (GAE) across an episode's turns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trl_agents.credit.methods import discounted_returns
from trl_agents.credit.shadow import Floats, step_advantages
from trl_agents.episodes import Episode, comparable
from trl_agents.objectives.base import Objective, Rollout, RolloutData, ScoredBatch
from trl_agents.objectives.policy_gradient import PolicyGradient
from trl_agents.objectives.value_function import ValueFunction


def gae(episodes: Sequence[Episode], values: Floats, gamma: float, gae_lambda: float) -> Floats:
    """Return each step's advantage. The value after an episode's last step is 0, even if it was truncated."""
    by_episode = np.split(values, np.cumsum([len(episode.steps) for episode in episodes])[:-1])
    return np.concatenate(
        [
            step_advantages(np.array([step.reward for step in episode.steps]), own, gamma, gae_lambda)
            for episode, own in zip(episodes, by_episode, strict=True)
        ]
    )


def _has_known_reward(episodes: Sequence[Episode]) -> NDArray[np.bool_]:
    """Return a mask of the steps whose episode has a known reward. Only these get an advantage or train the values."""
    return np.array([episode.reward_known for episode in episodes for _ in episode.steps])


class ValuePolicyGradient(PolicyGradient):
    """The advantages are GAE's on the learnt values, whitened over the rollout. `args` is a `PPOConfig`."""

    def __init__(self, args: Any, value_function: ValueFunction) -> None:
        super().__init__(args)
        self._value_function = value_function

    def credit(self, rollout: Rollout) -> RolloutData:
        args = self.args
        values = self._value_function.estimate(rollout)
        known = _has_known_reward(rollout.episodes)
        whitened = np.zeros_like(values)
        if known.any():
            advantages = gae(comparable(rollout.episodes), values[known], args.gamma, args.gae_lambda)
            whitened[known] = (advantages - advantages.mean()) / np.sqrt(advantages.var() + 1e-8)
        penalties = args.format_penalty * np.array([not step.decision.well_formed for step in rollout.steps])
        columns = {
            "value": values,
            "step_advantage": whitened,
            "episode_advantage": np.zeros_like(values),
            "advantage": whitened - penalties,
        }
        settings = {"method": "ppo", **{name: getattr(args, name) for name in ("gamma", "format_penalty")}}
        return RolloutData((), columns, {}, settings)

    def prepare(self, rollout: Rollout) -> RolloutData:
        args = self.args
        data = super().prepare(rollout)
        by_steps = args.max_steps / (args.updates_per_rollout or 4) if args.max_steps > 0 else math.inf
        if min(args.max_rollouts or math.inf, by_steps) <= args.value_warmup_rollouts:
            rollout.notices.give(
                f"The run may end within its {args.value_warmup_rollouts} `value_warmup_rollouts`, in which only the "
                "value model learns. Lower that, or the policy will not be trained."
            )
        return replace(data, samples=()) if rollout.number < self.args.value_warmup_rollouts else data


class ValueLoss(Objective):
    """The clipped squared error of the values. `args` is a `PPOConfig`."""

    name = "value"
    needs_entropy = False

    def __init__(self, args: Any, value_function: ValueFunction) -> None:
        self.args = args
        self._value_function = value_function
        self.weight = args.vf_coef
        self.needs_states = value_function.is_shared

    def prepare(self, rollout: Rollout) -> RolloutData:
        args = self.args
        episodes = comparable(rollout.episodes)
        if not episodes:
            return RolloutData(())
        values = self._value_function.estimate(rollout)[_has_known_reward(rollout.episodes)]
        returns = discounted_returns(episodes, args.gamma)
        targets = values + gae(episodes, values, args.gamma, args.gae_lambda)
        scale = self._value_function.fit_scale(returns)
        warming = rollout.number < args.value_warmup_rollouts
        steps = [step for episode in episodes for step in episode.steps]
        samples = [
            replace(rollout.sample(step, old=old / scale, target=target / scale, warming=warming), units=1)
            for step, old, target in zip(steps, values, targets, strict=True)
        ]
        metrics = {"value/mean": float(values.mean())}
        if returns.var():
            metrics["value/explained_variance"] = float(1 - (returns - values).var() / returns.var())
        return RolloutData(samples, metrics=metrics)

    def loss(self, batch: ScoredBatch) -> Tensor:
        old = batch.per_unit("old")
        targets = batch.per_unit("target")
        limit = self.args.cliprange_value

        def squared_error(values: Tensor) -> Tensor:
            clipped = values.clamp(old - limit, old + limit)
            return 0.5 * torch.maximum((values - targets) ** 2, (clipped - targets) ** 2).sum()

        loss = self._value_function.backward(batch, squared_error)
        return loss.detach() if batch.samples[0].values["warming"] else loss

    def start(self, model: nn.Module, checkpoint: Path | None) -> None:
        self._value_function.start(model, checkpoint)

    def after_update(self, figures: Mapping[str, float]) -> Mapping[str, float]:
        self._value_function.step()
        return {}

    def save(self, checkpoint: Path) -> None:
        self._value_function.save(checkpoint)
