"""An outside agent's episode as chains of calls, each of which credit can treat as an episode of its own.

A chain goes from a call to its last child. Its other children, such as sub-agents' first calls, begin further chains.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trl_agents._utils.hashing import checksum
from trl_agents.episodes import NO_PARENT, Episode, Step


class Chain(NamedTuple):
    """
    Attributes:
        episode: Its steps, which earn all that the whole episode earned.
        places: Of those steps in the whole episode.
        origin: Equal for chains that were reached by the same actions.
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
        """Those of the chains that ran between this step and the next of its own chain."""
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
        # What sub-agents did is part of the action, since their results would otherwise look like chance.
        own = [_with_actions(steps[one], nested_actions(one)) for one in places]
        own[-1] = _ending(own[-1], episode, places, is_alone=children[NO_PARENT] == [place])
        chains.append(Chain(replace(episode, steps=tuple(own)), places, origin))
    return chains


def split_into_chains(episodes: Sequence[Episode]) -> tuple[list[Episode], list[int]]:
    """Return the chains of all episodes, and for each of their steps its place among the episodes' steps."""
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
    """A chain's last step gets the rewards of all other chains. They do not tell its states apart."""
    of_others = episode.total_reward - sum(episode.steps[place].reward for place in places)
    is_final = places[-1] == len(episode.steps) - 1
    return replace(
        last,
        reward=last.reward + of_others,
        environment_reward=last.own_reward if is_alone else 0.0,
        terminated=last.terminated or not is_final,
    )
