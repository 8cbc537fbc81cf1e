"""Splits an external agent's episode into chains of calls, which credit methods treat as separate episodes.

A chain goes from a call to its last child. Its other children, such as sub-agents' first calls, begin further chains.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trl_agents._utils.hashing import checksum
from trl_agents.episodes import NO_PARENT, Episode, Step


class Chain(NamedTuple):
    """One chain of calls within an episode.

    Attributes:
        episode: The chain's steps, whose rewards sum to the whole episode's return.
        places: The indices of those steps in the whole episode.
        origin: A hash that is equal for chains that were reached by the same actions.
    """

    episode: Episode
    places: Sequence[int]
    origin: str = ""


def has_branches(episode: Episode) -> bool:
    return any(step.parent is not None for step in episode.steps)


def chains_of(episode: Episode) -> list[Chain]:
    """Return the chains in the order of their first steps."""
    steps = episode.steps
    if not has_branches(episode):
        return [Chain(episode, range(len(steps)))]
    parents = [place - 1 if step.parent is None else step.parent for place, step in enumerate(steps)]
    children: dict[int, list[int]] = defaultdict(list)
    for place, parent in enumerate(parents):
        children[parent].append(place)

    def nested_actions(place: int) -> list[str]:
        """Return the actions of the chains that ran between this step and the next step of its own chain."""
        nested = children[place][:-1]
        for one in nested:
            nested.extend(children[one])
        return sorted(steps[one].action for one in nested)

    histories = {NO_PARENT: ""}
    chains = []
    for place, parent in enumerate(parents):
        siblings = children[parent]
        rank = sorted(siblings, key=lambda one: steps[one].observation).index(place)
        is_last = place == siblings[-1]
        origin = checksum([histories[parent], *(nested_actions(parent) if is_last else [str(rank)])])
        histories[place] = checksum([origin, steps[place].action])
        if is_last and parent != NO_PARENT:
            continue
        places = [place]
        while children[places[-1]]:
            places.append(children[places[-1]][-1])
        # Sub-agents' actions count as part of this action. Otherwise their results would look stochastic.
        own = [_with_actions(steps[one], nested_actions(one)) for one in places]
        own[-1] = _ending(own[-1], episode, places, is_alone=children[NO_PARENT] == [place])
        chains.append(Chain(replace(episode, steps=tuple(own)), places, origin))
    return chains


def split_into_chains(episodes: Sequence[Episode]) -> tuple[list[Episode], list[int]]:
    """Return the chains of all episodes, and the index of each chain step among all the episodes' steps."""
    chains = []
    places: list[int] = []
    for episode in episodes:
        start = len(places)
        for chain in chains_of(episode):
            chains.append(chain.episode)
            places += [start + place for place in chain.places]
    return chains, places


def _with_actions(step: Step, nested: Sequence[str]) -> Step:
    return replace(step, parent=None, decision=replace(step.decision, action="\n".join([step.action, *nested])))


def _ending(last: Step, episode: Episode, places: Sequence[int], is_alone: bool) -> Step:
    """Return a chain's last step with the other chains' rewards added. Those rewards do not separate states."""
    of_others = episode.total_reward - sum(episode.steps[place].reward for place in places)
    is_final = places[-1] == len(episode.steps) - 1
    return replace(
        last,
        reward=last.reward + of_others,
        environment_reward=last.own_reward if is_alone else 0.0,
        terminated=last.terminated or not is_final,
    )
