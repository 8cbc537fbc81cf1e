"""Served models that fail, stall, refuse or sample in their own way."""

import pytest

from tests.tiny import make_ricol_trainer
from tests.worlds import Corridor, corridor_tasks
from trl_agents.evaluation import Endpoint, evaluate
from trl_agents.reflection import EndpointCritic

WINNING = "<think>On.</think><action>go right</action>"


def served(stub, folder, reply=WINNING, **options):
    stub.reply = lambda _: reply
    endpoint = Endpoint("served", stub.url, **{"max_retries": 0} | options)
    return evaluate(endpoint, Corridor, corridor_tasks([2]), folder, max_episode_steps=2)


@pytest.mark.parametrize("reason", ["error", "abort"])
def test_a_servers_failure_is_not_the_agents(stub, tmp_path, reason):
    with pytest.raises(ConnectionError, match=reason):
        served(stub, tmp_path, {"content": None, "finish_reason": reason})
    assert served(stub, tmp_path).success.value == 1


def test_the_timeout_covers_the_whole_reply_and_each_try_has_its_own(stub, tmp_path):
    stub.script = ["drip", "drip"]
    with pytest.raises(ConnectionError, match="no whole reply within the `timeout`"):
        served(stub, tmp_path, timeout=0.5)
    assert served(stub, tmp_path, timeout=0.5, max_retries=1).success.value == 1


def test_a_servers_own_sampling_defaults_are_turned_off(stub, tmp_path):
    served(stub, tmp_path)
    assert [stub.seen[0][1][name] for name in ("top_p", "top_k", "min_p", "repetition_penalty")] == [1, -1, 0, 1]


@pytest.mark.parametrize("as_fastapi", [False, True])
def test_fields_that_a_hosted_model_refuses_are_left_out_from_then_on(stub, tmp_path, caplog, as_fastapi):
    if as_fastapi:
        stub.refusal = lambda reason: (422, {"detail": reason})
    stub.unknown = {"max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
    assert served(stub, tmp_path).success.value == 1
    assert [set(body) for _, body, _ in stub.seen[-2:]] == [{"model", "messages", "seed", "max_completion_tokens"}] * 2
    assert "does not take `temperature`" in caplog.text
    with pytest.raises(ConnectionError, match="Unsupported parameter: 'temperature'"):
        served(stub, tmp_path / "insisting", request_options={"temperature": 0.5})


@pytest.mark.parametrize(
    ("reply", "warning"),
    [
        ({"content": "<think>So", "finish_reason": "length"}, "cut off"),
        ({"content": None, "refusal": "No."}, "refused"),
    ],
)
def test_replies_that_are_cut_off_or_refused_are_told_of_once(stub, tmp_path, caplog, reply, warning):
    assert served(stub, tmp_path, reply).success.value == 0 and caplog.text.count(warning) == 1


def test_a_critic_is_tried_before_the_first_rollout(stub, tmp_path):
    stub.otherwise = 500
    trainer = make_ricol_trainer(
        tmp_path, EndpointCritic("judge", stub.url, max_retries=0), {"environment_factory": dict}
    )
    with pytest.raises(ValueError, match="did not answer a trial request"):
        trainer.train()
    assert len(stub.seen) == 1
