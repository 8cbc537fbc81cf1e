"""A bonus for looking things up, which earns no reward until the agent can use the answer.

An outcome tells about the task if an action gives it more often in this task than in others. Noise is as likely in
one task as in another, so it scores zero on average.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from trl_agents.credit.outline import words_in
from trl_agents.credit.shadow import Floats, discounted_sums
from trl_agents.episodes import Episode

# Where there is no end of things to look up, an episode must not gain by going on with that.
_MOST_IN_AN_EPISODE = 3.0
# A step gets this share of the next one's bonus, since a look may need a step that prepares it.
_CARRY_BACK = 0.5
# A second look at the same thing costs this share of what the first earned. Otherwise a model learns to look always.
_COST_OF_A_REPEAT = 0.5

Words = tuple[str, ...]
# An action and its outcome, each without the words that would differ between tasks anyway.
Trial = tuple[Words, Words]


def information_advantages(episodes: Sequence[Episode]) -> Floats:
    """For each step, the information that it leads to, less the mean of the steps at the same place in an episode."""
    pattern_of = _action_patterns(episodes)
    trials = [_trials(episode, pattern_of) for episode in episodes]
    bonuses = []
    for own, information in zip(trials, _information(episodes, trials), strict=True):
        new = dict(information)
        # The last step's outcome comes too late to be used.
        gains = np.array([*(new.pop(trial, 0.0) for trial in own), 0.0])
        repeats = np.array([*(information[trial] for trial in own), 0.0]) - gains
        bonuses.append(discounted_sums(_capped(gains), _CARRY_BACK) - _COST_OF_A_REPEAT * repeats)
    bonus = np.concatenate(bonuses)
    places = np.concatenate([np.arange(len(episode.steps)) for episode in episodes])
    return bonus - (np.bincount(places, bonus) / np.bincount(places))[places]


def _information(episodes: Sequence[Episode], trials: Sequence[Sequence[Trial]]) -> list[dict[Trial, float]]:
    """For each episode, how much each of its outcomes tells about the task, from -1 to 1.

    That is the outcome's share among the same action's in the task's other episodes, less its share in other tasks.
    """
    in_groups: dict[int | str, _Counts] = defaultdict(_Counts)
    in_all = _Counts()
    for episode, own in zip(episodes, trials, strict=True):
        in_groups[episode.group].add(own)
        in_all.add(own)

    information = []
    for episode, own in zip(episodes, trials, strict=True):
        in_group = in_groups[episode.group]
        in_episode = _Counts()
        in_episode.add(own)
        by_trial = {}
        for trial in set(own):
            here = in_group.share(trial, without=in_episode)
            elsewhere = in_all.share(trial, without=in_group)
            by_trial[trial] = 0.0 if here is None or elsewhere is None else here - elsewhere
        information.append(by_trial)
    return information


class _Counts:
    """How often each action was taken, and how often it had each outcome."""

    def __init__(self) -> None:
        self._actions = Counter[Words]()
        self._trials = Counter[Trial]()

    def add(self, trials: Sequence[Trial]) -> None:
        self._actions.update(action for action, _ in trials)
        self._trials.update(trials)

    def share(self, trial: Trial, without: "_Counts") -> float | None:
        """The share of the action's outcomes that were this one. None if only `without` has taken the action."""
        taken = self._actions[trial[0]] - without._actions[trial[0]]
        return (self._trials[trial] - without._trials[trial]) / taken if taken else None


def _trials(episode: Episode, pattern_of: Callable[[str], Words]) -> list[Trial]:
    """Of all steps but the last. An outcome's echo of the action's own arguments tells nothing."""
    trials = []
    for step in episode.steps[:-1]:
        pattern = pattern_of(step.action)
        arguments = set(words_in(step.action)) - set(pattern)
        words = words_in(step.next_state_key or step.next_observation)
        trials.append((pattern, tuple(word for word in words if word not in arguments)))
    return trials


def _action_patterns(episodes: Sequence[Episode]) -> Callable[[str], Words]:
    """A function that leaves out the words that few tasks' actions have, so that "look up 17" is like "look up 42"."""
    actions: dict[int | str, set[str]] = defaultdict(set)
    for episode in episodes:
        for step in episode.steps:
            actions[episode.group].update((step.action, *step.actions))
    tasks_with = Counter(word for texts in actions.values() for word in set(words_in("\n".join(texts))))
    return lambda action: tuple(word for word in words_in(action) if tasks_with[word] > max(len(actions) / 2, 1))


def _capped(gains: Floats) -> Floats:
    return np.diff(np.minimum(gains.cumsum(), _MOST_IN_AN_EPISODE), prepend=0.0)
