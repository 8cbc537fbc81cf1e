"""A user's `Suite` gets what the built-in ones get."""

import os
import sys
from dataclasses import dataclass
from typing import ClassVar

import pytest

from tests.tiny import make_imitation_trainer, make_trainer
from tests.worlds import Corridor, GuidedCorridor, corridor_tasks
from trl_agents import TimeStep, collect_episodes
from trl_agents.cli import main
from trl_agents.envs import Suite
from trl_agents.evaluation import Evaluation


@dataclass(frozen=True)
class Corridors(Suite):
    longest: int = 3
    limits: ClassVar = {"max_episode_steps": 4}
    split_names: ClassVar = {"test": "unseen"}

    def __call__(self):
        return GuidedCorridor() if self.wants_expert else Corridor()

    def tasks(self, split):
        return corridor_tasks([1, 2] if split == "train" else range(3, self.longest + 1))

    def data_version(self, tasks):
        return "v7"


def test_the_command_line_evaluates_its_expert_on_a_split_under_its_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    main(
        ["eval", f"{__name__}:Corridors", "--option", "longest=6", "--policy", "expert", "--output_dir", str(tmp_path)]
    )
    found = Evaluation.load(tmp_path)
    assert [result.success for result in found.results] == [True, True, False, False]
    assert (found.setup["labels"]["split"], found.setup["data"]) == ("unseen", "v7")


def test_imitation_gets_its_expert_and_the_suite_itself_is_unchanged(tmp_path):
    suite = Corridors()
    assert make_imitation_trainer(tmp_path, None, {"environment_factory": suite}).train().global_step == 4
    assert not suite.wants_expert


def test_a_slow_suite_gets_workers():
    class Where(Corridor):
        def reset(self, **_):
            return TimeStep(str(os.getpid()))

    class Slow(Suite):
        slow = True

        def __call__(self):
            return Where()

        def tasks(self, split):
            return corridor_tasks()

    assert collect_episodes("random", Slow(), [{}])[0]["observation"] != str(os.getpid())


def test_the_class_in_the_place_of_an_instance_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"Pass an instance: `Corridors\(\)`"):
        make_trainer(tmp_path, {"environment_factory": Corridors})
