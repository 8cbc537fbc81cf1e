"""Chooses the unset settings that depend on the model, by trying it briefly on the first tasks."""

import random
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from trl_agents._utils.hashing import derive_seed
from trl_agents._utils.tool_calls import TOOLS_IN_WORDS
from trl_agents.episodes import Decision, Episode, Situation
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.policy.modes.base import Mode
from trl_agents.policy.prompts import labels_actions
from trl_agents.policy.settings import ActingSettings
from trl_agents.trainers import defaults
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.shadow_config import ShadowConfig

_REPLIES = 8
_REPLY_TOKENS = 48
_STATES = 24


def calibrate(
    backend: TransformersBackend,
    make_mode: Callable[[ActingSettings], Mode],
    episodes: Sequence[Episode],
    args: AgentConfig,
    names: Collection[str],
    warm: bool,
) -> dict[str, Any]:
    """Choose values for the settings that `names` lists.

    Args:
        backend: The starting model's backend.
        episodes: Episodes of the first tasks. The model is tried in their states.
        names: Any of "history_length", "action_mode", "temperature" and "entropy_target". With "tool_class", a
            TRL tool class is played in "tool" even if its calls could be listed.
        warm: Whether the model has had a warm start.
    """
    settings = args.acting_settings()
    chosen: dict[str, Any] = {}
    chat = make_mode(settings).chat
    if "history_length" in names:
        chosen["history_length"] = defaults.history_length(episodes, chat)
        settings = settings.updated(chosen)

    def states(action_mode: str, most: int) -> list[Situation]:
        found = [
            state
            for episode in episodes
            for state in episode.situations(settings.history_length, action_mode, settings.history)
        ]
        return random.Random(derive_seed(args.seed, "trial")).sample(found, min(most, len(found)))

    def decide(action_mode: str, situations: Sequence[Situation]) -> list[Decision]:
        tokens = min(settings.max_completion_length, _REPLY_TOKENS)
        trial = make_mode(replace(settings, action_mode=action_mode, max_completion_length=tokens))
        with trial.policy(backend, args.temperature) as policy:
            return policy(situations, [derive_seed(args.seed, "trial", number) for number in range(len(situations))])

    replies: list[Decision] = []
    steps = [step for episode in episodes for step in episode.steps]
    is_tool_class = any(TOOLS_IN_WORDS in episode.rules for episode in episodes)
    # Where some tool takes arguments that cannot be listed, "choose" could never call it.
    has_free_calls = (is_tool_class or any(one.tools for one in episodes)) and any(step.free_form for step in steps)
    has_lists = all(step.actions for step in steps) and not all(s.free_form and len(s.actions) == 1 for s in steps)
    if ("tool_class" in names and is_tool_class) or ("action_mode" in names and has_free_calls):
        chosen["action_mode"] = "tool"
        chosen["history"] = "window" if args.is_given("history_length") else "transcript"
    elif "action_mode" in names and has_lists:
        situations = states("generate", _REPLIES)
        replies = decide("generate", situations)
        chosen["action_mode"] = "generate" if defaults.can_write_actions(situations, replies, chat) else "choose"

    mode = chosen.get("action_mode", settings.action_mode)
    if mode != "choose":
        if "entropy_target" in names:
            replies = replies or decide(mode, states(mode, _REPLIES))
            chosen["entropy_target"] = defaults.token_entropy_target(replies)
    elif {"temperature", "entropy_target"} & set(names):
        began = time.perf_counter()
        responses = [decision.response for decision in decide("choose", states("choose", _STATES))]
        seconds_a_step = (time.perf_counter() - began) / len(responses)
        logps = [[logp * args.temperature for logp in one.logps] for one in responses if one]
        if "entropy_target" in names and args.use_cpu:
            chosen["num_generations"] = defaults.group_size(episodes)
            if args.max_minutes and isinstance(args, ShadowConfig):
                chosen |= defaults.rollout_size(episodes, seconds_a_step, args.max_minutes)
        if "temperature" in names:
            chosen["temperature"] = defaults.temperature(logps, warm)
        if "entropy_target" in names:
            chosen |= defaults.action_entropy_control(logps, chosen.get("temperature") or args.temperature)
            reads_summaries = labels_actions(make_mode(settings).prompter.builder)
            chosen["information_bonus"] = defaults.information_bonus(backend.model, reads_summaries)
    return {name: value for name, value in chosen.items() if hasattr(args, name)}
