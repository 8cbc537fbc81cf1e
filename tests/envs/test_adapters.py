import asyncio
from typing import Literal

import gymnasium
import pytest
from datasets import Dataset, concatenate_datasets
from gymnasium import spaces
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

from tests.tiny import make_ricol_trainer, make_trainer, saved_rows, tiny_model, tiny_tokenizer
from tests.worlds import Corridor, corridor_tasks, play_script
from trl_agents.envs import BabyAI, GymnasiumAdapter, ToolAdapter, check_environment
from trl_agents.reflection import ScriptedCritic


class Password(gymnasium.Env):
    observation_space = action_space = spaces.Text(20, charset="abcdefghijklmnopqrstuvwxyz0123456789 ")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.word = (options or {}).get("word") or str(self.np_random.integers(10**9))
        return f"say {self.word}", {"admissible_commands": [self.word, "no"], "goal": "Repeat it."}

    def step(self, action):
        return f"say {self.word}", float(action == self.word), action == self.word, False, {"won": action == self.word}


def test_a_gymnasium_text_environment_is_recognised_inside_its_wrappers():
    def factory():
        return gymnasium.wrappers.TimeLimit(Password(), 2)

    won = play_script(factory, ["no", "open"], word="open")
    assert (won.goal, won.steps[0].actions, won.ending, won.total_reward) == (
        "Repeat it.",
        ("open", "no"),
        "success",
        1,
    )
    assert play_script(factory, ["no", "no"], word="open").ending == "truncated"


def test_a_task_without_a_seed_always_starts_alike_and_unlike_other_tasks():
    starts = [play_script(Password, ["no"], limit=1, task_id=name).steps[0].observation for name in "aab"]
    assert starts[0] == starts[1] != starts[2]


def test_discrete_actions_get_names_and_the_text_comes_from_rendering():
    def factory():
        lake = gymnasium.make("FrozenLake-v1", desc=["SF", "HG"], is_slippery=False, render_mode="ansi")
        return GymnasiumAdapter(lake, actions=["left", "down", "right", "up"], goal="Reach G.", success_reward=1)

    won = play_script(factory, ["jump", "right", "down"])
    assert (
        won.success and "[S]F\nHG" in won.steps[0].observation == won.steps[1].observation != won.steps[2].observation
    )
    assert play_script(factory, ["down"]).ending == "failure"


def test_an_action_mask_narrows_the_list():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    first = play_script(lambda: gymnasium.make(taxi, render_mode="ansi"), ["0"], limit=1, seed=0).steps[0]
    mask = gymnasium.make(taxi).reset(seed=0)[1]["action_mask"]
    assert first.actions == tuple(str(i) for i in range(6) if mask[i]) and len(first.actions) < 6


@pytest.mark.parametrize(("name", "message"), [("CartPole-v1", "describe="), ("Pendulum-v1", "`Text` or `Discrete`")])
def test_an_environment_without_text_says_what_to_pass(name, message):
    with pytest.raises(ValueError, match=message):
        play_script(lambda: gymnasium.make(name), ["0"])


class Counter:
    def reset(self, target, **_) -> str:
        self.count, self.target, self.asked = 0, target, 0
        return " The count is 0."

    def add(self, amount: int) -> int:
        """Add to the count.

        Args:
            amount: How much.
        """
        if amount < 0:
            raise ValueError("only upwards")
        self.count += amount
        return self.count

    async def nudge(self, way: Literal["up", "down"]) -> int:
        """Move the count by one.

        Args:
            way: Where to.
        """
        await asyncio.sleep(0)
        self.count += 1 if way == "up" else -1
        return self.count

    def get_reward(self) -> float:
        self.asked += 1
        assert self.asked == 1
        return float(self.count == self.target)


COUNT_TO_3 = dict(target=3, prompt=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "To 3."}])


def test_a_tool_class_offers_the_tools_that_trl_finds_in_it(tmp_path):
    tasks, tokenizer = Dataset.from_list([COUNT_TO_3]), tiny_tokenizer(qwen3_chat_template)
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False)
    stock = GRPOTrainer(tiny_model(), None, config, tasks, processing_class=tokenizer, environment_factory=Counter)
    first = ToolAdapter(Counter()).reset(**COUNT_TO_3)
    offered = [line.partition("(")[0] for line in first.rules.splitlines() if "): " in line or ") -> " in line]
    assert offered == [*(tool.__name__ for tool in stock.tools), "finish"]
    assert first.actions == ("nudge(way='up')", "nudge(way='down')", "finish()") and first.free_form
    assert first.goal == "To 3. The count is 0." and first.rules.startswith("Be brief.")


def test_tool_results_and_errors_are_observations_and_the_reward_comes_last():
    calls = ["add(1)", "add(amount=-1)", "add(len('a'))", "reset(0)", '{"name": "add", "arguments": {"amount": 1}}']
    episode = play_script(Counter, [*calls, "nudge('up')", "finish"], **COUNT_TO_3)
    seen = [step.next_observation for step in episode.steps]
    assert [text[:12] for text in seen] == ["1", "Error: only ", "Error: write", "Error: there", "2", "3", "Finished."]
    assert [step.reward for step in episode.steps] == [0] * 6 + [1] and episode.steps[-1].terminated


@pytest.mark.parametrize("calls", [["add(2)", "add(1)"], ["add(3)", ""], ["add(3)", "finish()"]])
def test_a_tool_episode_at_the_step_limit_is_paid_once(calls):
    episode = play_script(lambda: ToolAdapter(Counter(), success_reward=1), calls, limit=2, **COUNT_TO_3)
    assert (episode.total_reward, episode.success) == (1, True)


def test_asynchronous_tools_work_where_a_loop_is_running():
    async def as_in_a_notebook():
        return play_script(Counter, ["nudge('up')"], limit=1, **COUNT_TO_3)

    assert asyncio.run(as_in_a_notebook()).steps[0].next_observation == "1"


def test_a_tool_called_step_needs_the_adapter_by_name():
    class Stairs:
        def reset(self, **_):
            self.height, self.done = 0, False

        def step(self):
            self.height += 1
            self.done = self.height == 2

    with pytest.raises(ValueError, match="wrap a TRL tool class in `ToolAdapter`"):
        play_script(Stairs, ["step()"])
    episode = play_script(lambda: ToolAdapter(Stairs(), reward=lambda s: s.height, success_reward=3), ["step()"] * 2)
    assert (episode.total_reward, episode.ending) == (2, "failure")


def test_a_dict_of_factories_trains_on_a_mix(tmp_path):
    parts = {"corridor": corridor_tasks([1]), "counter": Dataset.from_list([{**COUNT_TO_3, "task_id": "count"}])}
    tasks = concatenate_datasets([part.add_column("environment", [name]) for name, part in parts.items()])
    factories = {"corridor": Corridor, "counter": Counter}
    options = dict(environment_factory=factories, train_dataset=tasks, eval_dataset=None)
    make_trainer(tmp_path, options, max_rollouts=2).train()
    goals = {(row["task_id"], row["goal"]) for row in saved_rows(tmp_path)}
    assert (
        goals == {("task-0", "walk 1 rooms"), ("count", "To 3. The count is 0.")}
        and check_environment(factories, tasks).ok
    )

    with pytest.raises(ValueError, match=r"one of 'corridor'\. A task has 'counter'"):
        make_trainer(tmp_path, options | {"environment_factory": {"corridor": Corridor}})


def test_the_suites_of_a_mix_bring_their_experts(tmp_path):
    babyai = BabyAI("GoToObj")
    tasks = babyai.tasks("train").select([0]).add_column("environment", ["grid"])
    options = dict(environment_factory={"grid": babyai}, train_dataset=tasks, eval_dataset=None)
    make_ricol_trainer(tmp_path, ScriptedCritic(), options, max_episode_steps=1).train()
    assert all(saved_rows(tmp_path)["expert_action"])
