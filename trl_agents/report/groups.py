"""The data of one group of episodes, as `viewer/data.js` reads it."""

from collections.abc import Collection, Hashable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from trl_agents._utils.hashing import checksum
from trl_agents._utils.images import images_in
from trl_agents.credit.chains import chains_of, has_branches, split_into_chains
from trl_agents.credit.histories import build_trie, states_of
from trl_agents.credit.methods import compared_states, discounted_returns
from trl_agents.credit.noise import Noise
from trl_agents.credit.protocol import CreditSettings
from trl_agents.credit.shadow import times_m
from trl_agents.episodes import Episode, Step, comparable
from trl_agents.report.methods import Method, stored_credit
from trl_agents.report.texts import TextTable, extra_columns, prompt_text, reply_text
from trl_agents.storage.format import CREDIT_COLUMNS
from trl_agents.storage.rows import Row, Rows, episodes_from_rows

PROBABILITIES = ("action_probs", "feedback_probs", "target")


def group_data(rows: Sequence[Row], methods: Sequence[Method], main: Method, noise: Noise) -> dict[str, Any]:
    """Return a group's episodes with each method's credit, ready for JSON.

    Args:
        rows: The group's steps, in any order.
        methods: As `methods_to_show` returns them.
        main: The method that the stored advantages are compared with.
        noise: The state matching that was learnt from the group's rollout.
    """
    places = [f"A row of group {rows[0]['group']!r}"] * len(rows)
    episodes, order = episodes_from_rows(Rows(rows, places), whole=True)
    episodes = noise.keyed(episodes)
    rows = [rows[number] for number in order]
    steps = [step for episode in episodes for step in episode.steps]
    shadow = methods[0].settings
    assert shadow is not None

    credit = {method.name: method.credit(episodes, rows) for method in methods}
    has_stored_credit = all(isinstance(row.get("advantage"), int | float) for row in rows)
    stored_agrees = np.allclose(stored_credit(rows)["advantage"], credit[main.name]["advantage"], atol=1e-6)
    # Stored columns that the credit table shows are not listed again.
    prefixes = {method.column_prefix for method in methods if method.column_prefix and method.has_terms}
    if has_stored_credit and stored_agrees and main.has_terms:
        prefixes.add("")
    in_credit_table = {prefix + name for prefix in prefixes for name in CREDIT_COLUMNS}
    in_credit_table |= {method.column_prefix + "advantage" for method in methods if method.settings is None}

    texts = TextTable()
    chains, numbers = split_into_chains(episodes)
    of_chains = zip(numbers, _state_ids(chains), _return_sums(chains, shadow), strict=True)
    states = {number: ids | sums for number, ids, sums in of_chains}
    links = [link for episode in episodes for link in _links(episode)]
    step_data = []
    for number, (step, row) in enumerate(zip(steps, rows, strict=True)):
        figures = [[columns[name][number] for name in CREDIT_COLUMNS] for columns in credit.values()]
        details = _step_details(step, row, texts, skipped_columns=in_credit_table)
        step_data.append(states[number] | links[number] | details | {"credit": _rounded(figures)})

    episode_data = []
    end = 0
    for episode in episodes:
        start = end
        end = start + len(episode.steps)
        outcome = _outcome(episode, rows[end - 1], texts)
        episode_data.append({"name": str(episode.index), **outcome, "steps": step_data[start:end]})

    goal = texts.add(rows[0].get("goal"))
    return {
        "goal": goal,
        "episodes": episode_data,
        "texts": texts.entries(),
        "storedDiffers": has_stored_credit and not stored_agrees,
    }


def _outcome(episode: Episode, last_row: Row, texts: TextTable) -> dict[str, Any]:
    outcome = {name: last_row.get(name) for name in ("success", "score", "ending", "terminated")}
    outcome["reward"] = _rounded(episode.total_reward) if episode.reward_known else None
    outcome["end"] = texts.add(last_row.get("next_observation"))
    if episode.steps[-1].next_images:
        outcome["endImages"] = texts.add_images(episode.steps[-1].next_images)
    if episode.goal_images:
        outcome["goalImages"] = texts.add_images(episode.goal_images)
    if episode.imputed_reward:
        outcome["imputed"] = episode.imputed_reward
    return outcome


def _links(episode: Episode) -> list[dict[str, Any]]:
    """Where an agent's calls branch: each step's `parent`, and the step and reward with which its chain goes on."""
    links: list[dict[str, Any]] = [{} if step.parent is None else {"parent": step.parent} for step in episode.steps]
    for chain in chains_of(episode) if has_branches(episode) else ():
        successors = [*chain.places[1:], None]
        for place, successor, step in zip(chain.places, successors, chain.episode.steps, strict=True):
            links[place] |= {
                "successor": successor,
                "chainReward": step.reward,
                "chainAction": checksum([step.action]),
            }
    return links


def _return_sums(episodes: Sequence[Episode], shadow: CreditSettings) -> list[dict[str, Any]]:
    """For each step: its discounted return, and the sum and count of the returns that SHADOW pools it with at K = 0.

    From these the page computes SHADOW's value for any K. The steps of an episode with an unknown reward have none.
    """
    scored = comparable(episodes)
    if not scored:
        return [{} for episode in episodes for _ in episode.steps]
    returns = discounted_returns(scored, shadow.gamma)
    trie, separated = compared_states(scored, shadow)
    pooled_returns = times_m(trie, separated, 0, returns)
    pooled_counts = times_m(trie, separated, 0, np.ones_like(returns))
    remaining = (
        {"discountedReturn": _rounded(own), "pooledReturn": _rounded(total), "pooledCount": _rounded(count)}
        for own, total, count in zip(returns, pooled_returns, pooled_counts, strict=True)
    )
    sums: list[dict[str, Any]] = []
    for episode in episodes:
        sums += islice(remaining, len(episode.steps)) if episode.reward_known else [{} for _ in episode.steps]
    return sums


def _state_ids(episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    """For each step, the ids from which the page works out SHADOW's weights and why two states are kept apart.

    `node` identifies the step's history, `seen` its observation, and `look` its observation and admissible actions.
    `next` is the `look` that it led to, "end" if it terminated, or None if that was not logged.
    """
    nodes = iter(build_trie(episodes).step_nodes.tolist())
    observation_ids: dict[str, int] = {}
    look_ids: dict[Hashable, int] = {}
    ids = []
    for episode in episodes:
        states = states_of(episode)
        looks = [look_ids.setdefault((key, frozenset(actions)), len(look_ids)) for key, actions in states]
        for t, step in enumerate(episode.steps):
            following: int | str | None
            if step.terminated:
                following = "end"
            elif step is episode.steps[-1] and not step.next_known:
                following = None
            else:
                following = looks[t + 1]
            seen = observation_ids.setdefault(states[t][0], len(observation_ids))
            ids.append({"node": next(nodes), "seen": seen, "look": looks[t], "next": following})
    return ids


def _step_details(step: Step, row: Row, texts: TextTable, skipped_columns: Collection[str]) -> dict[str, Any]:
    """What the page shows of a step besides its credit. Absent values are left out, to keep the page small."""
    columns = [(name, value) for name, value in extra_columns(row).items() if name not in skipped_columns]
    in_prompt = images_in(step.decision.chat.messages) if step.decision.chat else ()
    details = {
        "observation": texts.add(step.observation),
        "images": texts.add_images(step.images),
        "promptImages": texts.add_images(image for image in in_prompt if image not in step.images),
        "actions": texts.add_list(step.actions),
        "action": texts.add(step.action),
        "reward": step.reward,
        "ownReward": step.environment_reward,
        "malformed": None if step.decision.well_formed else True,
        "prompt": texts.add_prompt(prompt_text(step.decision)),
        "completion": texts.add_whole(reply_text(step.decision)),
        "columns": [(texts.add(name), texts.add(value)) for name, value in columns] or None,
    }
    for name in ("feedback", "expert_action", "reflection"):
        details[name] = texts.add(row.get(name) or None)
    for name in PROBABILITIES:
        details[name] = _rounded(row[name]) if row.get(name) else None
    return {name: value for name, value in details.items() if value is not None}


def _rounded(values: Any) -> Any:
    # Adding 0.0 turns -0.0 into 0.0.
    return (np.round(values, 6) + 0.0).tolist()
