"""Async tools and environments share one event loop, and the calls of different episodes overlap."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest

from tests.worlds import play_script
from trl_agents import TimeStep
from trl_agents.envs import ToolAdapter, slow_calls
from trl_agents.envs.adapters import calls
from trl_agents.envs.adapters.awaiting import Awaiter, schedule
from trl_agents.envs.mix import as_source
from trl_agents.envs.runner import Reset
from trl_agents.episodes import Decision
from trl_agents.policy.protocol import StreamingPolicy
from trl_agents.rollout.loop import EpisodeLoop, assign_tasks
from trl_agents.rollout.pool import LocalPool
from trl_agents.rollout.worker_pool import make_pool


class OneAfterAnother(StreamingPolicy):
    """Ends one reply at a time, as a model does whose replies differ in length. Each is the task's prompt."""

    def __init__(self):
        self.replies = {}

    def add(self, key, situation, seed):
        self.replies[key] = Decision(situation.goal)

    def advance(self):
        key = min(self.replies)
        return {key: self.replies.pop(key)}


def all_at_once(situations, seeds):
    return [Decision(situation.goal) for situation in situations]


def play(factory, actions, workers=0, timeout=None, policy=all_at_once):
    """An episode of one step for each action."""
    tasks = [{"task_id": f"task-{number}", "prompt": action} for number, action in enumerate(actions)]
    with closing(make_pool(as_source(factory), workers, timeout)) as pool:
        loop = EpisodeLoop(pool, 1, 0, max_dropped_rate=1.0)
        return loop.play(assign_tasks(tasks, range(len(tasks)), 1, seed=0), policy)


def results(played):
    return [episode.steps[0].next_observation for episode in played.episodes]


def meeting_place(count):
    """Return a function that returns once `count` calls with the same name are in progress."""
    barriers = {}

    async def meet(name: str) -> str:
        await asyncio.wait_for(barriers.setdefault(name, asyncio.Barrier(count)).wait(), 20)
        return "met"

    return meet


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("policy", [all_at_once, OneAfterAnother()], ids=["batches", "stream"])
def test_every_kind_of_async_call_overlaps_with_those_of_other_episodes(workers, policy):
    meet = meeting_place(3)

    class Meeting:
        async def reset(self, **_):
            await meet("reset")

        async def visit(self):
            return await meet("tool")

        async def get_reward(self):
            return float(await meet("reward") == "met")

    played = play(Meeting, ["visit()"] * 3, workers, policy=policy)
    assert results(played) == ["met"] * 3
    assert [episode.total_reward for episode in played.episodes] == [1] * 3


def test_an_environment_with_a_step_method_may_be_async():
    meet = meeting_place(2)
    closed = []

    class Meeting:
        async def reset(self, prompt, **_):
            return TimeStep(await meet("reset"), goal=prompt)

        async def step(self, action):
            return TimeStep(await meet("step"))

        async def close(self):
            closed.append(await meet("close"))

    assert results(play(Meeting, ["go"] * 2)) == closed == ["met"] * 2


def test_tools_and_judges_have_one_loop_across_pools_and_beside_a_notebooks():
    loops = []

    async def note() -> None:
        loops.append(asyncio.get_running_loop())

    async def as_in_a_notebook():
        play([note], ["note()"])

    play([note], ["note()"] * 2)
    Awaiter()(note())
    asyncio.run(as_in_a_notebook())
    assert len(loops) == 4
    assert len(set(loops)) == 1


def test_plain_tools_stay_on_the_calling_thread_and_the_calls_of_an_action_keep_their_order():
    async def pause() -> str:
        await asyncio.sleep(0.01)
        return "paused"

    def thread() -> int:
        return threading.get_ident()

    assert results(play([pause, thread], ["[pause(), thread()]"] * 2)) == [f'["paused", "{thread()}"]'] * 2


def test_the_speed_of_a_call_does_not_change_the_policys_batches():
    async def pause(seconds: float) -> None:
        await asyncio.sleep(seconds)

    sizes = []

    def policy(situations, seeds):
        sizes.append(len(situations))
        return all_at_once(situations, seeds)

    tasks = [{"prompt": "pause(0.15)"}, {"prompt": "pause(0)"}]
    with closing(make_pool(as_source([pause]))) as pool:
        EpisodeLoop(pool, 2, 0).play(assign_tasks(tasks, range(2), 1, seed=0), policy)
    assert sizes == [2, 2]


def test_an_async_tool_that_exits_costs_only_its_episode():
    async def leave(code: int) -> str:
        return sys.exit(code) if code else "stayed"

    played = play([leave], ["leave(3)", "leave(0)"])
    assert results(played) == ["stayed"]
    assert played.dropped[0].fault.summary == "raised SystemExit: 3"


def test_a_subclass_of_an_adapter_keeps_its_own_step():
    async def echo(text: str) -> str:
        return text

    class Loud(ToolAdapter):
        def step(self, action):
            return super().step(action.replace("hi", "HI"))

    assert play_script(lambda: Loud([echo]), ["echo('hi')"], limit=1, prompt="Go.").steps[0].next_observation == "HI"


@pytest.mark.parametrize(
    "trouble", ["hang", "block", *(pytest.param(one, marks=pytest.mark.slow) for one in ("die", "hang_plainly"))]
)
def test_a_worker_drops_the_episode_that_failed_and_not_those_beside_it(trouble):
    async def calm() -> str:
        await asyncio.sleep(0.05)
        return "calm"

    async def hang():
        await asyncio.Event().wait()

    async def block():
        time.sleep(600)

    async def die():
        os._exit(7)

    def hang_plainly():
        time.sleep(600)

    def factory():
        # Parsing the tools' schemas would import transformers in each new worker.
        sys.modules["trl_agents.envs.protocol"].schema_of = lambda tool: {}
        return [calm, hang, block, die, hang_plainly]

    played = play(factory, ["calm()", f"{trouble}()", "calm()"], workers=1, timeout=1)
    assert results(played) == ["calm"] * 2
    assert [drop.task_id for drop in played.dropped] == ["task-1"]
    assert trouble in played.dropped[0].fault.details or trouble == "die"


def test_a_time_limit_does_not_count_imports(tmp_path, monkeypatch):
    (tmp_path / "heavy_library.py").write_text("import time\ntime.sleep(1.5)\n")
    monkeypatch.syspath_prepend(tmp_path)

    def count() -> int:
        import heavy_library  # noqa: F401

        return 40

    assert results(play([count], ["count()"], workers=1, timeout=0.5)) == ["40"]


@pytest.mark.parametrize(("workers", "tool"), [(0, "plain"), (0, "awaited"), (1, "awaited")])
def test_a_call_that_hangs_is_named_with_its_task(tmp_path, monkeypatch, caplog, workers, tool):
    """The tool hangs until it has been warned of."""
    warned = tmp_path / "warned"
    monkeypatch.setattr(slow_calls, "FIRST_WARNING_SECONDS", slow_calls.FIRST_WARNING_SECONDS)

    def plain():
        for _ in range(2000):
            if not warned.exists():
                time.sleep(0.01)

    async def awaited():
        await asyncio.to_thread(plain)

    async def quick():
        pass

    def factory():
        slow_calls.FIRST_WARNING_SECONDS = 0.3
        return [plain, awaited, quick]

    handler = logging.Handler()
    handler.emit = lambda record: warned.touch()
    monkeypatch.setattr(slow_calls.logger, "handlers", [handler])
    play(factory, ["quick()", f"{tool}()"], workers)
    assert f"Still waiting for the tool `{tool}` on task 'task-1'" in caplog.text
    assert "quick" not in caplog.text


HANGING = """
import asyncio, signal, time
from contextlib import closing
from trl_agents.envs.runner import Reset
from trl_agents.rollout.pool import LocalPool

class Stuck:
    async def reset(self):
        print("hanging", flush=True)
        {hang}

    def step(self, action): ...

    async def close(self):
        print("closed", flush=True)

signal.signal(signal.SIGTERM, signal.default_int_handler)
with closing(LocalPool(Stuck)) as pool:
    pool.send({{0: Reset({{}}, "")}})
    pool.receive(600)
"""


@pytest.mark.parametrize(
    ("hang", "rest"),
    [
        ("await asyncio.sleep(600)", "closed\n"),
        ("await asyncio.to_thread(time.sleep, 600)", "closed\n"),
        ("time.sleep(600)", ""),
    ],
)
def test_a_signal_ends_a_process_whose_async_call_hangs(hang, rest):
    program = HANGING.format(hang=hang)
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        try:
            assert process.stdout.readline() == "hanging\n"
            process.send_signal(signal.SIGTERM)
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert output == rest
    assert "KeyboardInterrupt" in errors


def test_an_interrupt_just_as_an_async_call_starts_does_not_make_close_wait_for_it(monkeypatch):
    release = threading.Event()
    events = []

    class Blocking:
        async def reset(self):
            release.wait(20)
            events.append("returned")

        def step(self, action): ...

        async def close(self): ...

    def schedule_and_interrupt(awaitable):
        monkeypatch.setattr(calls, "schedule", schedule)
        schedule(awaitable)
        raise KeyboardInterrupt

    monkeypatch.setattr(calls, "schedule", schedule_and_interrupt)
    monkeypatch.setattr("trl_agents.rollout.pool._CLOSING_SECONDS", 0.1)
    with pytest.raises(KeyboardInterrupt), closing(LocalPool(Blocking)) as pool:
        pool.send({0: Reset({}, "")})
        pool.receive(600)
    events.append("pool closed")
    release.set()
    assert events[0] == "pool closed"
