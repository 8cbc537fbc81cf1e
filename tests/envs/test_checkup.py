import itertools
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest

from tests.worlds import Corridor, Lock, Treacherous, corridor_tasks, troubled_tasks
from trl_agents import TimeStep
from trl_agents.envs import BabyAI, WebShop, check_environment


@pytest.fixture(autouse=True)
def no_wait_for_the_clock(request, monkeypatch):
    """`check_environment` waits a second to find the time of day, which these made-up worlds do not show."""
    if not request.node.get_closest_marker("real_clock"):
        monkeypatch.setattr("trl_agents.envs.checkup._CLOCK_TICK", 0)


def altered(change):
    """A corridor whose time steps pass through `change(time_step, steps so far, calls so far on any instance)`."""
    calls = itertools.count()

    class Altered(Corridor):
        def reset(self, **task):
            self.steps = 0
            return change(super().reset(**task), 0, next(calls))

        def step(self, action):
            self.steps += 1
            return change(super().step(action), self.steps, next(calls))

    return Altered


@pytest.mark.real_clock
@pytest.mark.parametrize("suite", [BabyAI("GoToObj"), WebShop.demo()], ids=["babyai", "webshop"])
def test_the_suites_have_no_problems(suite):
    report = check_environment(suite, suite.tasks("train"))
    assert report.ok and report.steps > 100 and str(report).startswith("No problems in 32 random episodes")


def test_an_environment_that_only_moves_forward_has_no_problems():
    assert check_environment(Lock, [{"code": code} for code in ("aab", "abb", "ab", "ba")]).ok


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda s, t, n: (s.observation, s.reward), "Altered.reset, on task 'task-0', returned a tuple"),
        (lambda s, t, n: replace(s, reward="1") if t else s, "returned the reward '1'"),
        (
            lambda s, t, n: s if t else replace(s, observation=f"visit {n}"),
            "began differently: `observation` was 'visit",
        ),
        (lambda s, t, n: replace(s, reward=n) if t else s, "different outcomes: `reward` was"),
        (lambda s, t, n: replace(s, observation=f"{s.observation}, turn {t}"), "If that is a clock"),
    ],
)
def test_each_harm_is_reported_in_words(change, finding):
    report = check_environment(altered(change), corridor_tasks([5, 6]))
    assert not report.ok and len(report.problems) == 1 and finding in str(report)


def test_a_transcript_as_the_observation_never_repeats():
    class Transcript:
        def reset(self):
            self.text = ""
            return self.step("start")

        def step(self, action):
            self.text += action
            return TimeStep(self.text, ["a", "b"])

    assert "No observation ever repeated" in check_environment(Transcript).problems[0]


def test_a_state_key_makes_a_clock_harmless():
    factory = altered(lambda s, t, n: replace(s, observation=f"{s.observation} at {n}", state_key=s.observation))
    assert check_environment(factory, corridor_tasks([5, 6])).ok


def test_what_an_episode_leaves_behind_is_noticed():
    class Untidy(Corridor):
        def reset(self, length, **_):
            self.length, self.position = length, getattr(self, "position", 0)
            return self._look()

    assert "clear in `reset`" in check_environment(Untidy, corridor_tasks([50])).problems[0]


def test_an_exception_comes_with_the_actions_that_led_to_it():
    (problem,) = check_environment(Treacherous, troubled_tasks("raise")).problems
    assert "On task 'task-0', after the actions ['go" in problem and "in break_down" in problem


def test_limits_are_notes_and_not_problems():
    lock = threading.Lock()
    factory = altered(lambda s, t, n: lock and replace(s, actions=(), goal=""))
    report = check_environment(factory, corridor_tasks([5]), actions=["go"])
    assert report.ok and report.steps == 160
    assert all(words in str(report) for words in ("list no `actions`", "no `goal`", "never rewarded", "worker"))


def test_a_clock_is_found_even_if_some_text_repeats():
    def change(state, steps, _):
        return replace(state, observation=f"hall. Turn {steps}" if state.score else "Nothing happens.")

    assert "follows the step" in check_environment(altered(change), corridor_tasks([50])).problems[0]


@pytest.mark.real_clock
def test_the_time_of_day_is_found():
    factory = altered(lambda s, t, n: replace(s, observation=f"{s.observation} {time.strftime('%X')}"))
    assert not check_environment(factory, corridor_tasks([2])).ok


def test_coordinates_that_only_grow_are_no_clock():
    class Grid:
        def reset(self):
            self.moves = Counter()
            return self.step("")

        def step(self, action):
            self.moves[action] += 1
            return TimeStep(f"at ({self.moves['right']},{self.moves['down']})", ["right", "down"])

    assert check_environment(Grid).ok


def test_an_environment_that_lists_nothing_or_too_little_is_still_stepped():
    assert "tuple" in str(check_environment(altered(lambda s, t, n: () if t else TimeStep("?")), corridor_tasks()))
    factory = altered(lambda s, t, n: replace(s, actions=["go"], free_form=True, reward=s.reward and "a lot"))
    assert "only those were tried" in str(check_environment(factory, corridor_tasks([1])))
    assert "a lot" in str(check_environment(factory, corridor_tasks([1]), actions=["go right"]))


def test_an_error_in_close_costs_nothing(caplog):
    class Clingy(Corridor):
        def close(self):
            raise OSError("still in use")

    assert check_environment(Clingy, corridor_tasks()).ok and "still in use" in caplog.text


def stock(item: str) -> int:
    return 40


TOOLS = [stock]


@pytest.mark.parametrize("factory", [TOOLS, lambda: [stock], lambda: TOOLS, {"shop": TOOLS}, {"shop": lambda: TOOLS}])
def test_plain_functions_pass_in_every_form(factory):
    report = check_environment(factory, [{"prompt": "Count the nails.", "environment": "shop"}])
    assert report.ok, report
    assert report.episodes == 8
