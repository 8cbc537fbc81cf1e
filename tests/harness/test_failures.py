"""Agents that go wrong cost their episode, are named, and leave nothing behind."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time

import numpy as np
import openai
import psutil
import pytest

from tests.harness.playing import asking, episode_of, harness_threads, play_agent
from trl_agents import EnvironmentFailure
from trl_agents.envs import Harness, check_environment
from trl_agents.rollout import worker_pool

BAD_AND_GOOD = [{"task_id": "bad", "is_bad": True}, {"task_id": "good", "is_bad": False}]
# The standard library's client starts in a tenth of the time.
CALLING = """
import json, os, subprocess, sys, time, urllib.request
task = json.load(sys.stdin)
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/responses", b'{"input": "Go."}', headers)
reply = json.load(urllib.request.urlopen(request))["output"][0]["content"][0]["text"]
"""


def command(rest):
    return [sys.executable, "-c", CALLING + rest]


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return (
            psutil.Process(pid).status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([psutil.Process(pid)], 2)[1]
        )
    return True


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert not harness_threads()
    assert set(psutil.Process().children(recursive=True)) <= before


def crash(api_key):
    raise RuntimeError(f"Lost with {api_key}")


def spin(api_key):
    while True:
        with contextlib.suppress(Exception):
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("misbehave", "named"),
    [
        (crash, "raised RuntimeError: Lost with [key]"),
        (lambda _: sys.exit(3), "raised SystemExit: 3"),
        (lambda _: float("nan"), "returned nan"),
        (spin, "neither called the model nor ended within 1 s"),
    ],
)
def test_an_agent_that_crashes_or_hangs_costs_its_episode(monkeypatch, caplog, misbehave, named):
    monkeypatch.setattr(worker_pool, "DEFAULT_TIMEOUT", 1)

    def clerk(base_url, api_key, is_bad):
        asking(base_url, api_key)("Go.")
        return misbehave(api_key) if is_bad else 1

    played = play_agent(clerk, tasks=BAD_AND_GOOD)
    assert [episode.task_id for episode in played.episodes] == ["good"]
    assert f"on task 'bad', after 1 steps, the agent `clerk` {named}" in caplog.text
    assert "sk-" not in caplog.text


def test_an_async_agent_that_hangs_is_cancelled_and_cleans_up(monkeypatch):
    monkeypatch.setattr(worker_pool, "DEFAULT_TIMEOUT", 1)
    cleaned = []

    async def agent(base_url, api_key, is_bad):
        try:
            await asyncio.to_thread(asking(base_url, api_key), "Go.")
            await asyncio.sleep(1000 * is_bad)
        finally:
            await asyncio.sleep(0.05)
            cleaned.append(is_bad)
        return 1

    assert [drop.task_id for drop in play_agent(agent, tasks=BAD_AND_GOOD).dropped] == ["bad"]
    assert cleaned == [False, True]


def test_a_thread_that_cannot_be_freed_is_named_and_ends_when_it_can(caplog):
    released = threading.Event()
    went_on = []

    def agent(base_url, api_key, is_bad):
        asking(base_url, api_key)("Go.")
        if is_bad:
            released.wait()
            went_on.append(True)
        return 1

    assert len(play_agent(agent, tasks=BAD_AND_GOOD, timeout=1).dropped) == 1
    assert "cannot be sent to a worker process" in caplog.text and "is in a blocking call" in caplog.text
    released.set()
    for thread in threading.enumerate():
        if thread.name == "trl_agents agent":
            thread.join(10)
    assert not went_on


def test_with_a_time_limit_each_episode_has_a_process_that_is_killed_with_its_children(tmp_path):
    def agent(base_url, api_key, task_id):
        child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        (tmp_path / task_id).write_text(f"{os.getpid()} {child.pid}")
        openai.OpenAI(base_url=base_url, api_key=api_key).responses.create(model="m", input="Go.")
        if task_id == "dies":
            child.kill()
            os._exit(1)
        time.sleep(1000 * (task_id == "hangs"))
        return True

    played = play_agent(agent, tasks=[{"task_id": name} for name in ("hangs", "dies", "good")], timeout=3)
    assert [(episode.task_id, episode.success) for episode in played.episodes] == [("good", True)]
    assert {drop.task_id: drop.fault.summary[:7] for drop in played.dropped} == {"hangs": "neither", "dies": "ended i"}
    pids = [int(pid) for path in tmp_path.iterdir() for pid in path.read_text().split()]
    assert len(set(pids)) == 6 and all(map(is_gone, pids))


def test_an_agent_that_never_calls_is_told_how_to():
    with pytest.raises(EnvironmentFailure, match="`<lambda>` made no call to the model"):
        play_agent(lambda base_url, api_key: 1.0)


@pytest.mark.parametrize(("on_error", "reward"), [("raises", 0), ("returns", 0.5), ("goes on", 0)])
def test_at_the_step_limit_the_agent_is_stopped_and_its_calls_are_kept(caplog, on_error, reward):
    def agent(base_url, api_key):
        ask = asking(base_url, api_key, max_retries=5)
        for number in range(10**6):
            try:
                ask(f"Call {number}.")
            except openai.APIError:
                if on_error == "raises":
                    raise
                if on_error == "returns":
                    return 0.5

    episode = episode_of(agent, max_episode_steps=3)
    assert episode.observations == ["Call 0.", "Call 1.", "Call 2.", "Call 3."]
    assert (episode.ending, episode.steps[-1].truncated, episode.total_reward) == ("step_limit", True, reward)
    assert "the agent `agent` was cut off at the step limit of 3 calls" in caplog.text


def test_an_agent_that_does_not_compact_is_cut_off_and_one_that_gives_up_on_the_model_has_failed():
    class MaxTurnsExceeded(Exception):
        pass

    def agent(base_url, api_key, is_bad):
        ask = asking(base_url, api_key)
        ask("Go.")
        if is_bad:
            raise MaxTurnsExceeded
        ask("word " * 100)

    episodes = play_agent(agent, tasks=BAD_AND_GOOD, max_prompt_length=300).episodes
    assert [(one.ending, one.total_reward, one.reward_known) for one in episodes] == [
        ("failure", 0, True),
        ("truncated", 0, True),
    ]


@pytest.mark.parametrize(
    ("value", "reward", "success"),
    [
        (0.5, 0.5, None),
        (np.float32(2), 2, None),
        (np.True_, 1, True),
        (False, 0, False),
        ({"reward": -1, "success": True}, -1, True),
        (None, None, None),
    ],
)
def test_what_an_agent_may_return(value, reward, success):
    episode = episode_of(lambda url, key: asking(url, key)("Go.") and value)
    assert (episode.total_reward if episode.reward_known else None, episode.success) == (reward, success)


@pytest.mark.parametrize(
    ("agent", "problem"),
    [
        (lambda base_url, api_key: asking(base_url, api_key)("Go."), "returned a text. Return its reward"),
        (lambda base_url, api_key: {"result": 1}, "returned the dict"),
        (lambda base_url, api_key, question: 1, "missing a required argument: 'question'"),
        (["no-such-program"], "'no-such-program' cannot be run"),
        ({"one": lambda: Harness(print)}, "Pass the Harness itself"),
    ],
)
def test_a_mistake_in_the_program_stops_the_run(agent, problem):
    with pytest.raises(ValueError, match=problem):
        play_agent(agent, tasks=[{"environment": "one"}])


def test_a_harness_is_no_stepped_environment_and_takes_no_shell_line():
    assert "runs its own loop" in str(check_environment(Harness(print)))
    with pytest.raises(TypeError, match="a command as a list"):
        Harness("python agent.py")
    with pytest.raises(TypeError, match="Wrap it"):
        check_environment(lambda base_url, api_key: 1)


def test_a_command_gets_its_task_and_leaves_no_process(tmp_path, caplog):
    rest = f"""
open({str(tmp_path)!r} + "/" + task["task_id"], "w").write(str(subprocess.Popen(["sleep", "1000"]).pid))
if task["task_id"] == "crashes":
    sys.exit("Lost with " + os.environ["OPENAI_API_KEY"])
time.sleep(1000 * (task["task_id"] == "hangs"))
print("Some output.")
print(json.dumps({{"reward": len(task["word"]), "success": reply == "Fine."}}))
"""
    tasks = [{"task_id": name, "word": "žluť"} for name in ("good", "crashes", "hangs")]
    played = play_agent(command(rest), tasks=tasks, timeout=2)
    assert [(one.task_id, one.total_reward, one.success) for one in played.episodes] == [("good", 4, True)]
    assert "ended with exit code 1\nLost with [key]" in caplog.text and "neither called" in caplog.text
    assert [is_gone(int(path.read_text())) for path in tmp_path.iterdir()] == [True] * 3


@pytest.mark.parametrize("answer", ["42", '{"reward": 42}', '{"success": "yes"}'])
def test_a_model_cannot_pay_itself_through_a_command_that_prints_its_answer(answer):
    def judge(completions):
        return [len(completion[-1]["content"]) / 100 for completion in completions]

    episode = episode_of(command("print(reply)"), lambda *_: answer, reward_funcs=judge)
    assert episode.total_reward == len(answer) / 100
    assert not episode_of(command("print(reply)"), lambda *_: answer).reward_known


def test_reward_functions_get_the_answer_that_the_agent_returns_and_not_its_guardrails_reply():
    def agent(base_url, api_key):
        ask = asking(base_url, api_key)
        answer = ask("Nails?")
        ask(f"Is {answer} safe?")
        return answer

    def judge(completions):
        return [float(completion[-1]["content"] == "40") for completion in completions]

    episode = episode_of(agent, lambda prompt, _: "Yes." if "safe" in prompt else "40", reward_funcs=judge)
    assert (episode.total_reward, episode.final_answer) == (1, "40")


def test_where_rewards_are_costs_running_into_the_step_limit_does_not_pay():
    def agent(base_url, api_key, is_bad):
        for _ in range(1 + is_bad):
            asking(base_url, api_key)("Go.")
        return -0.5

    episodes = play_agent(agent, tasks=BAD_AND_GOOD, max_episode_steps=1).episodes
    assert [episode.total_reward for episode in episodes] == [-0.5, -0.5]


def test_a_key_in_a_global_is_refused_since_it_would_mix_up_episodes(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unset")

    def agent(base_url, api_key):
        os.environ["OPENAI_API_KEY"] = api_key
        return bool(asking(base_url, None)("Go."))

    assert episode_of(agent).success
    with pytest.raises(ValueError, match="stores its `api_key` globally"):
        play_agent(agent, times=3)


def test_an_event_loop_that_the_agent_leaves_open_is_closed_with_its_threads():
    left = []

    def agent(base_url, api_key):
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        left.extend([loop, loop.run_until_complete(asyncio.to_thread(threading.current_thread))])
        return bool(asking(base_url, api_key)("Go."))

    episode_of(agent)
    assert left[0].is_closed() and not left[1].is_alive()


def test_a_command_without_reward_functions_may_print_a_number():
    assert episode_of(command("print(0.25)")).total_reward == 0.25


def test_an_interruption_ends_all_agents():
    def interrupt(prompt, seed):
        raise KeyboardInterrupt

    def stubborn(base_url, api_key):
        with contextlib.suppress(openai.AuthenticationError):
            asking(base_url, api_key)("Go.")
        spin(api_key)

    harnesses = {"function": Harness(stubborn), "command": Harness([sys.executable, "-c", "while True: pass"])}
    with pytest.raises(KeyboardInterrupt):
        play_agent(harnesses, interrupt, [{"environment": name} for name in harnesses], times=2)
