"""Values from an environment that are a little unlike those of the examples."""

import numpy as np
import pytest

from tests.tiny import make_trainer, saved_rows
from tests.worlds import Corridor, corridor_tasks
from trl_agents import TimeStep
from trl_agents._utils.texts import printable
from trl_agents.envs import check_environment
from trl_agents.envs.adapters.common import success_of
from trl_agents.envs.protocol import checked


@pytest.mark.parametrize("name", ["success", "terminated", "truncated"])
@pytest.mark.parametrize("value", ["False", "no", 0.25, -1, float("nan"), np.array([True, False])])
def test_a_flag_that_is_no_boolean_is_refused(name, value):
    with pytest.raises(ValueError, match=f"returned the {name} .* must be True or False"):
        checked(TimeStep("", **{name: value}), "It")


@pytest.mark.parametrize(("value", "flag"), [(np.True_, True), (1, True), (10.0, True), (0.0, False), (None, None)])
def test_other_flags_are_taken(value, flag):
    assert checked(TimeStep("", success=value), "It").success is flag


def test_an_adapter_passes_a_doubtful_success_on():
    with pytest.raises(ValueError, match="success 'False'"):
        checked(TimeStep("", success=success_of({"won": "False"}, True, 0.0, None)), "It")


def test_an_empty_state_key_is_none():
    assert checked(TimeStep("Hall.", state_key=""), "It").state_key is None


def test_a_task_that_is_over_at_reset_costs_only_its_episodes(tmp_path, caplog):
    class Generated(Corridor):
        def reset(self, length, **_):
            return super().reset(length) if length else TimeStep("out", terminated=True, success=True)

    parts = {"environment_factory": Generated, "train_dataset": corridor_tasks([1, 0, 2])}
    make_trainer(tmp_path, parts, tasks_per_rollout=3).train()
    assert set(saved_rows(tmp_path)["task_id"]) == {"task-0", "task-2"} and "already over" in caplog.text


def test_a_free_form_environment_without_actions_can_be_checked():
    class Riddle:
        def reset(self, **_):
            return TimeStep("What has keys?", free_form=True)

        def step(self, action):
            return TimeStep("No.", terminated=True)

    assert "list no `actions`" in str(check_environment(Riddle))


def test_a_terminal_gets_only_text():
    assert printable("a\x1b]0;title\x07b\x1b[2Jc\x9b\rd\x08\té\n\x1bc") == "abcd\té\nc"
