import numpy as np
import pytest
from minigrid.core.world_object import Ball, Door, Key, Wall
from minigrid.utils.baby_ai_bot import BabyAIBot

from trl_agents.envs import BabyAI
from trl_agents.envs.babyai import ACTIONS
from trl_agents.envs.babyai_captions import full_caption, terse_caption


def view_with(things):
    view = np.zeros((7, 7, 3), dtype=np.uint8)
    view[..., 0] = 1
    for cell, thing in things.items():
        view[cell] = thing.encode()
    return view


def test_captions_list_what_is_carried_then_walls_then_objects():
    view = view_with(
        {
            (3, 6): Ball("blue"),
            (3, 2): Wall(),
            (0, 6): Wall(),
            (2, 2): Wall(),
            (1, 5): Key("red"),
            (4, 6): Door("green", is_open=True),
            (6, 6): Wall(),
        }
    )
    assert full_caption(view) == (
        "You carry a blue ball, You see a wall 4 steps forward, You see a wall 3 steps left, "
        "You see a red key 2 steps left and 1 step forward, You see an open green door 1 step right"
    )
    assert terse_caption(view) == "carrying blue ball, red key 2 left 1 forward, open green door 1 right"
    assert (full_caption(view_with({})), terse_caption(view_with({}))) == ("You see nothing", "nothing")


@pytest.mark.parametrize("level", ["GoToLocal", "PickupLoc", "BabyAI-OpenDoor-v0"])
def test_minigrids_own_bot_wins_through_the_text_actions(level, capsys):
    suite = BabyAI(level)
    env = suite()
    for task in suite.tasks("validation").select(range(10)):
        now, bot, rewards = env.reset(**task), BabyAIBot(env._world), []
        while not (now.terminated or now.truncated):
            now = env.step(ACTIONS[bot.replan()])
            rewards.append(now.reward)
        assert now.success and 0 < now.score <= 1
        assert rewards == [0] * (len(rewards) - 1) + [10]
    assert capsys.readouterr().out == ""


def test_following_the_captions_leads_to_the_object():
    suite = BabyAI("GoToObj", actions="move", captions="terse")
    env = suite()
    for task in suite.tasks("validation").select(range(50)):
        now = env.reset(**task)
        for _ in range(16):
            if not now.terminated:
                now = env.step(now.observation.split()[-1].replace("nothing", "left"))
        assert now.success


def test_a_task_is_the_same_on_a_used_environment():
    used, fresh = BabyAI()(), BabyAI()()
    other = used.reset(seed=1)
    used.step("forward")
    assert used.reset(seed=2) == fresh.reset(seed=2) != other


def test_an_action_outside_the_set_changes_nothing():
    env = BabyAI("GoToObj", actions=["forward", "left"])()
    first = env.reset(seed=0)
    assert first.actions == ("forward", "left")
    assert env.step("right").observation == first.observation != env.step("left").observation


def test_splits_are_sorted_and_share_no_seed():
    splits = [BabyAI().tasks(name).to_dict() for name in ("train", "validation", "test")]
    seeds = [seed for split in splits for seed in split["seed"]]
    assert len(set(seeds)) == len(seeds) == 12_000
    assert all(split["task_id"] == sorted(split["task_id"]) for split in splits)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="closest are GoToObj"):
        BabyAI("GotoObj")
    with pytest.raises(ValueError, match="`actions`"):
        BabyAI(actions=["jump"])
    with pytest.raises(ValueError, match="'validation'"):
        BabyAI().tasks("dev")
