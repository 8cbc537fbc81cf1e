"""HGPO and GraphGPO against their authors' code, and CRBC against its definition."""

import json
from collections import defaultdict
from dataclasses import replace
from statistics import fmean, pstdev

import numpy as np
import pytest

from tests.credit.random_groups import by_settings, groups_that_differ, random_group
from tests.credit.test_assign import credit, one_step
from trl_agents import ShadowConfig


@pytest.mark.parametrize(("method", "column"), [("hgpo", "advantage"), ("graphgpo", "step_advantage")])
def test_the_authors_outputs_are_matched(reference_data, method, column):
    lines = [json.loads(line) for line in (reference_data / "credit/more_vectors.jsonl").read_text().splitlines()]
    cases = [(line, case) for line in lines for case in line["expected"] if case["method"] == method]
    assert len(lines) == 25 <= len(cases)
    joined = by_settings((case["settings"], line["rows"], {column: case[column]}) for line, case in cases)
    for settings, rows, expected in joined:
        result = credit(rows, column, method=method, **settings)
        assert not groups_that_differ(rows, result, expected[column]), settings


def literal_crbc(rows, gamma):
    """By value iteration, one row at a time."""
    last = {row["episode"]: row for row in sorted(rows, key=lambda row: row["step"])}
    leaving, values = defaultdict(list), defaultdict(float)
    for row in rows:
        leaving[row["observation"]].append(row)

    def onward(row):
        return gamma * (float(row["success"]) if row is last[row["episode"]] else values[row["next_observation"]])

    for _ in range(400):
        values.update({state: fmean(map(onward, some)) for state, some in leaving.items()})

    def q(row):
        return fmean(onward(other) for other in leaving[row["observation"]] if other["action"] == row["action"])

    spreads = {state: pstdev(map(q, some)) for state, some in leaving.items()}
    return [(q(row) - values[row["observation"]]) / max(spreads[row["observation"]], 0.1) for row in rows]


def test_crbc_is_its_definition():
    groups = [
        [row | {"success": (row["episode"] + seed) % 3 == 0} for row in random_group(seed, seed % 2, group=seed)]
        for seed in range(20)
    ]
    step_terms, rows = [literal_crbc(group, 0.98) for group in groups], [row for group in groups for row in group]
    expected = 5 * np.concatenate(step_terms) + credit(rows, method="grpo")
    np.testing.assert_allclose(credit(rows, method="crbc"), expected, atol=1e-6)
    assert sum(np.abs(term).max() > 0.5 for term in step_terms) > 10


def test_crbc_goes_by_success_and_only_without_that_column_by_the_return():
    rows = [one_step(0, 1.0, action="a"), one_step(1, 0.0, action="b")]
    assert credit(rows, "step_advantage", method="crbc", gamma=1) == pytest.approx([1, -1])
    assert not credit([row | {"success": False} for row in rows], "step_advantage", method="crbc").any()


def test_each_method_has_its_authors_defaults_unless_they_are_set(tmp_path):
    def settings(**given):
        used = ShadowConfig(str(tmp_path), **given).credit_settings()
        return used.gamma, used.step_advantage_weight, used.scale_rewards

    assert replace(ShadowConfig(str(tmp_path)), credit_method="crbc").credit_settings().gamma == 0.98
    assert settings() == (0.95, 1, "none")
    assert settings(credit_method="hgpo") == settings(credit_method="graphgpo") == (0.95, 1, "group")
    assert settings(credit_method="crbc") == (0.98, 5, "none")
    assert settings(credit_method="crbc", gamma=0.95, step_advantage_weight=1) == (0.95, 1, "none")
    assert settings(credit_method="hgpo", scale_rewards="none")[2] == "none"
