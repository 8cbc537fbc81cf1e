import random
from functools import partial

import pytest

from tests.conftest import needs
from trl_agents.envs import TextArenaAdapter, check_environment

needs("textarena")


def make(name):
    import textarena

    return textarena.make(name)


@pytest.mark.parametrize("name", ["GuessTheNumber-v0", "GuessTheNumber-v0-raw"])
def test_a_game_is_won_by_its_hints(name):
    game = TextArenaAdapter(make(name))
    for seed in range(3):
        now = game.reset(seed=seed)
        assert "Guess The Number" in now.goal and now.observation == "Begin."
        left = range(1, 21)
        while not now.terminated:
            guess = left[len(left) // 2]
            now = game.step(str(guess))
            left = range(guess + 1, left.stop) if "higher" in now.observation else range(left.start, guess)
        assert (now.reward, now.success) == (1, True)


def test_partial_progress_is_a_reward_and_no_success():
    game = TextArenaAdapter(make("GuessTheNumber-v0"))
    game.reset(seed=0)
    *_, last = (game.step("[10]") for _ in range(3))
    assert last.terminated and 0 < last.reward < 1 and last.success is False


def test_games_that_draw_as_they_go_disturb_neither_each_other_nor_the_trainer():
    before = random.getstate()
    moves = ["up", "down", "left", "right"]
    report = check_environment(
        partial(make, "2048-v0"), [{"seed": 1}, {"seed": 2}], actions=moves, max_episode_steps=6
    )
    assert report.steps > 50 and not any("differ" in problem for problem in report.problems), report
    assert random.getstate() == before


@pytest.mark.parametrize("name", ["Countdown-v0", "Cryptarithm-v0", "Slitherlink-v0", "ThreeCardMonte-v0"])
def test_invalid_moves_end_a_game_that_misuses_its_own_library(name):
    game = TextArenaAdapter(make(name))
    now = game.reset(seed=0)
    while not now.terminated:
        now = game.step("nonsense")
    assert now.success is False and now.reward < 1 and "nonsense" not in now.observation


def test_a_game_for_two_is_refused():
    with pytest.raises(ValueError, match="cannot be played alone"):
        TextArenaAdapter(make("TicTacToe-v0")).reset(seed=0)
