import json
import random

import numpy as np
import pytest
from datasets import Dataset

from tests.credit.random_groups import by_settings, groups_that_differ, literal_values, random_group
from trl_agents.credit import CreditSettings, assign_credit
from trl_agents.credit.assign import credit_episodes
from trl_agents.credit.lookup import METHODS
from trl_agents.storage.rows import Rows, episodes_from_rows

COLUMNS = ["value", "step_advantage", "episode_advantage", "advantage"]


def credit(rows, column="advantage", **settings):
    return np.array(assign_credit(rows, **settings)[column][:])


def counts(rows):
    settings = CreditSettings("shadow", 0.9, 0.5, 6, True, "none", 1, 0)
    return credit_episodes(episodes_from_rows(Rows(rows))[0], settings).counts


def one_step(episode, reward, **changes):
    row = dict(group=0, episode=episode, step=0, observation="s", actions=["a"], action="a", reward=reward)
    return row | dict(terminated=True, truncated=False, next_observation="", next_actions=[]) | changes


@pytest.mark.parametrize(
    ("settings", "references"),
    [
        ({}, dict(value="value", step_advantage="step_advantage", episode_advantage="episode_advantage")),
        ({"method": "grpo"}, dict(advantage="episode_advantage")),
        (
            {"scale_rewards": "group"},
            dict(episode_advantage="episode_advantage_scaled", step_advantage="step_advantage"),
        ),
        ({"method": "rloo"}, dict(advantage="rloo_advantage")),
        ({"separate_states": False}, dict(step_advantage="step_advantage_without_dis")),
        ({"method": "gigpo"}, dict(step_advantage="gigpo_step_advantage")),
        ({"method": "gigpo", "scale_rewards": "group"}, dict(step_advantage="gigpo_step_advantage_scaled")),
    ],
)
def test_every_reference_vector_matches(reference_data, settings, references):
    lines = [json.loads(line) for line in (reference_data / "credit/vectors.jsonl").read_text().splitlines()]
    assert len(lines) == 27
    for own, rows, expected in by_settings(
        (
            {name: line[name] for name in ("gamma", "gae_lambda", "dca_weight")},
            line["rows"],
            {column: line[reference] for column, reference in references.items()},
        )
        for line in lines
    ):
        result = assign_credit(rows, **own, **settings)
        for column in references:
            assert not groups_that_differ(rows, result[column][:], expected[column]), column


@pytest.mark.parametrize("stochastic", [False, True])
def test_the_trie_gives_what_the_papers_matrix_gives(stochastic):
    separated = 0
    for first, k in enumerate([0, 6, 30]):
        groups = [random_group(seed, stochastic, group=seed) for seed in range(first, 60, 3)]
        values, apart = zip(*(literal_values(rows, 0.9, k) for rows in groups), strict=True)
        result = credit([row for rows in groups for row in rows], "value", gamma=0.9, dca_weight=k)
        np.testing.assert_allclose(result, np.concatenate(values), atol=1e-9)
        assert tuple(counts(rows)["separated_pairs"] for rows in groups) == apart
        separated += sum(apart)
    assert separated > 100


def test_only_stochastic_worlds_are_counted_as_stochastic():
    assert not any(counts(random_group(seed))["stochastic_transitions"] for seed in range(30))
    assert sum(counts(random_group(seed, True))["stochastic_transitions"] > 0 for seed in range(30)) > 20


@pytest.mark.parametrize("stochastic", [False, True])
def test_all_three_ablations_together_are_gigpo(stochastic):
    rows = [row for seed in range(40) for row in random_group(seed, stochastic, group=seed)]
    gigpo = credit(rows, method="gigpo")
    ablations = {"dca_weight": 0, "gae_lambda": 1, "separate_states": False}
    np.testing.assert_allclose(credit(rows, **ablations), gigpo, atol=1e-9)
    for kept in ablations:
        assert not np.allclose(credit(rows, **{k: v for k, v in ablations.items() if k != kept}), gigpo)


@pytest.mark.parametrize("method", METHODS)
def test_the_order_of_rows_and_episodes_does_not_matter(method):
    rows = [row for seed in range(20) for row in random_group(seed, seed % 2, group=seed)]
    order = random.Random(0).sample(range(len(rows)), len(rows))
    shuffled = [rows[i] | {"episode": f"e{5 - rows[i]['episode']}"} for i in order]
    np.testing.assert_allclose(credit(shuffled, method=method), credit(rows, method=method)[order], atol=1e-9)


def test_groups_do_not_affect_each_other():
    first, second = random_group(1, group="a"), random_group(2, group="b")
    np.testing.assert_array_equal(credit(first + second), np.concatenate([credit(first), credit(second)]))


def test_the_baselines_on_a_group_worked_by_hand():
    rows = [one_step(0, 3.0), one_step(1, 0.0), one_step(2, 0.0)]
    assert credit(rows, method="grpo") == pytest.approx([2, -1, -1])
    assert credit(rows, method="rloo") == pytest.approx([3, -1.5, -1.5])
    assert credit(rows, method="grpo", scale_rewards="group") == pytest.approx(np.array([2, -1, -1]) / 3**0.5)
    assert credit(rows, step_advantage_weight=0.5) == pytest.approx([3, -1.5, -1.5])


@pytest.mark.parametrize("method", METHODS)
def test_a_lone_step_gets_no_advantage(method):
    assert credit([one_step(0, 5.0)], method=method, scale_rewards="group") == pytest.approx([0])


def test_the_format_penalty_falls_on_the_malformed_step_alone():
    rows = random_group(3)
    marked = [row | {"well_formed": i != 4} for i, row in enumerate(rows)]
    change = credit(marked, format_penalty=0.25) - credit(rows, format_penalty=0.25)
    assert change == pytest.approx([-0.25 * (i == 4) for i in range(len(rows))])


def test_a_state_key_stands_in_for_a_noisy_observation():
    rows = random_group(4)
    noisy = [
        row
        | {"observation": f"time {i}", "next_observation": f"time {i}.5"}
        | {"state_key": row["observation"], "next_state_key": row["next_observation"]}
        for i, row in enumerate(rows)
    ]
    np.testing.assert_array_equal(credit(noisy), credit(rows))


def test_a_dataset_keeps_its_columns_and_has_old_credit_replaced():
    rows = [row | {"note": "kept", "advantage": 99.0} for row in random_group(5)]
    result = assign_credit(Dataset.from_list(rows))
    assert set(result.column_names) == {*rows[0], *COLUMNS}
    np.testing.assert_array_equal(result["advantage"], credit(random_group(5)))


def test_numbers_and_booleans_may_be_text():
    rows = random_group(6)
    as_text = [row | {name: str(row[name]) for name in ("step", "reward", "terminated", "truncated")} for row in rows]
    np.testing.assert_array_equal(credit(as_text), credit(rows))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ([{k: v for k, v in one_step(0, 0).items() if k != "reward"}], "Row 0 has no column `reward`"),
        ([one_step(0, 0), one_step(1, float("nan"))], "Row 1: `reward` is nan"),
        ([one_step(0, 0, actions="a, b")], "`actions` .* a list of strings"),
        ([one_step(0, 0, terminated="maybe")], "`terminated` .* true or false"),
        ([one_step(0, 0, terminated=False), one_step(0, 0, step=2)], "has no step 1"),
        ([one_step(0, 0), one_step(0, 0)], "Row 1 is step 0 .*Row 0"),
        ([one_step(0, 0), one_step(0, 0, step=1)], "Row 0 ends episode 0"),
        ([one_step(0, 0, format_version=2)], "format_version 2"),
    ],
)
def test_bad_rows_are_named(rows, message):
    with pytest.raises(ValueError, match=message):
        assign_credit(rows)


@pytest.mark.parametrize(
    "setting", [{"method": "ppo"}, {"gamma": 1.5}, {"dca_weight": -1}, {"scale_rewards": "batch"}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}`"):
        assign_credit(random_group(0), **setting)
