"""A bonus for looking things up, which earns no reward until the agent can use the answer.

An outcome tells about the task if an action gives it more often in this task than in others. Noise is as likely in
one task as in another, so it gains nothing on average.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean

import numpy as np

from trl_agents.credit.outline import words_in
from trl_agents.credit.shadow import Floats, discounted_sums
from trl_agents.episodes import Episode

# An outcome with less than this share of its action's is scaled up. A look that needs preparing seldom works at first.
_RARE = 0.25
# The cap keeps an episode from gaining by endless look-ups.
_MAX_EPISODE_BONUS = 3.0
# A step gets this share of the next one's bonus, since a look may need a step that prepares it.
_CARRY_BACK = 0.5
# A repeated look, or one past that limit, costs this share of what it tells. Otherwise a model learns to look always.
_COST_OF_TOO_MUCH = 0.5

Words = tuple[str, ...]
# An action and its outcome, without the task's own words that the agent knew before.
Trial = tuple[Words, Words]


def information_advantages(episodes: Sequence[Episode]) -> Floats:
    """Return the information that each step leads to, minus the mean over steps with the same index."""
    words_of = cache(words_in)
    in_actions = _common_words(episodes, _actions, words_of)
    in_texts = _common_words(episodes, lambda episode: [episode.goal, *_states(episode)], words_of)
    trials = [_trials(episode, words_of, in_actions, in_texts) for episode in episodes]
    information = _information(episodes, trials)
    bonus = np.concatenate([_bonuses(own, information) for own in trials])
    places = np.concatenate([np.arange(len(episode.steps)) for episode in episodes])
    return bonus - (np.bincount(places, bonus) / np.bincount(places))[places]


def _bonuses(trials: Sequence[Trial], information: dict[Trial, float]) -> Floats:
    """Return one episode's bonuses. Its last step has no trial, since that outcome comes too late to be used."""
    unseen = {trial: information[trial] for trial in trials}
    gains = np.array([*(unseen.pop(trial, 0.0) for trial in trials), 0.0])
    earned = np.diff(np.minimum(gains.cumsum(), _MAX_EPISODE_BONUS), prepend=0.0)
    too_much = np.array([*(information[trial] for trial in trials), 0.0]) - earned
    return discounted_sums(earned, _CARRY_BACK) - _COST_OF_TOO_MUCH * too_much


def _information(episodes: Sequence[Episode], trials: Sequence[Sequence[Trial]]) -> dict[Trial, float]:
    """Estimate how much each outcome tells about the task, up to 1.

    That is its share among the same action's outcomes in the task's other episodes, less its share in other tasks.
    """
    in_groups: dict[int | str, _Counts] = defaultdict(_Counts)
    in_all = _Counts()
    for episode, own in zip(episodes, trials, strict=True):
        in_groups[episode.group].add(own)
        in_all.add(own)

    gaps = defaultdict(list)
    for episode, own in zip(episodes, trials, strict=True):
        in_group = in_groups[episode.group]
        in_episode = _Counts(own)
        for trial in set(own):
            here = in_group.share(trial, without=in_episode)
            elsewhere = in_all.share(trial, without=in_group)
            gaps[trial].append(0.0 if here is None or elsewhere is None else here - elsewhere)
    nothing = _Counts()
    scales = {trial: min((in_all.share(trial, without=nothing) or 1) / _RARE, 1) for trial in gaps}
    return {trial: min(fmean(some) / scales[trial], 1.0) for trial, some in gaps.items()}


class _Counts:
    """How often each action was taken, and how often it had each outcome."""

    def __init__(self, trials: Sequence[Trial] = ()) -> None:
        self._actions = Counter[Words]()
        self._trials = Counter[Trial]()
        self.add(trials)

    def add(self, trials: Sequence[Trial]) -> None:
        self._actions.update(action for action, _ in trials)
        self._trials.update(trials)

    def share(self, trial: Trial, without: "_Counts") -> float | None:
        """Return this outcome's frequency for its action, excluding `without`, or None if no counts remain."""
        taken = self._actions[trial[0]] - without._actions[trial[0]]
        return (self._trials[trial] - without._trials[trial]) / taken if taken else None


def _trials(
    episode: Episode, words_of: Callable[[str], Words], in_actions: set[str], in_texts: set[str]
) -> list[Trial]:
    """Return the trials of all steps but the last. Words common to most tasks are always kept.

    So "look up 17" is the same action as "look up 42", and an outcome gains nothing by repeating the 17.
    """
    known = set(words_of(episode.goal)) - in_texts
    by_text: dict[tuple[str, str], Trial] = {}
    trials = []
    states = _states(episode)
    for step, before, after in zip(episode.steps[:-1], states, states[1:], strict=False):
        known |= set(words_of(before)) - in_texts
        known |= set(words_of(step.action)) - in_actions
        action = tuple(word for word in words_of(step.action) if word in in_actions)
        outcome = tuple(word for word in words_of(after) if word not in known)
        # A repeat stays the same trial, although its words are known by now.
        trials.append(by_text.setdefault((step.action, after), (action, outcome)))
    return trials


def _states(episode: Episode) -> list[str]:
    return [step.state for step in episode.steps]


def _actions(episode: Episode) -> list[str]:
    return [action for step in episode.steps for action in (step.action, *step.actions)]


def _common_words(
    episodes: Sequence[Episode], texts_of: Callable[[Episode], list[str]], words_of: Callable[[str], Words]
) -> set[str]:
    """Return the words that occur in more than half of the groups, and in at least two."""
    texts: dict[int | str, set[str]] = defaultdict(set)
    for episode in episodes:
        texts[episode.group].update(texts_of(episode))
    groups_with = Counter(word for some in texts.values() for word in set().union(*map(words_of, some)))
    return {word for word, count in groups_with.items() if count > max(len(texts) / 2, 1)}
