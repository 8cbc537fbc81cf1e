"""A short trial on the first tasks, which settles how a model acts and explores where the user has not."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from trl_agents.episodes import Decision, Episode, Situation
from trl_agents.hashing import derive_seed
from trl_agents.policy.actor import Actor
from trl_agents.policy.settings import ActingSettings
from trl_agents.trainers import defaults
from trl_agents.trainers.agent_config import AgentConfig

TRIAL_TASKS, TRIAL_STEPS = 8, 8
_REPLIES, _REPLY_TOKENS, _STATES = 8, 48, 24


def calibrate(
    model: nn.Module,
    make_actor: Callable[[ActingSettings], Actor],
    episodes: Sequence[Episode],
    args: AgentConfig,
    names: Collection[str],
) -> dict[str, Any]:
    """Choose values for the settings that `names` lists.

    Args:
        model: The starting model, with its weights in one piece.
        episodes: Some play of the first tasks, whose states the model is tried in.
        names: Any of "history_length", "action_mode", "temperature" and "entropy_target".
    """
    settings, chosen = args.acting_settings(), dict[str, Any]()
    chat = make_actor(settings).chat
    if "history_length" in names:
        chosen["history_length"] = defaults.history_length(episodes, chat)
        settings = settings.updated(chosen)

    def states(action_mode: str, most: int) -> list[Situation]:
        found = [state for one in episodes for state in one.situations(settings.history_length, action_mode)]
        return random.Random(derive_seed(args.seed, "trial")).sample(found, min(most, len(found)))

    def decide(action_mode: str, situations: Sequence[Situation]) -> list[Decision]:
        tokens = min(settings.max_completion_length, _REPLY_TOKENS)
        actor = make_actor(replace(settings, action_mode=action_mode, max_completion_length=tokens))
        policy = actor.policy(model, args.temperature, actor.new_cache(model))
        return policy(situations, [derive_seed(args.seed, "trial", number) for number in range(len(situations))])

    replies: list[Decision] = []
    if "action_mode" in names and all(step.actions for one in episodes for step in one.steps):
        replies = decide("generate", situations := states("generate", _REPLIES))
        chosen["action_mode"] = "generate" if defaults.can_write_actions(situations, replies, chat) else "choose"

    if settings.updated(chosen).action_mode == "generate":
        if "entropy_target" in names:
            replies = replies or decide("generate", states("generate", _REPLIES))
            chosen["entropy_target"] = defaults.token_entropy_target(replies)
    elif {"temperature", "entropy_target"} & set(names):
        draws = [decision.draw for decision in decide("choose", states("choose", _STATES))]
        logps = [[logp * args.temperature for logp in draw.logps] for draw in draws if draw]
        if "temperature" in names:
            chosen["temperature"] = defaults.temperature(logps)
        if "entropy_target" in names:
            chosen |= defaults.action_entropy_control(logps, chosen.get("temperature", args.temperature))
    return chosen
