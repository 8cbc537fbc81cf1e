import pytest

from tests.worlds import Corridor, corridor_tasks
from trl_agents import TimeStep
from trl_agents.episodes import Decision
from trl_agents.policy.protocol import random_policy
from trl_agents.rollout.loop import EpisodeLoop, assign_tasks
from trl_agents.rollout.metrics import episode_metrics
from trl_agents.rollout.pool import LocalPool


def always(action, asked=None):
    def policy(situations, seeds):
        if asked is not None:
            asked.append(situations)
        return [Decision(action, well_formed=bool(action))] * len(situations)

    return policy


def play(policy, lengths=(1, 2, 9), factory=Corridor, repeats=1, history=2, **options):
    assignments = assign_tasks(corridor_tasks(lengths), range(len(lengths)), repeats, seed=0)
    return EpisodeLoop(LocalPool(factory), 4, history, **options).play(assignments, policy).episodes


def returning(time_step):
    class Scripted(Corridor):
        def step(self, action):
            return time_step

    return Scripted


def test_the_policy_is_not_asked_about_finished_episodes():
    asked = []
    episodes = play(always("go right", asked))
    assert [len(batch) for batch in asked] == [3, 2, 1, 1]
    assert [(len(e.steps), e.ending) for e in episodes] == [(1, "success"), (2, "success"), (4, "step_limit")]
    assert [step.truncated for step in episodes[2].steps] == [False, False, False, True]


@pytest.mark.parametrize(("length", "rooms"), [(0, []), (2, [1, 2]), (5, [0, 1, 2])])
def test_history_is_the_last_few_steps(length, rooms):
    asked = []
    play(always("go right", asked), history=length)
    assert asked[-1][0].history == tuple((f"room {room}", "go right") for room in rooms)
    assert (asked[-1][0].goal, asked[-1][0].rules) == ("walk 9 rooms", "A corridor.")


def test_a_win_on_the_last_step_is_not_truncated():
    (episode,) = play(always("go right"), lengths=[4])
    assert (episode.ending, episode.steps[-1].terminated, episode.steps[-1].truncated) == ("success", True, False)


def test_a_reply_without_an_action_uses_a_step_and_spares_the_environment():
    actions = iter(["go", "", "", ""])
    factory = returning(TimeStep("paid", ["go"], reward=5))
    (episode,) = play(lambda *_: [Decision(next(actions))], lengths=[1], factory=factory)
    assert [(step.reward, step.next_observation) for step in episode.steps] == [(5, "paid")] + [(0, "paid")] * 3


def test_episodes_do_not_depend_on_how_many_are_played_at_once():
    episodes = play(random_policy, repeats=8)
    assert episodes == play(random_policy, repeats=8, max_environments=5)
    assert len({tuple(step.action for step in episode.steps) for episode in episodes[16:]}) > 3


def test_environments_are_reused_and_closed():
    made, closed = [], []

    class Tracked(Corridor):
        def __init__(self):
            made.append(self)

        def close(self):
            closed.append(self)

    loop = EpisodeLoop(LocalPool(Tracked), 4, 0, max_environments=2)
    loop.play(assign_tasks(corridor_tasks(), range(3), 2, seed=0), random_policy)
    loop.pool.close()
    assert len(made) == 2 and set(closed) == set(made)


def test_metrics_say_how_and_why_episodes_ended():
    cut = play(always("go"), [1], returning(TimeStep("cut", truncated=True, success=False)))
    # Without an action the corridor is never asked, and it is `rollout.play` that takes its silence for a failure.
    idle = [episode.with_success(False) for episode in play(always(""), [2])]
    metrics = episode_metrics(play(always("go right"), [2]) + play(always("give up"), [2]) + idle + cut)
    assert metrics == {
        **dict.fromkeys(["ended/success", "ended/failure", "ended/step_limit", "ended/truncated"], 0.25),
        **{"success_rate": 0.25, "reward": 0.25, "score": 0.25, "episode_length": 2, "malformed_rate": 0.5},
        "prompts/shortened_rate": 0,
        "dropped_rate": 0,
        "dropped_episodes": 0,
        "episodes": 4,
        "environment_steps": 8,
    }


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (("room", 0.0, False), "returned a tuple"),
        (TimeStep({"text": "room"}), "observation"),
        (TimeStep("room", actions="go"), "actions"),
        (TimeStep("room", actions=None), "actions"),
        (TimeStep("room", reward=float("inf")), "reward inf"),
        (TimeStep("room", reward=None), "reward None"),
        (TimeStep("room", score=float("nan")), "score nan"),
    ],
)
def test_a_wrong_result_is_reported_with_its_task(result, message):
    with pytest.raises((TypeError, ValueError), match=f"Scripted.step, on task 'task-0',.*{message}"):
        play(always("go"), factory=returning(result))


def test_a_factory_must_make_new_environments():
    shared = Corridor()
    with pytest.raises(ValueError, match="same object twice"):
        play(random_policy, factory=lambda: shared)
