"""Turns the user's config into `trainer.args`, a copy in which the unset settings have values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trl_agents._utils.files import local_path
from trl_agents.envs.harness import Harness, refuse_prompt_settings
from trl_agents.episodes import Episode
from trl_agents.models.freezing import freeze_all_but_last_layers
from trl_agents.policy.prompts import labels_actions
from trl_agents.trainers import defaults
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.hindsight_config import HindsightConfig
from trl_agents.trainers.policy_gradient_config import PolicyGradientConfig

# A model saved by one of our trainers keeps its prompt settings, and its chat format if the action mode is the same.
_PROMPT_SETTINGS = ("action_mode", "history_length", "prompt_style", "history")
_CHAT_FORMAT_SETTINGS = ("stop_strings", "reasoning_markers", "answer_prefix", "end_of_turn")
_ANNOUNCED = (
    "action_mode",
    "history_length",
    "tasks_per_rollout",
    "num_generations",
    "trainable_layers",
    "learning_rate",
    "temperature",
    "entropy_target",
    "information_bonus",
)
_SCHEDULES_THAT_WATCH_A_METRIC = ("reduce_lr_on_plateau", "greedy")
_LOWER_IS_BETTER = ("episode_length", "malformed_rate", "mean_length", "ended/failure", "step_limit", "truncated")


@dataclass(frozen=True)
class Evidence:
    """What is known about a run before the model is loaded.

    Attributes:
        origin: The `agent_config.json` that an earlier trainer saved with the model, if any.
        has_functions: The environment is a list of functions.
        has_only_prompts: That list is empty, so an episode is one reply.
        has_text_prompts: The prompts are strings and not chats, which is TRL's standard format.
        has_harness: An outside agent writes the prompts.
        judged_in_trls_style: A reward function is written for `GRPOTrainer`.
        suggested: Defaults inferred from the demonstrations.
    """

    task_count: int
    origin: Mapping[str, Any] = field(default_factory=dict)
    prompt_builder: object = None
    action_parser: object = None
    has_functions: bool = False
    has_only_prompts: bool = False
    has_text_prompts: bool = False
    has_harness: bool = False
    judged_in_trls_style: bool = False
    suggested: Mapping[str, Any] = field(default_factory=dict)


def resolve(args: AgentConfig, evidence: Evidence) -> None:
    """Give every unset setting of a trainer's copy a value. Some are refined once the model is loaded."""
    args.output_dir = str(local_path(args.output_dir))
    args.__dict__.update(args.hardware_defaults())
    args.fill_unset(**args.fallbacks())
    _choose_how_to_act(args, evidence)
    if evidence.has_only_prompts:
        _set_up_single_reply(args, evidence)
    if evidence.has_harness:
        _set_up_harness(args, evidence)
    if args.max_tool_calling_iterations is not None:
        # One more step is for the answer.
        args.max_episode_steps = min(args.max_episode_steps, args.max_tool_calling_iterations + 1)
    if isinstance(args, PolicyGradientConfig):
        args.fill_unset(use_adaptive_entropy=args.holds_entropy)
        if args.use_cpu and "tasks_per_rollout" in args.chosen:
            args.fill_unset(tasks_per_rollout=args.tasks_per_rollout // defaults.FEWER_TASKS_ON_A_CPU)
        epochs = defaults.LEAST_ROLLOUTS * args.tasks_per_rollout / evidence.task_count
        args.fill_unset(num_train_epochs=max(args.num_train_epochs, epochs))
    args.check()


def settings_to_try(args: AgentConfig, evidence: Evidence) -> set[str]:
    """Return the names of the unset settings that `calibrate` chooses by trying the model."""
    if evidence.has_harness:
        # The outside agent may have side effects, and would need real replies. See `choose_from_replies`.
        return set()
    # A prompt builder is written for particular settings, so they must not change under it.
    is_settled = evidence.prompt_builder or evidence.origin
    names = set()
    if not (is_settled or args.history == "transcript"):
        names.add("history_length")
    if isinstance(args, PolicyGradientConfig):
        names.add("temperature")
        if not (is_settled or _writes_replies(args, evidence) or _has_action_target(args)):
            names.add("action_mode")
    names = {name for name in names if not args.is_given(name)}
    may_call_tools = not (is_settled or evidence.action_parser or args.is_given("action_mode"))
    is_meant_to_write = _writes_replies(args, evidence) or evidence.judged_in_trls_style
    if may_call_tools and is_meant_to_write and args.action_mode == "generate":
        names.add("tool_class")
    if args.use_adaptive_entropy:
        names.add("entropy_target")
    return names


def choose_from_replies(args: AgentConfig, episodes: Sequence[Episode]) -> None:
    """Choose `entropy_target` from the first rollout, when it could not be chosen in a trial."""
    if args.use_adaptive_entropy:
        decisions = [step.decision for episode in episodes for step in episode.steps]
        args.fill_unset(entropy_target=defaults.token_entropy_target(decisions))


def fit_prompts_to_the_context(args: AgentConfig, model: Any) -> None:
    """Lower a `Harness`'s default `max_prompt_length` to fit the model's context window."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context:
        room = max(context - args.max_completion_length, args.fallbacks()["max_prompt_length"])
        args.fill_unset(max_prompt_length=min(args.max_prompt_length, room))


def choose_what_is_trained(args: AgentConfig, model: nn.Module, supervised: bool) -> None:
    """Choose the layers to train and then the learning rate, where those are unset."""
    if args.use_cpu and not (args.is_given("learning_rate") or args.train_vision_tower):
        args.fill_unset(trainable_layers=defaults.layers_on_a_cpu(model))
    if args.trainable_layers:
        freeze_all_but_last_layers(model, args.trainable_layers)
    args.fill_unset(learning_rate=defaults.learning_rate(model, supervised))


def describe_choices(args: AgentConfig) -> str | None:
    """Return a message that lists the main settings whose chosen value differs from the fallback, if any."""
    fallbacks = args.fallbacks()
    names = [name for name in _ANNOUNCED if name in args.chosen and args.chosen[name] != fallbacks[name]]
    listed = ", ".join(f"{name}={args.chosen[name]!r}" for name in names)
    return f"Chosen for this model and these tasks: {listed}." if names else None


def _choose_how_to_act(args: AgentConfig, evidence: Evidence) -> None:
    origin = evidence.origin
    inherited = {name: origin[name] for name in _PROMPT_SETTINGS if name in origin}
    if inherited.get("prompt_style") == "raw":
        # "raw" depends on the tasks, and not on the model.
        del inherited["prompt_style"]
    if not (evidence.prompt_builder or evidence.action_parser or args.is_given("history_length")):
        inherited |= evidence.suggested
    args.fill_unset(**inherited)
    if _writes_replies(args, evidence):
        has_tools = evidence.has_functions or inherited.get("action_mode") == "tool"
        args.fill_unset(action_mode="tool" if has_tools and not evidence.action_parser else "generate")
    if args.action_mode == origin.get("action_mode"):
        args.fill_unset(**{name: origin[name] for name in _CHAT_FORMAT_SETTINGS if origin.get(name) is not None})
    elif args.action_mode == "tool" and not args.is_given("history_length"):
        args.fill_unset(history="transcript")
    if labels_actions(evidence.prompt_builder) or _has_action_target(args):
        args.fill_unset(action_mode="choose")


def _set_up_single_reply(args: AgentConfig, evidence: Evidence) -> None:
    """Set up single-reply episodes. With no tools, "tool" mode sends the task's prompt and takes the whole reply."""
    if evidence.action_parser or (args.is_given("action_mode") and args.action_mode == "choose"):
        name = "`action_parser` is set" if evidence.action_parser else '`action_mode` is "choose"'
        raise ValueError(f"{name}, but without an `environment_factory` or `tools` there are no actions. Unset it.")
    args.action_mode = None
    args.fill_unset(action_mode="tool")
    if not evidence.prompt_builder:
        args.fill_unset(prompt_style="raw" if evidence.has_text_prompts else "full")


def _set_up_harness(args: AgentConfig, evidence: Evidence) -> None:
    """Set up for a `Harness`. Its agent writes prompts and parses replies, so settings for either are rejected."""
    given = {name: getattr(args, name) for name in ("stop_strings", "action_mode") if args.is_given(name)}
    refuse_prompt_settings(
        given | {"prompt_builder": evidence.prompt_builder, "action_parser": evidence.action_parser}
    )
    longest = Harness.limits["max_prompt_length"]
    if args.vllm_max_model_length:
        longest = args.vllm_max_model_length - args.max_completion_length
    args.fill_unset(action_mode="tool", history="transcript", prompt_style="full", stop_strings=None)
    args.fill_unset(max_prompt_length=longest)


def _writes_replies(args: AgentConfig, evidence: Evidence) -> bool:
    """Whether there is a sign that the model is meant to write its replies."""
    settings = args.use_vllm or args.is_given("stop_strings") or args.is_given("max_completion_length")
    return bool(settings or evidence.action_parser or evidence.has_functions)


def _has_action_target(args: AgentConfig) -> bool:
    """Whether RICOL's target is set, which only "choose" has."""
    return isinstance(args, HindsightConfig) and (args.is_given("alpha") or args.departs_from_default("target"))


def choose_best_metric(args: AgentConfig) -> None:
    """Set the metric for the best model. `Trainer` defaults to the evaluation loss, which does not exist here."""
    watches_a_metric = args.lr_scheduler_type in _SCHEDULES_THAT_WATCH_A_METRIC
    if args.load_best_model_at_end or args.save_strategy == "best" or watches_a_metric:
        args.fill_unset(metric_for_best_model="success_rate")
    if args.metric_for_best_model:
        args.fill_unset(greater_is_better=not args.metric_for_best_model.endswith(_LOWER_IS_BETTER))
    if watches_a_metric:
        mode = "max" if args.greater_is_better else "min"
        args.lr_scheduler_kwargs = {"mode": mode, **(args.lr_scheduler_kwargs or {})}
