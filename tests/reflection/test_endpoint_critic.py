"""The real `openai` client, against a stub on loopback that can be made to fail."""

import logging
import pickle
import socket
import threading
import traceback

import pytest

from tests.reflection.examples import request
from tests.stand_in_endpoint import KEY
from tests.tiny import make_ricol_trainer
from trl_agents.reflection import EndpointCritic
from trl_agents.reflection.verdicts import naming


def requests(count):
    return [request(observation=f"room {i}") for i in range(count)]


def test_a_request_carries_the_model_the_key_and_the_options(stub):
    critic = EndpointCritic("judge", stub.url, max_new_tokens=9, request_options={"temperature": None, "seed": 3})
    assert critic(requests(1)) == [f"You sent Bearer [key].\n{naming('go')}"]
    ((authorization, body, _),) = stub.seen
    assert authorization == f"Bearer {KEY}" and "room 0" in body.pop("messages")[1]["content"]
    neutral = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
    assert body == {"model": "judge", "max_tokens": 9, "seed": 3} | neutral


def test_a_placeholder_key_is_not_cut_out_of_words(stub, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "o")
    assert EndpointCritic("judge", stub.url)(requests(1)) == [f"You sent Bearer o.\n{naming('go')}"]


def test_concurrency_is_used_and_bounded(stub):
    stub.barrier = threading.Barrier(3)
    assert all(EndpointCritic("judge", stub.url, max_concurrency=3)(requests(12)))
    assert stub.peak == 3


def test_overload_and_server_errors_are_retried_after_a_pause(stub):
    stub.script = [429, 503]
    assert all(EndpointCritic("judge", stub.url)(requests(1)))
    first, second, third = (when for *_, when in stub.seen)
    assert second - first > 0.3 and third - second > 0.6


@pytest.mark.parametrize(
    ("script", "cause"),
    [([500, 500], "500"), ([400], "400"), (["hang", "hang"], "Timeout"), (["nonsense"], "not a chat completion")],
)
def test_a_request_that_keeps_failing_costs_only_its_own_feedback(stub, script, cause):
    stub.script = list(script)
    critic = EndpointCritic("judge", stub.url, max_concurrency=1, max_retries=1, timeout=1)
    assert [text is None for text in critic(requests(2))] == [True, False]
    assert cause in critic.last_problem and KEY not in critic.last_problem


def test_a_dead_server_is_not_asked_every_question(stub):
    stub.otherwise = 503
    assert not any(EndpointCritic("judge", stub.url, max_concurrency=1, max_retries=0)(requests(100)))
    assert len(stub.seen) == 8


def test_a_wrong_key_stops_at_once_and_is_not_shown(stub):
    stub.otherwise = 401
    with pytest.raises(ValueError, match=r"401.*\$OPENAI_API_KEY") as caught:
        EndpointCritic("judge", stub.url)(requests(1))
    assert len(stub.seen) == 1 and KEY not in "".join(traceback.format_exception(caught.value))


def test_an_unreachable_endpoint_stops_training_with_the_cause(tmp_path):
    with socket.socket() as bound_but_not_listening:
        bound_but_not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_but_not_listening.getsockname()[1]}/v1"
        with pytest.raises(ValueError, match=r"did not answer a trial request.*Connection error"):
            make_ricol_trainer(tmp_path, EndpointCritic("judge", url, max_retries=0)).train()


def test_the_key_reaches_no_file_and_no_log(stub, tmp_path, caplog, capsys):
    stub.script = [200, 400]
    critic = EndpointCritic("judge", stub.url)
    with caplog.at_level(logging.INFO):
        make_ricol_trainer(tmp_path, critic, save_strategy="steps").train()
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert any(tmp_path.glob("checkpoint-*/README.md")) and len(files) > 8
    assert not any(KEY.encode() in content for content in [*files, pickle.dumps(critic)])
    assert KEY not in caplog.text + "".join(capsys.readouterr())
