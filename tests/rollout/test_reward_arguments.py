"""Reward functions that would run and pay wrongly if they were called in another way."""

import pytest

from trl_agents.episodes import Decision, Episode, Step
from trl_agents.rollout.judges import Judges
from trl_agents.rollout.reward_arguments import MissingArgument

TASK = {"prompt": [{"role": "user", "content": "Which city?"}], "answer": "Oslo", "completion": "Oslo"}


def paid(function, replies):
    """The score of each reply, or nothing for one that was dropped."""
    episodes = []
    for index, reply in enumerate(replies):
        decision = Decision(reply, message={"role": "assistant", "content": reply})
        step = Step(
            observation="Which city?",
            actions=(),
            decision=decision,
            reward=0.0,
            next_observation="",
            terminated=True,
            truncated=False,
            next_actions=(),
        )
        episodes.append(Episode(0, index, (step,), task=TASK))
    judges = Judges.of(function, None, None)
    scored = judges.score(episodes, judges.names, None).episodes
    return [episode.rewards[judges.names[0]] for episode in scored]


def is_right(completions, answer):
    return [float(chat[-1]["content"] == wanted) for chat, wanted in zip(completions, answer, strict=True)]


@pytest.mark.parametrize(
    "function",
    [
        lambda answer, completions: is_right(completions, answer),
        lambda completion, completions: is_right(completions, completion),
        lambda wanted="Oslo", completions=None, **_: is_right(completions, [wanted] * len(completions)),
        lambda answer, episodes: [float(one.steps[0].action == answer[0]) for one in episodes],
    ],
)
def test_a_first_parameter_is_not_given_the_episodes_if_another_names_what_is_judged(function):
    assert paid(function, ["Oslo", "Rome"]) == [1, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda answers, completions, **_: is_right(completions, answers), "needs `answers`"),
        (lambda completion, answer, **_: list(map(str.__eq__, completion, answer)), "Name it `completions`"),
    ],
)
def test_a_misnamed_first_parameter_is_refused(function, message):
    with pytest.raises(MissingArgument, match=message):
        paid(function, ["Oslo", "Rome"])


def test_a_function_that_compares_episodes_still_does_when_one_makes_it_raise():
    def share_of_the_best(completions):
        numbers = [int(chat[-1]["content"]) for chat in completions]
        return [number / max(numbers) for number in numbers]

    assert paid(share_of_the_best, ["1", "many", "2", "4"]) == [0.25, 0.5, 1]


def test_a_function_that_takes_only_one_episode_at_once_is_named(caplog):
    def number(completions):
        (chat,) = completions
        return [int(chat[-1]["content"])]

    assert paid(number, ["1", "2"]) == [1, 2]
    assert "number fails on several episodes at once" in caplog.text
