import random

import pytest

from trl_agents.envs import BabyAI, WebShop


def follow_expert(env, task, detour=0, rng=None):
    """Take some random actions that do not end the episode, then do as the expert says."""
    now = env.reset(**task)
    for _ in range(detour):
        if not now.terminated:
            now = env.step(rng.choice([action for action in now.actions if action != "click[buy now]"]))
    for _ in range(60):
        if now.terminated or now.truncated or now.expert_action is None:
            break
        assert now.expert_action in now.actions
        now = env.step(now.expert_action)
    return now


@pytest.mark.parametrize("detour", [0, 6])
@pytest.mark.parametrize("suite", [BabyAI("GoToObj", "move"), BabyAI("GoToLocal"), WebShop.demo()])
def test_the_expert_wins_from_wherever_the_agent_has_got_to(suite, detour):
    env, rng = suite.with_expert()(), random.Random(0)
    assert all(follow_expert(env, task, detour, rng).success for task in suite.tasks("validation").select(range(40)))


def test_the_expert_wins_most_real_goals_and_never_goes_in_circles(reference_data):
    shop, rng = WebShop(reference_data / "webshop"), random.Random(0)
    ends = [follow_expert(shop.with_expert()(), task, 4, rng) for task in shop.tasks("validation").select(range(200))]
    assert all(end.terminated or end.expert_action is None for end in ends)
    assert sum(end.success for end in ends) > 170


def test_an_expert_that_needs_an_action_outside_the_set_names_none():
    env = BabyAI("PickupLoc", "move").with_expert()()
    end = follow_expert(env, {"seed": 1})
    assert end.expert_action is None and not end.terminated


@pytest.mark.parametrize("suite", [BabyAI(), WebShop.demo()])
def test_hidden_state_comes_only_when_asked_for_and_changes_nothing_else(suite):
    task = suite.tasks("train")[0]
    plain, informed = suite().reset(**task), suite.with_expert()().reset(**task)
    assert informed.privileged and informed.expert_action
    assert vars(plain) == vars(informed) | {"privileged": None, "expert_action": None}


def test_babyais_hidden_state_is_the_map_and_the_pose():
    env = BabyAI("GoToObj").with_expert()()
    now, world = env.reset(seed=0), env._world
    ((x, y),) = world.instrs.desc.obj_poss
    assert f"Objects: {now.goal.removeprefix('go to the ')} at ({x}, {y})." in now.privileged
    while "facing north" not in now.privileged:
        now = env.step("left")
    assert tuple(world.dir_vec) == (0, -1) and "at ({}, {}), facing".format(*world.agent_pos) in now.privileged
