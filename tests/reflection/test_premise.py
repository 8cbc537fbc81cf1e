import pytest

from trl_agents.episodes import Decision, Step
from trl_agents.reflection.premise import advised_actions, measure_uptake
from trl_agents.reflection.records import Reflection
from trl_agents.reflection.verdicts import naming, verdict

STEP = Step("", ("wait", "go", "go right"), Decision("wait"), 0.0, False, False, "", ())


@pytest.mark.parametrize(
    ("feedback", "advised"),
    [
        (f"Do not go right. {naming('go')}", ["go"]),
        (verdict("wait", maintain=False), ["go", "go right"]),
        (verdict("wait", maintain=True), ["wait"]),
        ("Rather than wait, Go right.", ["go right"]),
        ("That was no good.", []),
    ],
)
def test_the_advised_action_is_found(feedback, advised):
    assert advised_actions(feedback, STEP) == advised


def test_uptake_counts_only_advice_that_goes_against_the_readers_leaning():
    against = Reflection(naming("go"), (0.3, 0.6, 0.1), (), (0.7, 0.2, 0.1))
    along = Reflection(naming("wait"), (0.7, 0.2, 0.1), (), (0.7, 0.2, 0.1))
    uptake = measure_uptake([STEP] * 3, [against, along, None])
    assert (uptake.steps, uptake.gain) == (1, pytest.approx(0.5))
    assert measure_uptake([STEP], [along]) is None
