"""Which call follows from which, and the credit along each chain of calls."""

import random
from dataclasses import replace

import numpy as np
import pytest
from datasets import Dataset

from tests.harness.playing import said
from trl_agents import episodes_from_rollouts
from trl_agents.credit import CreditSettings, assign_credit
from trl_agents.credit.assign import credit_episodes
from trl_agents.credit.chains import chains_of
from trl_agents.credit.noise import Noise
from trl_agents.episodes import Call, Chat, Decision
from trl_agents.rollout.harness.call_log import Attempt, Exchange
from trl_agents.rollout.harness.episode import episode_of
from trl_agents.rollout.harness.results import AgentResult
from trl_agents.rollout.loop import Assignment
from trl_agents.storage.format import episode_table


def exchange(arrived, chat, reply, system=None):
    """It takes one unit of time. The texts of the `chat` are the user's and the model's in turn."""
    messages = [said(text, "assistant" if place % 2 else "user") for place, text in enumerate(chat.split("|"))]
    call = Call((*[said(system, "system")] * bool(system), *messages))
    one = Exchange(call, Attempt("", None, False), arrived, delivered=arrived + 1)
    one.answer.set_result(
        Decision(reply, completion=reply, message=said(reply), chat=Chat(call.messages, (), "outside"))
    )
    return one


def episode(calls, reward=0.0, index=0, group=0):
    assignment = Assignment({}, "task", group, index, seed=0)
    exchanges = [exchange(*call) for call in calls]
    return episode_of(assignment, exchanges, AgentResult(reward), cut_off=None, unanswered=None, reward_known=True)


def chains(*calls):
    return [[step.observation for step in chain.episode.steps] for chain in chains_of(episode(calls))]


def test_a_growing_trimmed_or_rewritten_history_is_one_chain_of_what_was_added():
    assert chains((0, "q", "a"), (2, "q|a|r", "b"), (4, "q|a|r|b|s", "c")) == [["q", "r", "s"]]
    assert chains((0, "q", "a"), (2, "q|a|r", "b"), (4, "q|b|s", "c"), (6, "summary|c|t", "d")) == [
        ["q", "r", "s", "t"]
    ]
    assert chains((0, "q", "a"), (2, "q|Calling a as c00000000|r of c00000000", "b")) == [["q", "r of [id]"]]
    assert chains((0, "q", "a"), (2, "sum up", "b"), (4, "b so far", "c")) == [["q", "sum up", "b so far"]]
    assert chains((0, "example|x|q", "a"), (2, "example|x|p", "b")) == [["example\nx\nq", "example\nx\np"]]


def test_a_handoff_goes_on_with_the_chain_in_another_state():
    assert chains((0, "q", "a", "Triage."), (2, "q|a|r", "b", "Billing.")) == [["q", "Billing.\nr"]]


def test_sub_agents_are_chains_of_their_own():
    inner = [(0, "q", "a"), (2, "sub", "x"), (4, "sub|x|u", "y"), (6, "q|a|y", "b")]
    assert chains(*inner) == [["q", "y"], ["sub", "u"]]
    guarded = [(0, "guard", "ok"), *((time + 0.5, *rest) for time, *rest in inner)]
    assert chains(*guarded) == [["guard"], ["q", "y"], ["sub", "u"]]
    assert chains((0, "plan", "p"), (2, "B", "b"), (2.1, "A", "a"), (4, "A|a|u", "c"), (6, "join", "j")) == [
        ["plan", "join"],
        ["A", "u"],
        ["B"],
    ]


def fan_out(rng, choices, stamp=str):
    """A plan, two sub-agents at once with two calls each, and an answer."""
    plan, first, second = choices
    calls = [(0, "task", plan)]
    for name, choice in (("shelf 1", first), ("shelf 2", second)):
        calls.append((2 + rng.random() / 2, name, "look"))
        calls.append((4 + rng.random() / 2, f"{name}|look|{stamp(f'{name} is full')}", choice))
    calls.append((8, f"task|{plan}|{first} {second}", "done"))
    return calls


CHOICES = [("go", "good", "x"), ("go", "good", "y"), ("go", "bad", "x"), ("go", "bad", "y")]


def group(seed, stamp=str):
    rng = random.Random(seed)
    return [episode(fan_out(rng, one, stamp), float(one[1] == "good"), index) for index, one in enumerate(CHOICES)]


@pytest.mark.parametrize("method", ["shadow", "shadow_plus", "gigpo", "grpo", "hgpo", "graphgpo", "crbc"])
def test_the_order_of_arrival_changes_no_credit_and_is_not_taken_for_chance(method):
    first, *others = (credit_episodes(group(seed), CreditSettings(method)) for seed in range(6))
    assert not first.counts.get("stochastic_transitions")
    for other in others:
        np.testing.assert_allclose(other.columns["advantage"], first.columns["advantage"])


def test_a_sub_agents_call_gets_credit_against_that_sub_agents_in_other_episodes():
    episodes = group(0)
    columns = credit_episodes(episodes, CreditSettings(gamma=1.0, gae_lambda=0.0)).columns
    assert episodes[0].observations[:-1] == [
        "task",
        "shelf 1",
        "shelf 1 is full",
        "shelf 2",
        "shelf 2 is full",
        "good x",
    ]
    assert columns["step_advantage"].reshape(4, 6)[:, 2].tolist() == [0.5, 0.5, -0.5, -0.5]
    assert not columns["step_advantage"].reshape(4, 6)[:, [1, 3, 5]].any()


def test_the_episode_term_does_not_count_an_episode_once_for_each_chain():
    episodes = [group(0)[0], episode([(0, "task", "stay")], index=1)]
    assert credit_episodes(episodes, CreditSettings()).columns["episode_advantage"].tolist() == [0.5] * 6 + [-0.5]


def test_noise_is_learnt_along_chains_and_sub_agents_are_not_noise():
    rng = random.Random(0)
    noisy = group(1, lambda text: f"{text}, request {rng.getrandbits(40):x}1")
    assert not Noise(group(1)) and Noise(noisy)
    learnt = credit_episodes(noisy, CreditSettings(state_matching="learned")).columns["advantage"]
    np.testing.assert_allclose(learnt, credit_episodes(group(1), CreditSettings()).columns["advantage"])


def test_stored_chains_give_the_same_credit():
    episodes = group(0)
    rows = Dataset(episode_table(0, episodes, {}))
    assert [chains_of(one)[1].places for one in episodes_from_rollouts(rows)] == [[1, 2]] * 4
    expected = credit_episodes(episodes, CreditSettings()).columns["advantage"]
    np.testing.assert_allclose(assign_credit(rows)["advantage"], expected)
    looped = replace(episodes[0], steps=tuple(replace(step, parent=3) for step in episodes[0].steps))
    with pytest.raises(ValueError, match="`parent_step` is 3, but must be an earlier"):
        assign_credit(Dataset(episode_table(0, [looped], {})))
