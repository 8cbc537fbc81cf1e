"""The reward functions of an evaluation, with the weights and the threshold that the model was trained with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trl_agents._utils.images import is_only_text
from trl_agents.envs.adapters import is_tool_class
from trl_agents.envs.harness import Harness, refuse_prompt_settings
from trl_agents.envs.mix import Functions, Source, equipped, has_harness, has_only_prompts, routed
from trl_agents.envs.suite import suite_attribute, with_expert
from trl_agents.episodes import Episode
from trl_agents.evaluation.policies import SCRIPTED, EvaluatedPolicy
from trl_agents.evaluation.tasks import Tasks
from trl_agents.rollout.judges import (
    Judges,
    RewardFunc,
    in_trls_style,
    reward_functions,
    reward_names,
    state_without_a_trainer,
)
from trl_agents.rollout.reward_arguments import columns_of

RewardFuncs = RewardFunc | Sequence[RewardFunc] | None


def limits_of(source: Source, tasks: Tasks, reward_funcs: RewardFuncs) -> Mapping[str, Any]:
    """Return default acting settings for a model without saved ones. TRL-style arguments get TRL's behaviour."""
    if has_harness(source):
        return Harness.limits
    if has_only_prompts(source):
        return {"action_mode": "tool", "prompt_style": "raw" if is_only_text(tasks[0]) else "full"}
    has_tools = isinstance(source, Functions) or (isinstance(source, type) and is_tool_class(source))
    if has_tools and in_trls_style(reward_funcs, columns_of(tasks)):
        return {"action_mode": "tool", "retry_malformed": False}
    return suite_attribute(source, "limits")


def settings_for(source: Source, policy: object, prompting: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the settings that were given, and the action mode that a Harness or bare prompts need."""
    if isinstance(policy, str) and policy in SCRIPTED:
        return given
    if has_only_prompts(source) and prompting == "default":
        return {**given, "action_mode": given.get("action_mode") or "tool"}
    if not has_harness(source):
        return given
    refuse_prompt_settings({**given, "prompting": prompting})
    return {**given, "action_mode": "tool"}


def judges_for(
    evaluated: EvaluatedPolicy,
    reward_funcs: RewardFuncs,
    tokenizers: Any,
    reward_weights: Sequence[float] | None,
    success_reward: float | None,
) -> Judges | None:
    """Build the `Judges`. Weights and threshold default to the model's saved ones if the functions are the same."""
    functions = reward_functions(reward_funcs, tokenizers, template_options=evaluated.settings.chat_template_kwargs)
    names = reward_names(functions)
    saved_weights = evaluated.trained_with.get("reward_funcs") or {}
    if set(names) == set(saved_weights):
        if reward_weights is None:
            reward_weights = [saved_weights[name] for name in names]
        if success_reward is None:
            success_reward = evaluated.trained_with.get("success_reward")
    judges = Judges.of(functions, reward_weights, success_reward)
    if judges is None:
        return None
    return replace(judges, trainer_state=partial(state_without_a_trainer, evaluated.trained_steps or 1))


def source_to_play(
    source: Source, evaluated: EvaluatedPolicy, judges: Judges | None, tasks: Tasks, tools: Sequence[Callable] = ()
) -> Source:
    """Check the reward functions against the tasks, and tell the source's tool classes of them."""
    columns = columns_of(tasks)
    if judges:
        judges.check_columns(columns)
    is_judged = bool(judges and judges.functions) or bool(evaluated.trained_with.get("reward_funcs"))
    is_for_trl = bool(judges and in_trls_style(judges.functions, columns))
    return equipped(with_expert(source) if evaluated.is_expert else source, tools, is_judged, is_for_trl)


def check_success_is_measured(
    trained_with: Mapping[str, Any], reward_funcs: RewardFuncs, judges: Judges | None
) -> None:
    """Raise if the reward functions that decided success in training are missing, unless `reward_funcs` is `[]`."""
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
    """Mark reward and success as unknown for episodes with plain function tools and no reward functions."""
    if judges and judges.functions:
        return list(episodes)
    marked = []
    for episode in episodes:
        factory = routed(source, episode.task)[0]
        if isinstance(factory, Functions):
            episode = replace(episode.with_success(None), reward_known=False)
        marked.append(episode)
    return marked
