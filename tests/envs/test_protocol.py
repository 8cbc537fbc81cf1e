import itertools
import tracemalloc
from dataclasses import replace

import pytest

from tests.tiny import make_ricol_trainer, make_trainer, saved_rows
from tests.worlds import Corridor
from trl_agents import TimeStep
from trl_agents.envs.protocol import checked


def showing(**fields):
    class Changed(Corridor):
        def _look(self, **outcome):
            return replace(super()._look(**outcome), **fields)

    return {"environment_factory": Changed}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"observation": "x" * 10**7}, "10,000,000 characters as `observation`, and the limit is 1,000,000"),
        (lambda: {"privileged": "x" * 10**7}, "10,000,000 characters as `privileged`"),
        (lambda: {"actions": ["x" * 10**4] * 101}, "1,010,000 characters as `actions`"),
        (lambda: {"actions": list(map(str, range(100_000)))}, "more than 10,000 actions"),
        (lambda: {"actions": map(str, itertools.count())}, "more than 10,000 actions"),
    ],
)
def test_what_is_past_a_limit_is_refused_without_a_copy(make, message):
    time_step = TimeStep(**{"observation": ""} | make())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            checked(time_step, "Big.step")
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_what_is_at_the_limits_is_taken():
    seen = checked(TimeStep("x" * 10**6, list(map(str, range(10_000)))), "Big.step")
    assert (len(seen.observation), len(seen.actions)) == (10**6, 10_000)


def test_the_limits_stop_a_trainer_with_their_message(tmp_path):
    with pytest.raises(ValueError, match=r"Changed.reset, on task 'task-\d', returned 10,000,000 characters"):
        make_trainer(tmp_path / "a", showing(observation="x" * 10**7)).train()
    unlisted = showing(actions=list(map(str, range(9_000)))) | {"prompt_builder": lambda seen: seen.observation}
    with pytest.raises(ValueError, match=r'9,000 actions of a step take 43,890 tokens, and "choose" scores at most'):
        make_trainer(tmp_path / "b", unlisted).train()
    with pytest.raises(ValueError, match="feedback of more than 1,000,000 characters"):
        make_ricol_trainer(tmp_path / "c", lambda requests: ["x" * 10**7] * len(requests)).train()


def test_half_a_character_does_not_end_a_run(tmp_path):
    make_ricol_trainer(tmp_path, lambda requests: ["b\ud83d"] * len(requests), showing(observation="a\udce9")).train()
    row = saved_rows(tmp_path)[0]
    assert (row["observation"], row["feedback"]) == ("a\ufffd", "b\ufffd")
    with pytest.raises(ValueError, match="valid Unicode"):
        checked(TimeStep("", ["open a\udce9"]), "Files.step")
