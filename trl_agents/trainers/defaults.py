"""Defaults for unset settings, derived from the model and from its behaviour on the first tasks."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from accelerate.utils import is_peft_model
from scipy.optimize import brentq
from scipy.special import entr, softmax
from torch import nn

from trl_agents.episodes import Decision, Episode, Situation
from trl_agents.models.freezing import layer_stack
from trl_agents.objectives.policy_gradient import FEW_ACTIONS
from trl_agents.policy.chat import ChatFormat

# A CPU gains nothing from a large batch, and a policy can move only so far on one rollout.
FEWER_TASKS_ON_A_CPU = 2
LEAST_ROLLOUTS = 60
# Episodes that visit the same states are computed once, so a large group is nearly free if a task has few paths.
_GROUP = 16
_LARGE_GROUP = 64
_FEW_PATHS = 24
# (tasks, episodes per task) under a time limit. A rollout smaller than the last leaves too little to compare.
_SMALLER_ROLLOUTS = ((8, 16), (8, 8), (4, 8))
# A step is scored to act, is scored again in the update, and then has its backward pass.
_PASSES_PER_STEP = 3

# Learning rates for full fine-tuning, by parameter count. The last is the SHADOW paper's.
_RATES = {1e5: 1e-3, 1.35e8: 5e-5, 1.5e9: 1e-6}
_MIN_SUPERVISED_RATE = 1e-5
_ADAPTER_FACTOR = 6
_PARTIAL_FACTOR = 4
# Training only this many last layers halves the update time of a model with at least this many parameters.
_LAYERS_ON_A_CPU = 8
_LARGE_FOR_A_CPU = 5e7

_HISTORY_TOKENS = 384
_MIN_HISTORY = 2
_MAX_HISTORY = 8

# The starting policy's entropy, as a fraction of the entropy of a uniform choice among few actions.
# It is lower after a warm start, so that exploration does not drown out what the model has learnt.
_START_SHARE = 0.8
_WARM_START_SHARE = 0.3
_HIGHEST_TEMPERATURE = 100.0
# The adaptive entropy bonus targets this fraction of the starting policy's entropy.
_HELD_SHARE = 0.7
# `probability_floor` for a starting policy that has the full entropy of that uniform choice.
_FLOOR_SHARE = 0.65
_INFORMATION_BONUS = 1.5
# A model this small has to look many more times before it can use an answer. SmolLM2-135M is one.
_SMALL_MODEL_SIZE = 2e8
_SMALL_MODEL_INFORMATION_BONUS = 8.0
# TRL's default, which is meant for tokens.
_MAX_TOKEN_ENTROPY = 0.2


def learning_rate(model: nn.Module, supervised: bool) -> float:
    """Return the default learning rate. It is higher for small models, adapters, partial training and imitation."""
    total, trained = _sizes(model)
    rate = math.exp(np.interp(math.log(total), np.log(list(_RATES)), np.log(list(_RATES.values()))))
    if supervised:
        rate = max(rate, _MIN_SUPERVISED_RATE)
    if is_peft_model(model):
        rate *= _ADAPTER_FACTOR
    elif trained < total / 2:
        rate *= _PARTIAL_FACTOR
    return _rounded(rate, digits=1)


def layers_on_a_cpu(model: nn.Module) -> int | None:
    """Return how many of the last layers to train. None freezes nothing, as when the user has frozen some already."""
    total, trained = _sizes(model)
    return _LAYERS_ON_A_CPU if trained == total >= _LARGE_FOR_A_CPU and layer_stack(model) else None


def history_length(episodes: Sequence[Episode], chat: ChatFormat) -> int:
    """Return the number of steps that fit a small token budget, so that a short episode is shown in full."""
    texts = [f"{step.observation[: 8 * _HISTORY_TOKENS]} {step.action}" for one in episodes for step in one.steps]
    tokens = fmean(len(chat.encode_reply(text)) for text in texts)
    processing = chat.template.processing
    if processing:
        images = [image for one in episodes for step in one.steps for image in step.images]
        tokens += sum(len(processing.expansion(image.size).ids) for image in images) / len(texts)
    return min(max(int(_HISTORY_TOKENS / tokens), _MIN_HISTORY), _MAX_HISTORY)


def group_size(episodes: Sequence[Episode]) -> int:
    return _LARGE_GROUP if _has_few_paths(episodes) else _GROUP


def _has_few_paths(episodes: Sequence[Episode]) -> bool:
    """Estimate the paths through a task as the product of the action counts along a random episode (Knuth)."""
    return fmean(math.prod(len(step.actions) for step in one.steps) for one in episodes) <= _FEW_PATHS


def rollout_size(episodes: Sequence[Episode], seconds_a_step: float, minutes: float) -> dict[str, int]:
    """Return the largest rollout size at which `LEAST_ROLLOUTS` fit into the time limit, or else the smallest.

    `seconds_a_step` is the time that it takes to choose one action.
    """
    seconds_per_episode = _PASSES_PER_STEP * seconds_a_step * fmean(len(episode.steps) for episode in episodes)
    affordable = 60 * minutes / LEAST_ROLLOUTS / seconds_per_episode
    fitting = (size for size in _SMALLER_ROLLOUTS if math.prod(size) <= affordable)
    tasks, group = next(fitting, _SMALLER_ROLLOUTS[-1])
    return {"tasks_per_rollout": tasks, "num_generations": _LARGE_GROUP if _has_few_paths(episodes) else group}


def can_write_actions(situations: Sequence[Situation], decisions: Sequence[Decision], chat: ChatFormat) -> bool:
    """Whether at least half of the short trial replies have a valid action, or were cut off while reasoning."""

    def is_usable(situation: Situation, decision: Decision) -> bool:
        assert decision.response is not None
        text = chat.with_think_tags(decision.completion)
        cut_off = decision.response.query.replies[0][-1] not in chat.stop_ids
        if decision.action:
            return decision.action in situation.actions or situation.free_form
        return cut_off and text.count("<think>") > text.count("</think>")

    return fmean(map(is_usable, situations, decisions)) >= 0.5


def temperature(logps: Sequence[Sequence[float]], warm: bool = False) -> float:
    """Return the lowest temperature of at least 1 at which "choose" explores. `logps` are at temperature 1."""
    wanted = (_WARM_START_SHARE if warm else _START_SHARE) * _uniform_entropy(logps)
    if mean_entropy(logps, 1.0) >= wanted:
        return 1.0
    if mean_entropy(logps, _HIGHEST_TEMPERATURE) <= wanted:
        return _HIGHEST_TEMPERATURE
    return _rounded(brentq(lambda trial: mean_entropy(logps, trial) - wanted, 1.0, _HIGHEST_TEMPERATURE, xtol=1e-3))


def action_entropy_control(logps: Sequence[Sequence[float]], temperature: float) -> dict[str, float]:
    """Return the adaptive entropy bonus's settings in "choose" mode, for returns that differ by 1."""
    wide = _uniform_entropy(logps)
    start = min(mean_entropy(logps, temperature), _START_SHARE * wide)
    return {
        "entropy_target": _rounded(_HELD_SHARE * start),
        "probability_floor": _rounded(_FLOOR_SHARE * start / wide) if wide else 0.0,
        "entropy_coef": 0.1,
        "entropy_coef_delta": 0.02,
    }


def information_bonus(model: nn.Module, reads_summaries: bool = False) -> float:
    """A model that reads a builder's summaries needs no help to find an answer, and a large bonus slows it down."""
    total, _ = _sizes(model)
    return _SMALL_MODEL_INFORMATION_BONUS if total < _SMALL_MODEL_SIZE and not reads_summaries else _INFORMATION_BONUS


def token_entropy_target(decisions: Sequence[Decision]) -> float:
    """Return the entropy target per token. The mean negative log-prob of sampled tokens estimates the entropy."""
    entropy = -fmean(logp for decision in decisions if decision.response for logp in decision.response.logps)
    return _rounded(min(_HELD_SHARE * abs(entropy), _MAX_TOKEN_ENTROPY))


def mean_entropy(logps: Sequence[Sequence[float]], temperature: float) -> float:
    return fmean(entr(softmax(np.divide(one, temperature))).sum() for one in logps)


def _sizes(model: nn.Module) -> tuple[int, int]:
    """Return the total number of parameters and the number of trainable ones."""
    sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)


def _uniform_entropy(logps: Sequence[Sequence[float]]) -> float:
    return fmean(math.log(min(len(one), FEW_ACTIONS)) for one in logps)


def _rounded(value: float, digits: int = 2) -> float:
    """Round to a few significant digits, so that numerical differences between machines seldom change the run."""
    return float(f"{value:.{digits}g}")
