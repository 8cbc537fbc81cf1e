"""The reward functions of an evaluation, with the weights and the threshold that the model was trained with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trl_agents.envs.mix import Functions, Mix, Source
from trl_agents.episodes import Episode
from trl_agents.rollout.judges import Judges, RewardFunc

RewardFuncs = RewardFunc | Sequence[RewardFunc] | None


def judges_for(
    trained_with: Mapping[str, Any],
    reward_funcs: RewardFuncs,
    reward_weights: Sequence[float] | None,
    success_reward: float | None,
) -> Judges | None:
    """What is unset comes from the settings that a model was `trained_with`, if the functions are the same."""
    given = Judges.of(reward_funcs, reward_weights, success_reward)
    names = given.names if given else []
    saved_weights = trained_with.get("reward_funcs") or {}
    if set(names) != set(saved_weights):
        return given
    if reward_weights is None:
        reward_weights = [saved_weights[name] for name in names]
    if success_reward is None:
        success_reward = trained_with.get("success_reward")
    return Judges.of(reward_funcs, reward_weights, success_reward)


def check_success_is_measured(
    trained_with: Mapping[str, Any], reward_funcs: RewardFuncs, judges: Judges | None
) -> None:
    """Refuse to play without the functions that decided the model's success in training, unless that is asked for."""
    has_threshold = judges is not None and judges.success_reward is not None
    wants_none = isinstance(reward_funcs, Sequence) and not reward_funcs
    if trained_with.get("success_reward") is None or wants_none:
        return
    if has_threshold and (reward_funcs or not trained_with.get("reward_funcs")):
        return
    raise ValueError(
        f"In training, this model's success was decided by `success_reward={trained_with['success_reward']:g}` and "
        f"the `reward_funcs` {', '.join(trained_with.get('reward_funcs') or ['[]'])}. Code is not saved, so pass "
        "those again (`--reward_funcs FILE.py:NAME`). Or pass others with a `success_reward`, or `reward_funcs=[]` "
        "(`--reward_funcs` alone) to go by the environment."
    )


def without_unmeasured_rewards(episodes: Sequence[Episode], source: Source, judges: Judges | None) -> list[Episode]:
    """Plain functions give no reward, so without reward functions neither theirs nor their success is known."""
    if judges and judges.functions:
        return list(episodes)
    marked = []
    for episode in episodes:
        factory = source.route(episode.task)[0] if isinstance(source, Mix) else source
        if isinstance(factory, Functions):
            episode = replace(episode.with_success(None), reward_known=False)
        marked.append(episode)
    return marked
