from dataclasses import replace

import pytest

from tests.tiny import tiny_model, tiny_tokenizer
from tests.worlds import Corridor, GuidedCorridor, corridor_tasks
from trl_agents import Agent, collect_episodes, episodes_from_rollouts
from trl_agents.envs import WebShop
from trl_agents.rollout.loop import EpisodeLoop, assign_tasks
from trl_agents.rollout.pool import LocalPool
from trl_agents.storage.format import episode_table


def test_the_expert_is_followed_but_for_the_asked_share_of_random_actions():
    tasks = corridor_tasks([3, 4])
    assert set(collect_episodes("expert", GuidedCorridor, tasks)["action"]) == {"go right"}
    rows = collect_episodes("expert", GuidedCorridor, tasks, episodes_per_task=100, random_action_rate=0.4)
    assert sum(rows["random_action"]) / len(rows) == pytest.approx(0.4, abs=0.06)
    assert {row["action"] for row in rows if not row["random_action"]} == {"go right"}
    assert len(set(rows["action"])) == 3 and len(episodes_from_rollouts(rows)) == 200


def test_the_seed_alone_decides_the_episodes():
    def actions(**options):
        return list(collect_episodes("random", Corridor, corridor_tasks(), episodes_per_task=4, **options)["action"])

    assert actions(seed=1) == actions(seed=1, batch_size=2) != actions(seed=2)


def test_a_models_prompts_and_replies_are_kept():
    agent = Agent(tiny_model(), tiny_tokenizer(), action_mode="choose")
    rows = collect_episodes(agent, Corridor, corridor_tasks([2]), max_episode_steps=2)
    assert len(rows) == 2 and all("walk 2 rooms" in row["prompt"] and row["completion"] for row in rows)


def test_an_environment_without_an_expert_and_wrong_settings_are_refused():
    with pytest.raises(ValueError, match="has no expert"):
        collect_episodes("expert", Corridor, corridor_tasks(), random_action_rate=0.5)
    with pytest.raises(ValueError, match="`random_action_rate` is 2"):
        collect_episodes("random", Corridor, corridor_tasks(), random_action_rate=2)
    with pytest.raises(ValueError, match="`tasks` is empty"):
        collect_episodes("random", Corridor, [])


def test_rows_in_any_order_give_back_the_episodes_and_what_the_policy_saw():
    shop = WebShop.demo()
    loop = EpisodeLoop(LocalPool(shop.with_expert()), 15, 2)
    episodes = loop.play(assign_tasks(shop.tasks("train"), [0, 1], 1, 0), None).episodes
    rows = episode_table(0, episodes, {}).to_pylist()
    for played, read in zip(episodes, reversed(episodes_from_rollouts(reversed(rows))), strict=True):
        assert read.situations(2, "generate") == [step.situation for step in played.steps]
        assert read == replace(played, steps=tuple(replace(s, situation=None) for s in played.steps))
