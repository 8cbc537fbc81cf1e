"""Random partly observed worlds, and the paper's algorithm written out on an n x n matrix to compare with."""

import itertools
import json
import random

import numpy as np


def random_group(seed, stochastic=False, group=0):
    """Six episodes in a world of six hidden states that share two observations. State 5 ends the episode."""
    rng = random.Random(seed)
    seen = [rng.choice("xy") for _ in range(6)]
    admissible = [rng.choice(["ab", "ab", "ba", "abc"]) for _ in range(6)]
    moves = {key: (rng.randrange(6), rng.choice([0, 0, 0, 1, 5])) for key in itertools.product(range(6), "abc")}
    rows = []
    for episode in range(6):
        state, limit = 0, rng.randint(2, 6)
        for step in range(limit):
            action = rng.choice(admissible[state])
            after, reward = moves[state, action]
            if stochastic and rng.random() < 0.3:
                after, reward = rng.randrange(6), rng.choice([0, 1])
            rows.append(
                {
                    "group": group,
                    "episode": episode,
                    "step": step,
                    "observation": seen[state],
                    "actions": list(admissible[state]),
                    "action": action,
                    "reward": float(reward),
                    "terminated": after == 5,
                    "truncated": step == limit - 1,
                    "next_observation": seen[after],
                    "next_actions": list(admissible[after]),
                }
            )
            state = after
            if state == 5:
                break
    return rows


def literal_values(rows, gamma, k):
    """Algorithm 1 and Eq. 3, for one group's rows in order. Also returns how many pairs of steps were kept apart."""
    n = len(rows)
    histories, successors, ends = [], [], [("terminal",)]
    for i, row in enumerate(rows):
        last = rows[i - 1]
        past = (*histories[-1], last["action"], last["reward"]) if row["step"] else ()
        histories.append((*past, (row["observation"], frozenset(row["actions"]))))
        if row["terminated"]:
            successors.append(n)
        elif row["truncated"]:
            successors.append(n + len(ends))
            end = (row["next_observation"], frozenset(row["next_actions"]))
            ends.append((*histories[-1], row["action"], row["reward"], end))
        else:
            successors.append(i + 1)
    histories += ends

    same = np.array([[a == b for b in histories] for a in histories])
    alike = np.array([[a[-1] == b[-1] for b in histories] for a in histories])
    previous = None
    while previous is None or (alike != previous).any():
        previous = alike.copy()
        for i, j in itertools.product(range(n), repeat=2):
            comparable = alike[i, j] and not same[i, j] and rows[i]["action"] == rows[j]["action"]
            if comparable and (rows[i]["reward"] != rows[j]["reward"] or not alike[successors[i], successors[j]]):
                alike[np.ix_(same[i], same[j])] = False

    matrix = (alike + k * same)[:n, :n]
    returns = np.zeros(n)
    for i in reversed(range(n)):
        returns[i] = rows[i]["reward"] + (gamma * returns[i + 1] if successors[i] < n else 0)
    apart = sum(a[-1] == b[-1] for a in histories[:n] for b in histories[:n]) - alike[:n, :n].sum()
    return matrix @ returns / matrix.sum(axis=1), apart // 2


def shirt_group():
    """Like the paper's Figure 2: seven episodes buy the right shirt, and one picks another colour on the way."""
    pages = ["search page", "results page", *["item page"] * 3, "receipt"]
    options = [
        ["search[shirt]"],
        ["click[shirt]"],
        *[["click[blue]", "click[teal]", "click[large]", "click[buy now]"]] * 3,
        [],
    ]
    rows = []
    for episode in range(8):
        colour = "blue" if episode else "teal"
        for t, action in enumerate(
            ["search[shirt]", "click[shirt]", f"click[{colour}]", "click[large]", "click[buy now]"]
        ):
            seen = dict(
                observation=pages[t], actions=options[t], action=action, reward=10.0 * (t == 4 and episode > 0)
            )
            after = dict(
                terminated=t == 4, truncated=False, next_observation=pages[t + 1], next_actions=options[t + 1]
            )
            rows.append({"group": "shirt", "episode": episode, "step": t, **seen, **after})
    return rows


def by_settings(cases):
    """Joins the groups that have the same settings. A case is its settings, its rows and its expected columns."""
    joined = {}
    for settings, rows, expected in cases:
        _, all_rows, columns = joined.setdefault((*settings.items(), *rows[0]), (settings, [], {}))
        all_rows += rows
        for name, column in expected.items():
            columns.setdefault(name, []).extend(column)
    return joined.values()


def groups_that_differ(rows, result, expected):
    close = (abs(ours - theirs) <= 1e-6 for ours, theirs in zip(result, expected, strict=True))
    return {row["group"] for row, same in zip(rows, close, strict=True) if not same}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
