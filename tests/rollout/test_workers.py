import enum
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import closing
from functools import cache

import psutil
import pytest

from tests.tiny import PLAIN_SGD, assert_same_change, make_quick_trainer, saved_rows, weight_change
from tests.worlds import Corridor, Treacherous, corridor_tasks, troubled_tasks
from trl_agents import TimeStep
from trl_agents._utils.errors import EnvironmentFailure
from trl_agents.policy.protocol import StreamingPolicy, random_policy
from trl_agents.rollout.loop import EpisodeLoop, assign_tasks
from trl_agents.rollout.worker_pool import make_pool


def play(factory, tasks, workers, timeout=None, repeats=1, max_dropped_rate=1.0, policy=random_policy, overlap=None):
    with closing(make_pool(factory, workers, timeout)) as pool:
        loop = EpisodeLoop(pool, 4, 1, max_dropped_rate=max_dropped_rate, overlap=overlap)
        return loop.play(assign_tasks(tasks, range(len(tasks)), repeats, seed=0), policy)


def children():
    return set(psutil.Process().children(recursive=True))


def test_workers_change_no_episode_and_leave_nothing_behind():
    tasks, before = corridor_tasks(), (children(), psutil.Process().num_fds())
    assert play(Corridor, tasks, 2, repeats=3) == play(Corridor, tasks, 0, repeats=3)
    assert (children(), psutil.Process().num_fds()) == before


def test_workers_step_at_the_same_time_and_a_group_stays_on_one(tmp_path):
    class Meeting:
        def reset(self, task_id, **_):
            (tmp_path / task_id).touch()
            while len(list(tmp_path.glob("task-*"))) < 2:
                time.sleep(0.01)
            return TimeStep(str(os.getpid()), ["wait"])

        def step(self, action):
            return TimeStep("", terminated=True)

        def close(self):
            (tmp_path / f"closed-{uuid.uuid4()}").touch()

    played = play(Meeting, corridor_tasks([1, 1]), 2, timeout=20, repeats=3)
    places = {(episode.task_id, episode.steps[0].observation) for episode in played.episodes}
    assert not played.dropped and len(places) == len({pid for _, pid in places}) == 2
    assert len(list(tmp_path.glob("closed-*"))) == 6


@pytest.mark.parametrize(
    ("trouble", "workers", "summary"),
    [
        ("raise", 0, "raised RuntimeError: the floor gave way"),
        ("exit", 0, "raised SystemExit: 3"),
        ("raise", 1, "raised RuntimeError: the floor gave way"),
        ("hang", 1, "did not answer within 1 s"),
        ("die", 1, "ended its worker process (exit code 7)"),
        ("crash", 1, "ended its worker process (signal 6"),
    ],
)
def test_a_failing_environment_costs_only_its_own_episode(trouble, workers, summary, caplog):
    timeout = 1 if trouble == "hang" else None
    played = play(Treacherous, troubled_tasks(None, trouble, None, trouble, None), workers, timeout)
    assert played.episodes == play(Treacherous, troubled_tasks(*[None] * 5), 0).episodes[::2]
    assert [(drop.task_id, drop.steps) for drop in played.dropped] == [("task-1", 1), ("task-3", 1)]
    assert f"on task 'task-1', after 1 steps, the environment {summary}" in caplog.text
    assert "in break_down" in caplog.text or trouble == "die"


def test_a_task_that_is_drawn_from_a_set_is_the_same_in_every_worker(monkeypatch):
    class Drawing(Corridor):
        def reset(self, **task):
            super().reset(**task)
            return TimeStep("".join(set("abcdefghijklmnopqrstuvwxyz")), ["go"])

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    first, second = play(Drawing, corridor_tasks([1]), 2, repeats=2).episodes
    assert first.steps[0].observation == second.steps[0].observation


def test_a_bystander_that_cannot_be_replayed_is_dropped_too():
    class Restless(Treacherous):
        def _look(self, **outcome):
            return TimeStep(str(os.getpid()) if self.trouble == "noisy" else "calm", ["go"])

    played = play(Restless, troubled_tasks(None, "die", "noisy"), 1)
    assert [episode.task_id for episode in played.episodes] == ["task-0"]
    assert "came out differently" in played.dropped[1].fault.summary


def test_a_worker_that_is_killed_between_steps_costs_nothing():
    before, turns = children(), []

    def killing_policy(situations, seeds):
        turns.append(None)
        if len(turns) == 2:
            (worker,) = [child for child in children() - before if "python" in child.name()]
            worker.kill()
            while worker.status() != psutil.STATUS_ZOMBIE or worker.num_threads() > 1:
                time.sleep(0.01)
        return random_policy(situations, seeds)

    assert play(Corridor, corridor_tasks(), 1, policy=killing_policy, overlap=False) == play(
        Corridor, corridor_tasks(), 0
    )


def test_an_environment_that_raised_is_not_used_again():
    made = []

    def factory():
        made.append(Treacherous())
        return made[-1]

    loop = EpisodeLoop(make_pool(factory), 4, 0, max_environments=1, max_dropped_rate=0.5)
    played = loop.play(assign_tasks(troubled_tasks(None, "reset", None), range(3), 1, 0), random_policy)
    assert (len(made), len(played.episodes), played.dropped[0].steps) == (2, 2, 0)


def test_too_many_failures_stop_play_at_once_with_the_cause():
    with pytest.raises(
        EnvironmentFailure, match=r"(?s)in 3 of 8 episodes.*is 0\.25.*'task-0'.*floor gave way.*break_down"
    ):
        play(Treacherous, troubled_tasks(*["raise"] * 8), 1, max_dropped_rate=0.25)
    with pytest.raises(EnvironmentFailure, match="in 1 of 1 episodes"):
        play(Treacherous, troubled_tasks("reset"), 0)


def test_a_wrong_result_in_a_worker_stops_play():
    class Careless(Corridor):
        def step(self, action):
            return TimeStep("room", reward=float("nan"))

    with pytest.raises(ValueError, match=r"Careless\.step, on task 'task-0', returned the reward nan"):
        play(Careless, corridor_tasks(), 1)


def test_a_factory_that_cannot_travel_is_refused_with_the_way_out():
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be sent to a worker.*environment_workers=0"):
        make_pool(lambda: lock, 1)

    class Unloadable:
        def __reduce__(self):
            return int, ("one",)

    with pytest.raises(ValueError, match=r"(?s)could not load.*invalid literal"):
        play(Unloadable(), corridor_tasks(), 1)


def test_dropped_episodes_are_counted_and_never_trained_on(tmp_path):
    def train(name, troubles, **settings):
        options = dict(environment_factory=Treacherous, train_dataset=troubled_tasks(*troubles))
        settings |= dict(tasks_per_rollout=len(troubles), shuffle_dataset=False, max_episode_steps=6, **PLAIN_SGD)
        trainer = make_quick_trainer(tmp_path / name, options, entropy_coef=0.1, **settings)
        return trainer, weight_change(trainer)

    trainer, change = train("troubled", [None, None, None, "die"], environment_workers=2)
    assert_same_change(change, train("calm", [None] * 3)[1])
    assert trainer.state.log_history[0]["dropped_rate"] == 0.25
    assert "task-3" not in saved_rows(tmp_path / "troubled")["task_id"]
    assert trainer.evaluate(troubled_tasks("reset", None))["eval_dropped_rate"] == 0.5


def test_enum_actions_travel_and_a_detached_helper_is_ended():
    Move = enum.Enum("Move", {"LEFT": "left"}, type=str, module="nowhere")

    class Spawning:
        def reset(self, **_):
            return TimeStep(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid), [Move.LEFT])

        def step(self, action):
            return TimeStep("", terminated=True)

    helpers = []

    def policy(situations, seeds):
        helpers.append(psutil.Process(int(situations[0].observation)))
        return random_policy(situations, seeds)

    assert play(Spawning, corridor_tasks([1]), 1, policy=policy).episodes[0].steps[0].action == "left"
    _, alive = psutil.wait_procs(helpers, timeout=2)
    assert all(helper.status() == psutil.STATUS_ZOMBIE for helper in alive)


SCRIPT = """
import os, pathlib, re, subprocess, sys
from contextlib import closing
from trl_agents.envs.runner import Reset
from trl_agents.rollout.worker_pool import make_pool

class Stuck:
    def reset(self):
        helper = subprocess.Popen(["sleep", "600"])
        print(os.getpid(), helper.pid)
        re.match(r"(a+)+b", "a" * 99)

    def step(self, action): ...

with closing(make_pool(Stuck, 1)) as pool:
    pool.send({0: Reset({}, "")})
    list(pool.receive(600))
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_its_trainer(ending):
    program = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{SCRIPT}"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as trainer:
        named = set(map(int, trainer.stdout.readline().split()))
        family = psutil.Process(trainer.pid).children(recursive=True)
        assert len(named) == 2 and named < {process.pid for process in family}
        trainer.send_signal(ending)
        # The pipe ends when the last process that inherited it does.
        assert trainer.communicate(timeout=30)[0] == ""


def test_a_class_from_a_notebook_cell_runs_in_workers():
    import nbclient
    import nbformat

    cell = """
from trl_agents import TimeStep
from trl_agents.envs.runner import Reset
from trl_agents.rollout.worker_pool import make_pool
import os

class Where:
    def reset(self): return TimeStep(str(os.getpid()))
    def step(self, action): ...

pool = make_pool(Where, 2)
pool.send({0: Reset({}, ""), 1: Reset({}, "")})
places = {answer.observation for _ in range(2) for _, answer in pool.receive(100)}
pool.close()
print(len(places - {str(os.getpid())}))
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    nbclient.NotebookClient(notebook, timeout=120).execute()
    assert notebook.cells[0].outputs[-1].text == "2\n"


class Countdown(StreamingPolicy):
    """Takes some calls for each decision, as a model takes some tokens."""

    def __init__(self):
        self.left, self.most_at_once = {}, 0

    def add(self, key, situation, seed):
        self.left[key] = (seed % 5, random_policy([situation], [seed])[0])

    def advance(self):
        self.most_at_once = max(self.most_at_once, len(self.left))
        if self.most_at_once == 1:
            # If a token took no time, another worker's answer would arrive during a reply only by luck.
            time.sleep(0.02)
        done = {key: decision for key, (calls, decision) in self.left.items() if not calls}
        self.left = {key: (calls - 1, decision) for key, (calls, decision) in self.left.items() if calls}
        return done


@pytest.mark.parametrize("policy", [random_policy, Countdown()])
def test_a_slow_environment_holds_up_only_itself(tmp_path, policy):
    class Waiting(Corridor):
        """The first task's first step does not end until the second has taken all of its own."""

        def reset(self, task_id, **task):
            self.name, self.steps = task_id, 0
            return super().reset(**task)

        def step(self, action):
            self.steps += 1
            (tmp_path / f"{self.name}-{self.steps}").touch()
            while self.name == "task-0" and not (tmp_path / "task-1-4").exists():
                time.sleep(0.01)
            return super().step("go right")

    played = play(Waiting, corridor_tasks([9, 9]), 2, timeout=20, policy=policy)
    assert not played.dropped and [len(episode.steps) for episode in played.episodes] == [4, 4]


@cache
def played_in_step(trouble, workers):
    return play(Treacherous, troubled_tasks(None, trouble, None, None), workers, repeats=2, overlap=False).episodes


@pytest.mark.parametrize(("workers", "overlap"), [(0, None), (2, None), (2, True), (2, False)])
def test_episodes_are_the_same_at_any_pace(workers, overlap):
    trouble, policy = "die" if workers else "raise", Countdown()
    tasks = troubled_tasks(None, trouble, None, None)
    played = play(Treacherous, tasks, workers, repeats=2, policy=policy, overlap=overlap)
    assert played.episodes == played_in_step(trouble, min(workers, 1))
    assert len(played.episodes) == 6 and policy.most_at_once > 1
