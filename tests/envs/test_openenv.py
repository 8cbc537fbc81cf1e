import asyncio
import importlib
import socket
import threading
import time

import pytest

from tests.conftest import needs
from tests.envs.test_async import play, results
from tests.tiny import make_trainer, saved_rows
from tests.worlds import corridor_tasks, play_script
from trl_agents.envs import OpenEnvAdapter, check_environment

needs("openenv")


@pytest.fixture(scope="module")
def ladder():
    """Importing OpenEnv takes seconds, which every test process would spend while collecting."""
    return importlib.import_module("tests.envs.ladder")


@pytest.fixture(scope="module")
def address(ladder):
    import uvicorn
    from openenv.core.env_server import create_fastapi_app

    app = create_fastapi_app(ladder.LadderEnvironment, ladder.Climb, ladder.Ladder, max_concurrent_envs=16)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server, url = (
            uvicorn.Server(uvicorn.Config(app, log_level="error")),
            f"http://127.0.0.1:{listener.getsockname()[1]}",
        )
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.05)
        yield url
        server.should_exit = True
        thread.join()


@pytest.fixture
def client(address):
    from openenv.core import GenericEnvClient

    return lambda: OpenEnvAdapter(
        GenericEnvClient(address), to_action=lambda text: {"rungs": int(text)}, success_reward=1
    )


def test_an_environment_is_recognised_and_its_action_class_is_found(ladder):
    episode = play_script(ladder.LadderEnvironment, ["1", "many", "2"], length=3, goal="Climb.")
    assert [step.next_observation for step in episode.steps] == ["1", "1", "3"]
    assert (episode.goal, episode.steps[0].actions, episode.total_reward) == ("Climb.", ("1", "2"), 1)
    assert play_script(ladder.LadderEnvironment, ["2"], length=1).total_reward == 0


def test_a_server_gives_the_same_episode_even_where_a_loop_is_running(client, ladder):
    async def as_in_a_notebook():
        return play_script(client, ["1", "many", "2"], length=3)

    def in_process():
        return OpenEnvAdapter(ladder.LadderEnvironment(), success_reward=1)

    assert asyncio.run(as_in_a_notebook()) == play_script(in_process, ["1", "many", "2"], length=3)


def test_a_trainer_plays_its_episodes_as_sessions_of_one_server(client, tmp_path):
    make_trainer(tmp_path, dict(environment_factory=client, train_dataset=corridor_tasks([2, 3]))).train()
    assert set(saved_rows(tmp_path)["ending"]) == {"success", "failure"}


@pytest.mark.parametrize("synchronous", [False, True])
def test_the_sessions_of_a_server_step_at_the_same_time(address, ladder, monkeypatch, synchronous):
    from openenv.core import GenericEnvClient

    barrier = threading.Barrier(2, timeout=20)
    step = ladder.LadderEnvironment.step

    def step_together(self, action, timeout_s=None):
        barrier.wait()
        return step(self, action)

    def factory():
        client = GenericEnvClient(address)
        return OpenEnvAdapter(client.sync() if synchronous else client, to_action=lambda _: {"rungs": 1}, goal="1")

    monkeypatch.setattr(ladder.LadderEnvironment, "step", step_together)
    assert results(play(factory, ["1", "1"])) == ["1", "1"]


def test_a_refused_connection_is_reported_without_the_password():
    from openenv.core import GenericEnvClient

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"http://me:MADE-UP@127.0.0.1:{unused.getsockname()[1]}"
        report = str(check_environment(lambda: OpenEnvAdapter(GenericEnvClient(address), to_action=dict)))
    assert "Failed to connect to ws://***@127.0.0.1" in report
    assert "MADE-UP" not in report


def test_a_client_without_an_action_class_says_what_to_pass():
    from openenv.core import GenericEnvClient

    with pytest.raises(ValueError, match="to_action="):
        OpenEnvAdapter(GenericEnvClient("http://127.0.0.1:9"))


def test_asynchronous_methods_and_postponed_annotations_are_understood(ladder):
    assert play_script(ladder.Parrot, ["four"]).steps[0].next_observation == "4"
