"""Nothing that a foreign environment shows, or that the model writes to it, is dropped without a word."""

from contextlib import closing

import gymnasium
import pytest

from tests.conftest import needs
from tests.worlds import Abacus
from trl_agents.envs import GymnasiumAdapter, ToolAdapter, check_environment
from trl_agents.envs.adapters import adapt


def test_states_that_differ_only_in_colour_read_differently():
    taxi = gymnasium.make(next(name for name in gymnasium.registry if name.startswith("Taxi")), render_mode="ansi")
    adapter = GymnasiumAdapter(taxi)
    seen = {adapter.reset(seed=seed).observation: int(taxi.unwrapped.s) for seed in range(200)}
    assert len(seen) == len(set(seen.values())) > 100 and "\x1b" not in "".join(seen)


@pytest.mark.parametrize(
    ("call", "observation"),
    [
        ('{"name": "add", "parameters": {"amount": 5}}', "5"),
        ('{"function": {"name": "add", "arguments": "{\\"amount\\": 5}"}}', "5"),
        ('<tool_call>\n{"name": "add", "arguments": {"amount": 5}}\n</tool_call>', "5"),
        ("[add(2), add(amount=3)]", '["2", "5"]'),
        ('{"name": "add", "amount": 5}', 'Error: a call has a "name", and an object of "arguments".'),
    ],
)
def test_a_call_is_made_as_written_or_not_at_all(call, observation):
    with closing(ToolAdapter(Abacus())) as adapter:
        adapter.reset(target=5)
        assert adapter.step(call).observation == observation


@pytest.mark.parametrize("is_a_tool", [False, True])
def test_close_frees_a_tool_class_unless_it_is_a_tool(is_a_tool):
    class Sandbox(Abacus):
        freed = False

        def close(self):
            self.freed = True

    with closing(ToolAdapter(sandbox := Sandbox(), close_is_a_tool=is_a_tool)) as adapter:
        assert ("close()" in adapter.reset(target=1).actions) == is_a_tool
    assert sandbox.freed != is_a_tool


@pytest.mark.parametrize(("least", "success"), [(None, None), (1.0, True), (1.1, False)])
def test_success_is_never_guessed_from_a_reward_and_does_not_turn_on_rounding(least, success):
    adapter = ToolAdapter(Abacus(), reward=lambda _: 0.7 + 0.2 + 0.1, success_reward=least)
    assert adapter.reset(target=1).success is (None if least is None else False)
    assert adapter.step("finish()").success is success


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_seed_names_one_question_of_reasoning_gym_however_many_resets_came_before(wrapped):
    needs("gem")
    import gem
    from gem.wrappers.observation_wrapper import ObservationWrapper

    env = gem.make("rg:basic_arithmetic", size=5)
    adapter = adapt(ObservationWrapper(env, include_chat_template=False) if wrapped else env)
    rounds = [tuple(adapter.reset(seed=seed).goal for seed in range(4)) for _ in range(4)]
    assert len(set(rounds)) == 1
    assert len(set(rounds[0])) > 1


def test_gems_games_show_their_board_and_take_boxed_actions():
    needs("gem")
    import gem

    def game(name):
        return lambda: gem.make(f"game:{name}-v0-easy")

    guessing = adapt(game("GuessTheNumber")())
    assert "\\boxed" in guessing.reset(seed=0).goal
    ends = []
    for number in range(1, 11):
        guessing.reset(seed=0)
        ends.append(guessing.step(str(number)))
    assert [end.success for end in ends].count(True) == 1 == [end.terminated for end in ends].count(True)

    assert adapt(game("Sokoban")()).reset(seed=0).actions == ("up", "down", "left", "right")

    first = adapt(game("Minesweeper")()).reset(seed=0)
    assert game("Minesweeper")().reset(seed=0)[1]["suffix"] in first.observation
    report = check_environment(game("Minesweeper"), [{"seed": 0}, {"seed": 1}], actions=["reveal 0 0", "reveal 4 4"])
    # Its board counts the turns. Nothing else is amiss, although GEM draws from the global generators.
    assert len(report.problems) == 1 and "A number in the observation" in str(report)
