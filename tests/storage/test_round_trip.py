"""Episodes, to rows, and back."""

import datetime
from contextlib import closing, nullcontext
from dataclasses import replace

import numpy as np
import pytest

from tests.worlds import GuidedCorridor
from trl_agents import collect_episodes, episodes_from_rollouts, load_rollouts
from trl_agents.episodes import Decision
from trl_agents.policy.settings import ActingSettings
from trl_agents.rollout.loop import assign_tasks
from trl_agents.rollout.play import play
from trl_agents.rollout.pool import LocalPool
from trl_agents.storage.format import write_episodes


class Talkative(GuidedCorridor):
    def _look(self, **outcome):
        return super()._look(privileged="a map", state_key=f"key {self.position}", free_form=True, **outcome)


def test_nothing_but_the_token_ids_is_lost(tmp_path):
    def policy(situations, seeds):
        return [
            Decision(one.actions[seed % len(one.actions)], seed % 3 > 0, "prompt", "reply", seed % 2 > 0)
            for one, seed in zip(situations, seeds, strict=True)
        ]

    tasks = [{"length": n, "note": {"deep": ["é", None, 1.5]}} for n in (1, 2, 9)]
    assignments = [replace(one, random_action_rate=0.2) for one in assign_tasks(tasks, range(3), 6, seed=0)]
    with closing(LocalPool(Talkative)) as pool:
        played = play(nullcontext(policy), pool, assignments, ActingSettings(max_episode_steps=4)).episodes
    write_episodes(tmp_path / "played.parquet", 0, played, {})
    back = episodes_from_rollouts(load_rollouts(tmp_path / "played.parquet").shuffle(0))
    back.sort(key=lambda episode: (episode.group, episode.index))
    assert back == [replace(e, steps=tuple(replace(step, situation=None) for step in e.steps)) for e in played]
    assert [e.situations(2, "generate") for e in back] == [[step.situation for step in e.steps] for e in played]
    assert {e.ending for e in back} == {"success", "failure", "step_limit"}


def test_a_task_that_json_cannot_hold_is_stored_as_nearly_as_it_can_be():
    task = {"length": np.int64(1), "grid": np.eye(2), "day": datetime.date(2020, 1, 2), "map": {(0, 1): "\ud800"}}
    (episode,) = episodes_from_rollouts(collect_episodes("expert", GuidedCorridor, [task]))
    assert episode.task == {"length": 1, "grid": [[1, 0], [0, 1]], "day": "2020-01-02", "map": {"(0, 1)": "\ud800"}}


def test_a_damaged_task_is_named():
    rows = [row | {"task_row": "[1]"} for row in collect_episodes("expert", GuidedCorridor, [{"length": 1}])]
    with pytest.raises(ValueError, match="Row 0: `task_row`"):
        episodes_from_rollouts(rows)
