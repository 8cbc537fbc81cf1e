"""Warnings about signs that a run is being wasted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from torch import nn

from trl_agents._utils.notices import Notices, quoted
from trl_agents._utils.ranks import shared
from trl_agents.episodes import Episode, Step, is_rewarded
from trl_agents.policy.settings import CUSTOM_PARTS
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.files import free_gigabytes
from trl_agents.trainers.sources import Batch

_NEARLY_ALL = 0.9


def warn_about_origin(notices: Notices, origin: Mapping[str, Any], custom_parts: Mapping[str, str]) -> None:
    for name in CUSTOM_PARTS:
        if origin.get(name) and name not in custom_parts:
            notices.give(f"The model was trained with its own `{name}`, {origin[name]}, and this trainer has none.")


def warn_about_setup(notices: Notices, model: nn.Module, args: AgentConfig, most_steps: int) -> None:
    if args.warmup_steps >= max(most_steps, 2):
        notices.give("warmup", f"`warmup_steps` is {args.warmup_steps:g}, but the run has at most {most_steps} steps.")
    sizes = [(getattr(p, "ds_numel", p.numel()), p) for p in model.parameters()]
    trained = sum(size for size, p in sizes if p.requires_grad)
    whole = not is_peft_model(model)
    saved = sum(size * p.element_size() for size, p in sizes if p.requires_grad or whole)
    if args.save_strategy != "no" and not args.save_only_model:
        # Adam keeps two float32 numbers for each trained weight.
        saved += 8 * trained
    needed = saved / 1e9
    free = free_gigabytes(Path(args.output_dir))
    if free < needed:
        notices.give(
            "disk", f"Saving takes about {needed:.1f} GB, and the disk of `output_dir` has {free:.1f} GB free."
        )


def warn_about_rollout(notices: Notices, batch: Batch, args: AgentConfig, needs_rewards: bool) -> None:
    """Warn about the problems in a rollout that apply to all methods."""
    episodes = batch.episodes
    steps = [step for episode in episodes for step in episode.steps]
    too_long = _past_the_context(steps, batch.backend.model)
    if too_long:
        notices.give("context", too_long)
    if args.action_mode != "choose":
        unlisted = _unlisted(steps) if args.action_mode == "generate" else None
        for kind, sign in (("malformed", _malformed(steps, args)), ("unlisted", unlisted)):
            if sign:
                notices.give(kind, sign)
    if needs_rewards and not any(episode.reward_known for episode in episodes):
        if not episodes[0].rewards:
            raise shared(
                ValueError("The agent gave no reward in a whole rollout. Return one, or pass `reward_funcs`.")
            )
        notices.give("All reward functions returned None for a whole rollout, so nothing was learnt from it.")
    elif needs_rewards:
        # Replies that cannot be used have their own warnings, which name the cause.
        if not notices.given & {"malformed", "unlisted"}:
            stuck = _stuck(episodes, args)
            if stuck:
                notices.give("stuck", stuck)
        notices.watch("unrewarded", _unrewarded(episodes, batch.metrics, args), episodes)


def _past_the_context(steps: Sequence[Step], model: Any) -> str | None:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    queries = (step.decision.response.query for step in steps if step.decision.response)
    longest = max(len(query.prompt) + max(map(len, query.replies)) for query in queries)
    if not context or longest <= context:
        return None
    return f"A prompt and its reply took {longest} tokens, but the model knows {context}. Lower `max_prompt_length`."


def _malformed(steps: Sequence[Step], args: AgentConfig) -> str | None:
    bad = [step.decision for step in steps if not step.decision.well_formed]
    if len(bad) < _NEARLY_ALL * len(steps):
        return None
    cut_off = sum(bool(one.response and len(one.response.logps) >= args.max_completion_length) for one in bad)
    advice = 'Try a stronger model, `action_mode="choose"`, or a `prompt_builder` and an `action_parser` that suit it.'
    if args.action_mode == "tool":
        advice = "Try a stronger model, or a warm start with `ImitationTrainer`."
    if cut_off > len(bad) / 2:
        advice = f"{cut_off} were cut off, so raise `max_completion_length` ({args.max_completion_length}). {advice}"
    return (
        f"{len(bad)} of a rollout's {len(steps)} replies were not well formed, and "
        f"{sum(not one.action for one in bad)} had no action at all. {advice} "
        f"A sample reply: {quoted(bad[0].completion)}"
    )


def _unlisted(steps: Sequence[Step]) -> str | None:
    strays = [
        step
        for step in steps
        if step.actions and step.action not in ("", *step.actions) and step.situation and not step.situation.free_form
    ]
    if len(strays) < _NEARLY_ALL * len(steps):
        return None
    return (
        f"{len(strays)} of a rollout's {len(steps)} actions were not admissible. Try a stronger model or "
        '`action_mode="choose"`, or set `free_form` if the environment takes them. A sample reply: '
        f"{quoted(strays[0].decision.completion)}, where the actions were {strays[0].actions!r:.200}"
    )


def _stuck(episodes: Sequence[Episode], args: AgentConfig) -> str | None:
    """Return a warning if most groups fail with identical episodes, which have no advantage and teach nothing."""
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.group].append(episode)
    stuck = [
        members
        for members in groups.values()
        if len(members) > 1
        and all(one.success is False for one in members)
        and len({tuple(step.action for step in one.steps) for one in members}) == 1
    ]
    if len(stuck) <= len(groups) / 2:
        return None
    actions = [step.action for step in stuck[0][0].steps]
    remedy = (
        f"Raise `temperature` ({args.temperature:g}) or `entropy_coef`, or leave both unset for the trainer to choose"
    )
    return (
        f"In {len(stuck)} of a rollout's {len(groups)} groups, every episode took the same actions and none "
        f"succeeded, so there is nothing to compare. {remedy}, or warm-start with `ImitationTrainer`. If this "
        f"began during training, lower `learning_rate` ({args.learning_rate:g}). "
        f"One group's actions: {actions!r:.200}"
    )


def _unrewarded(episodes: Sequence[Episode], metrics: Mapping[str, float], args: AgentConfig) -> str | None:
    if is_rewarded(episodes):
        return None
    return (
        f"none succeeded or had a positive reward, and {metrics['ended/step_limit']:.0%} of the latest ones ran into "
        f"`max_episode_steps` ({args.max_episode_steps}). Check with `trl-agents play` that a win is rewarded. If it "
        "is, try easier tasks, more steps, a higher `temperature` or a stronger model."
    )
