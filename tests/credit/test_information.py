"""The bonus for looking things up: what earns it, and what does not."""

import random

import numpy as np
import pytest

from trl_agents.credit.information import information_advantages
from trl_agents.credit.noise import Noise
from trl_agents.episodes import Decision, Episode, Step


def episode(group, index, actions, answer):
    texts = ["start", *(answer(group, action) for action in actions)]
    steps = [
        Step(texts[t], (), Decision(action), 0.0, t + 1 == len(actions), False, texts[t + 1], ())
        for t, action in enumerate(actions)
    ]
    return Episode(group, index, tuple(steps))


def rollout(courses, answer, groups=8):
    return [episode(g, i, course, answer) for g in range(groups) for i, course in enumerate(courses)]


def first_steps(episodes):
    starts = np.cumsum([0, *(len(one.steps) for one in episodes)])[:-1]
    return information_advantages(episodes)[starts]


def by_task(group, action):
    return f"The code is {group}." if action == "look" else "Fine."


LOOK_OR_WAIT = [["look", "end"], ["wait", "end"]] * 8


def test_a_look_gains_on_a_step_that_tells_nothing():
    assert first_steps(rollout(LOOK_OR_WAIT, by_task)).tolist() == [0.5, -0.5] * 64


def test_it_vanishes_once_every_episode_looks():
    assert not information_advantages(rollout([["look", "end"]] * 4, by_task)).any()


def test_a_step_that_prepares_a_look_gets_half_and_a_second_look_costs_half():
    episodes = rollout([["wait", "look", "look", "end"], ["wait", "wait", "wait", "end"]] * 2, by_task)
    assert information_advantages(episodes)[:4].tolist() == [0.25, 0.5, -0.25, 0]


def test_the_last_outcome_comes_too_late():
    assert not information_advantages(rollout([["look"], ["wait"]] * 2, by_task)).any()


@pytest.mark.parametrize(
    "noise",
    [
        lambda rng: f"request {rng.getrandbits(64):x}",
        lambda rng: rng.choice(["heads", "tails"]),
        lambda rng: "Timed out." if rng.random() < 0.15 else "Fine.",
        lambda rng: " ".join(rng.sample("abcd", 4)),
    ],
)
def test_noise_earns_nothing(noise):
    rng = random.Random(0)
    rollouts = [
        rollout(LOOK_OR_WAIT, lambda _, action: noise(rng) if action == "look" else "Fine.") for _ in range(20)
    ]
    assert -0.05 < np.mean([first_steps(episodes)[::2] for episodes in rollouts]) < 0.01


def test_information_beside_noise_is_found_with_learnt_keys():
    rng = random.Random(0)
    episodes = rollout(LOOK_OR_WAIT, lambda *step: f"{by_task(*step)} (request {rng.getrandbits(64):016x})")
    assert first_steps(Noise(episodes).keyed(episodes)).tolist() == [0.5, -0.5] * 64


def test_actions_with_a_tasks_own_arguments_are_compared_and_their_echo_earns_nothing():
    def answer(group, action):
        return f"Order {group} is {group * 7 + 100}." if action.startswith("find") else f"Pinged {action[5:]}."

    episodes = [
        episode(group, index, [f"{verb} {group}", "end"], answer)
        for group in range(8)
        for index, verb in enumerate(["find", "ping"] * 2)
    ]
    assert first_steps(episodes).tolist() == [0.5, -0.5] * 16


def test_repeating_what_the_agent_knew_of_its_task_earns_nothing():
    def answer(group, action):
        return {"look": f"It is plant{group}.", "water": f"You water plant{group}."}.get(action, "Fine.")

    episodes = rollout([["look", "water", "end"], ["look", "wait", "end"]] * 4, answer)
    assert not information_advantages(episodes).any()


def test_a_look_that_seldom_works_earns_in_full_when_it_does():
    episodes = [
        episode(group, index, ["look", "end"], by_task if index < 2 else lambda *_: "It is dark.")
        for group in range(8)
        for index in range(16)
    ]
    works, _, fails, *_ = first_steps(episodes)
    assert works - fails == pytest.approx(1, abs=0.02)


def test_an_episode_pays_for_a_fourth_look():
    episodes = rollout(
        [[*"abcde", "end"], ["wait"] * 6] * 2, lambda g, a: "Fine." if a == "wait" else f"It is {a}{g}."
    )
    assert information_advantages(episodes)[2:5].tolist() == [0.5, -0.25, -0.25]


def test_one_task_alone_has_nothing_to_be_compared_with():
    assert not information_advantages(rollout(LOOK_OR_WAIT, by_task, groups=1)).any()
