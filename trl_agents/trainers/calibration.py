"""Choosing the settings that a user left unset: before the model is loaded, from its size, and in a short trial."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from trl_agents._utils.hashing import derive_seed
from trl_agents.episodes import Decision, Episode, Situation
from trl_agents.models.freezing import freeze_all_but_last_layers
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.policy.modes.base import Mode
from trl_agents.policy.prompts import labels_actions
from trl_agents.policy.protocol import Policy, random_policy
from trl_agents.policy.settings import ActingSettings
from trl_agents.rollout.loop import Assignment, assign_tasks
from trl_agents.trainers import defaults
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.hindsight_config import HindsightConfig
from trl_agents.trainers.policy_gradient_config import PolicyGradientConfig

_TRIAL_TASKS, _TRIAL_STEPS = 8, 8
_REPLIES, _REPLY_TOKENS, _STATES = 8, 48, 24
# If unset, these are as the model was trained before.
_INHERITED = ("action_mode", "history_length", "prompt_style", "history")
# These have plain defaults, which give way likewise.
_OF_THE_FORMAT = ("stop_strings", "reasoning_markers", "answer_prefix", "end_of_turn")
_TOLD = (
    *("action_mode", "history_length", "tasks_per_rollout", "num_generations", "trainable_layers", "learning_rate"),
    *("temperature", "entropy_target"),
)


def choose_before_loading(
    args: AgentConfig,
    origin: Mapping[str, Any],
    prompt_builder: object,
    action_parser: object,
    task_count: int,
    has_functions: bool = False,
    suggested: Mapping[str, Any] | None = None,
) -> set[str]:
    """Choose the unset settings that need no model, and return the names of those that need a trial.

    Args:
        origin: What an earlier trainer recorded of the model.
        has_functions: The environment is a list of functions.
        suggested: Settings that the demonstrations call for.
    """
    inherited = {name: origin[name] for name in _INHERITED if name in origin}
    if suggested and not (prompt_builder or action_parser) and args.left_unset("history_length"):
        inherited |= suggested
    # Each of these is a sign that replies are meant to be written.
    writes = action_parser or args.use_vllm or args.stop_strings or has_functions
    writes = writes or args.max_completion_length != ActingSettings.max_completion_length
    calls = (has_functions or inherited.get("action_mode") == "tool") and not action_parser
    args.choose(
        **args.open_defaults() | inherited | ({"action_mode": "tool" if calls else "generate"} if writes else {})
    )
    if args.action_mode == origin.get("action_mode"):
        args.choose(**{name: origin[name] for name in _OF_THE_FORMAT if origin.get(name) is not None})
    elif args.action_mode == "tool" and args.left_unset("history_length"):
        args.choose(history="transcript")
    has_target = isinstance(args, HindsightConfig) and (args.alpha or args.target != type(args).target)
    if labels_actions(prompt_builder) or has_target:
        args.choose(action_mode="choose")
    # A prompt builder is written for the settings that it was tried with.
    wanted = {"history_length": not (prompt_builder or origin or args.history == "transcript")}
    if isinstance(args, PolicyGradientConfig):
        args.choose(use_adaptive_entropy=args.holds_entropy)
        if args.use_cpu:
            args.choose(tasks_per_rollout=args.open_defaults()["tasks_per_rollout"] // defaults.FEWER_TASKS_ON_A_CPU)
        args.choose(num_train_epochs=max(3.0, defaults.LEAST_ROLLOUTS * args.tasks_per_rollout / task_count))
        wanted["action_mode"] = not (writes or has_target or prompt_builder or origin)
        wanted["temperature"] = True
    names = {name for name, is_open in wanted.items() if is_open and args.left_unset(name)}
    return names | ({"entropy_target"} if args.use_adaptive_entropy else set())


def choose_what_is_trained(args: AgentConfig, model: nn.Module, supervised: bool) -> None:
    """Choose the layers to train and then the learning rate, where those are unset."""
    if args.use_cpu and args.left_unset("learning_rate"):
        args.choose(trainable_layers=defaults.layers_on_a_cpu(model))
    if args.trainable_layers:
        freeze_all_but_last_layers(model, args.trainable_layers)
    args.choose(learning_rate=defaults.learning_rate(model, supervised))


def trial_play(tasks: Any, args: AgentConfig) -> tuple[Policy, list[Assignment], int]:
    """Return who plays a few tasks from all over, to see what the environment is like, those, and for how long."""
    rows = [place * len(tasks) // _TRIAL_TASKS for place in range(_TRIAL_TASKS)]
    # A task of one step shows its only state without any action.
    policy = random_policy if args.max_episode_steps > 1 else lambda situations, _: [Decision("")] * len(situations)
    assignments = assign_tasks(tasks, rows, 1, derive_seed(args.seed, "trial"))
    return policy, assignments, min(args.max_episode_steps, _TRIAL_STEPS)


def describe_choices(args: AgentConfig) -> str | None:
    """The main settings in which the trainer has departed from their plain defaults."""
    plain = args.open_defaults()
    names = [name for name in _TOLD if name in plain and args.left_unset(name) and getattr(args, name) != plain[name]]
    listed = ", ".join(f"{name}={getattr(args, name)!r}" for name in names)
    return f"Chosen for this model and these tasks: {listed}." if names else None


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
        backend: Of the starting model.
        episodes: Some play of the first tasks, whose states the model is tried in.
        names: Any of "history_length", "action_mode", "temperature" and "entropy_target".
        warm: The model has had a warm start.
    """
    settings, chosen = args.acting_settings(), dict[str, Any]()
    chat = make_mode(settings).chat
    if "history_length" in names:
        chosen["history_length"] = defaults.history_length(episodes, chat)
        settings = settings.updated(chosen)

    def states(action_mode: str, most: int) -> list[Situation]:
        shown = settings.history_length, action_mode, settings.history
        found = [state for one in episodes for state in one.situations(*shown)]
        return random.Random(derive_seed(args.seed, "trial")).sample(found, min(most, len(found)))

    def decide(action_mode: str, situations: Sequence[Situation]) -> list[Decision]:
        tokens = min(settings.max_completion_length, _REPLY_TOKENS)
        trial = make_mode(replace(settings, action_mode=action_mode, max_completion_length=tokens))
        with trial.policy(backend, args.temperature) as policy:
            return policy(situations, [derive_seed(args.seed, "trial", number) for number in range(len(situations))])

    replies: list[Decision] = []
    if "action_mode" in names and all(step.actions for one in episodes for step in one.steps):
        replies = decide("generate", situations := states("generate", _REPLIES))
        chosen["action_mode"] = "generate" if defaults.can_write_actions(situations, replies, chat) else "choose"

    if (mode := settings.updated(chosen).action_mode) != "choose":
        if "entropy_target" in names:
            replies = replies or decide(mode, states(mode, _REPLIES))
            chosen["entropy_target"] = defaults.token_entropy_target(replies)
    elif {"temperature", "entropy_target"} & set(names):
        responses = [decision.response for decision in decide("choose", states("choose", _STATES))]
        logps = [[logp * args.temperature for logp in one.logps] for one in responses if one]
        if "entropy_target" in names and args.use_cpu:
            chosen["num_generations"] = defaults.group_size(episodes)
        if "temperature" in names:
            chosen["temperature"] = defaults.temperature(logps, warm)
        if "entropy_target" in names:
            chosen |= defaults.action_entropy_control(logps, chosen.get("temperature") or args.temperature)
    return chosen
