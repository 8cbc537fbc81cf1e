import pytest

from tests.credit.random_groups import random_group
from trl_agents import episodes_from_rollouts
from trl_agents.credit import CreditSettings, shadow
from trl_agents.credit.large_groups import SeparatedRows
from trl_agents.credit.methods import compared_states
from trl_agents.credit.methods import shadow as method


@pytest.mark.parametrize("seed", range(40))
def test_rows_of_bits_give_the_credit_of_listed_pairs(seed, monkeypatch):
    rows = random_group(seed, stochastic=seed % 2 == 0)
    episodes = episodes_from_rollouts([row | {"next_observation": None} if seed % 5 == 0 else row for row in rows])
    listed = method(episodes, CreditSettings())
    monkeypatch.setattr(shadow, "_FEW_PAIRS", -1)
    assert isinstance(compared_states(episodes, CreditSettings())[1], SeparatedRows)
    in_rows = method(episodes, CreditSettings())
    assert in_rows.value == pytest.approx(listed.value) and in_rows.counts == listed.counts


def test_a_group_past_the_limit_is_refused():
    step = {"group": 0, "step": 0, "actions": [], "action": "a", "terminated": False, "truncated": False}
    step |= {"observation": "x", "next_observation": "x", "next_actions": []}
    rows = [step | {"episode": n // 200, "step": n % 200, "reward": n} for n in range(34_000)]
    with pytest.raises(ValueError, match="can compare about 32,000"):
        method(episodes_from_rollouts(rows), CreditSettings())
