"""Values for the settings that a user left unset, from the model and from what it does on the first tasks."""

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
# Episodes that meet the same states are computed once, so where a task has few paths a large group is nearly free.
_GROUP, _LARGE_GROUP, _FEW_PATHS = 16, 64, 24
# Tasks and episodes for each, where time is short. With fewer than the last, little can be compared.
_SMALLER_ROLLOUTS = ((8, 16), (8, 8), (4, 8))

# Learning rates for all weights, by the model's size. The last is the SHADOW paper's.
_RATES = {1e5: 1e-3, 1.35e8: 5e-5, 1.5e9: 1e-6}
_LEAST_SUPERVISED_RATE = 1e-5
_ADAPTER_FACTOR, _PARTIAL_FACTOR = 6, 4
# With these last layers, an update of a model of this size or more takes half as long.
_LAYERS_ON_A_CPU, _LARGE_FOR_A_CPU = 8, 5e7

_HISTORY_TOKENS, _LEAST_HISTORY, _MOST_HISTORY = 384, 2, 8

# The first policy's entropy is this share of that of a uniform choice among few actions.
# After a warm start it is less, so that what was taught is not drowned.
_START_SHARE, _WARM_START_SHARE = 0.8, 0.3
_HIGHEST_TEMPERATURE = 100.0
# The controller holds this share of the first policy's entropy.
_HELD_SHARE = 0.7
# The floor under each action, for a first policy that has all of that entropy.
_FLOOR_SHARE = 0.65
_INFORMATION_BONUS = 1.5
# TRL's default, which is meant for tokens.
_MOST_TOKEN_ENTROPY = 0.2


def learning_rate(model: nn.Module, supervised: bool) -> float:
    """Smaller models take larger steps. So do adapters, a part of the layers, and supervised learning."""
    total, trained = _sizes(model)
    rate = math.exp(np.interp(math.log(total), np.log(list(_RATES)), np.log(list(_RATES.values()))))
    rate = max(rate, _LEAST_SUPERVISED_RATE) if supervised else rate
    rate *= _ADAPTER_FACTOR if is_peft_model(model) else _PARTIAL_FACTOR if trained < total / 2 else 1
    return _rounded(rate, digits=1)


def layers_on_a_cpu(model: nn.Module) -> int | None:
    """How many of the last layers to train. None is all, also where the user has frozen a part already."""
    total, trained = _sizes(model)
    return _LAYERS_ON_A_CPU if trained == total >= _LARGE_FOR_A_CPU and layer_stack(model) else None


def history_length(episodes: Sequence[Episode], chat: ChatFormat) -> int:
    """As many steps as fit a small budget, so that a short episode is seen whole."""
    texts = [f"{step.observation[: 8 * _HISTORY_TOKENS]} {step.action}" for one in episodes for step in one.steps]
    tokens = fmean(len(chat.encode_reply(text)) for text in texts)
    processing = chat.template.processing
    if processing:
        images = [image for one in episodes for step in one.steps for image in step.images]
        tokens += sum(len(processing.expansion(image.size).ids) for image in images) / len(texts)
    return min(max(int(_HISTORY_TOKENS / tokens), _LEAST_HISTORY), _MOST_HISTORY)


def group_size(episodes: Sequence[Episode]) -> int:
    return _LARGE_GROUP if _has_few_paths(episodes) else _GROUP


def _has_few_paths(episodes: Sequence[Episode]) -> bool:
    """The product of a random episode's numbers of actions estimates its task's paths (Knuth)."""
    return fmean(math.prod(len(step.actions) for step in one.steps) for one in episodes) <= _FEW_PATHS


def rollout_size(episodes: Sequence[Episode], seconds_a_step: float, minutes: float) -> dict[str, int]:
    """The largest size at which `LEAST_ROLLOUTS` fit into the time, or else the smallest."""
    seconds_an_episode = seconds_a_step * fmean(len(episode.steps) for episode in episodes)
    affordable = 60 * minutes / LEAST_ROLLOUTS / seconds_an_episode
    fitting = (size for size in _SMALLER_ROLLOUTS if math.prod(size) <= affordable)
    tasks, group = next(fitting, _SMALLER_ROLLOUTS[-1])
    return {"tasks_per_rollout": tasks, "num_generations": _LARGE_GROUP if _has_few_paths(episodes) else group}


def can_write_actions(situations: Sequence[Situation], decisions: Sequence[Decision], chat: ChatFormat) -> bool:
    """Whether at least half of some short trial replies have an action that can be taken, or are still thinking."""

    def is_usable(situation: Situation, decision: Decision) -> bool:
        assert decision.response is not None
        text, cut_off = (
            chat.with_think_tags(decision.completion),
            decision.response.query.replies[0][-1] not in chat.stop_ids,
        )
        if decision.action:
            return decision.action in situation.actions or situation.free_form
        return cut_off and text.count("<think>") > text.count("</think>")

    return fmean(map(is_usable, situations, decisions)) >= 0.5


def temperature(logps: Sequence[Sequence[float]], warm: bool = False) -> float:
    """The lowest from 1 on at which "choose" explores, given each state's log-probabilities at temperature 1."""
    wanted = (_WARM_START_SHARE if warm else _START_SHARE) * _wide_entropy(logps)
    if mean_entropy(logps, 1.0) >= wanted:
        return 1.0
    if mean_entropy(logps, _HIGHEST_TEMPERATURE) <= wanted:
        return _HIGHEST_TEMPERATURE
    return _rounded(brentq(lambda trial: mean_entropy(logps, trial) - wanted, 1.0, _HIGHEST_TEMPERATURE, xtol=1e-3))


def action_entropy_control(logps: Sequence[Sequence[float]], temperature: float) -> dict[str, float]:
    """The controller's settings in "choose", for returns that differ by 1."""
    wide = _wide_entropy(logps)
    start = min(mean_entropy(logps, temperature), _START_SHARE * wide)
    return {
        "entropy_target": _rounded(_HELD_SHARE * start),
        "probability_floor": _rounded(_FLOOR_SHARE * start / wide) if wide else 0.0,
        "entropy_coef": 0.1,
        "entropy_coef_delta": 0.02,
        "information_bonus": _INFORMATION_BONUS,
    }


def token_entropy_target(decisions: Sequence[Decision]) -> float:
    """The mean surprise of sampled tokens estimates their entropy."""
    entropy = -fmean(logp for decision in decisions if decision.response for logp in decision.response.logps)
    return _rounded(min(_HELD_SHARE * abs(entropy), _MOST_TOKEN_ENTROPY))


def mean_entropy(logps: Sequence[Sequence[float]], temperature: float) -> float:
    return fmean(entr(softmax(np.divide(one, temperature))).sum() for one in logps)


def _sizes(model: nn.Module) -> tuple[int, int]:
    """All of its parameters, and those that are trained."""
    sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)


def _wide_entropy(logps: Sequence[Sequence[float]]) -> float:
    return fmean(math.log(min(len(one), FEW_ACTIONS)) for one in logps)


def _rounded(value: float, digits: int = 2) -> float:
    """Few digits, so that rounding on another machine seldom gives another run."""
    return float(f"{value:.{digits}g}")
