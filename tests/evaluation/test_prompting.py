"""The baselines, mostly with an endpoint whose replies the tests decide."""

import pytest

from tests.stand_in_endpoint import KEY
from tests.worlds import Corridor, corridor_tasks
from trl_agents import load_rollouts
from trl_agents.cli import main
from trl_agents.evaluation import Endpoint, Evaluation, evaluate


def play(stub, folder, lengths=(4,), **options):
    return evaluate(Endpoint("m", stub.url, max_retries=0), Corridor, corridor_tasks(lengths), folder, **options)


def prompts(stub):
    return ["\n".join(message["content"] for message in body["messages"]) for _, body, _ in stub.seen]


def test_plain_asks_for_no_reasoning_and_misses_none(stub, tmp_path):
    stub.reply = lambda _: "<action>Go right.</action>"
    (result,) = play(stub, tmp_path, prompting="plain").results
    assert (result.success, result.malformed_steps) == (True, 0) and "<think>" not in "".join(prompts(stub))


@pytest.mark.parametrize(("prompting", "thoughts", "observations"), [("default", 0, 2), ("react", 3, 3)])
def test_only_react_reads_its_thoughts_and_the_whole_episode(stub, tmp_path, prompting, thoughts, observations):
    stub.reply = lambda _: f"<think>idea {len(stub.seen)}</think><action>go right</action>"
    assert play(stub, tmp_path, prompting=prompting).success.value == 1
    last = prompts(stub)[-1]
    assert (last.count("Your thought: idea"), last.count("Earlier observation")) == (thoughts, observations)
    assert ("room 1\nYour thought: idea 2\nYour action: go right" in last) == bool(thoughts)


def test_reflexion_tries_a_failed_task_again_with_its_notes(stub, tmp_path):
    def reply(body):
        system, user = (message["content"] for message in body["messages"])
        if "did not solve it" in system:
            return "<think>Hm.</think> Turn right."
        knows = "walk 1 rooms" in user or ("walk 2 rooms" in user and "- Turn right." in system)
        return f"<think>.</think><action>{'go right' if knows else 'go'}</action>"

    stub.reply = reply
    result = play(stub, tmp_path, (1, 2, 3), prompting="reflexion", max_episode_steps=3)
    assert [(one.success, one.attempts) for one in result.results] == [(True, 1), (True, 2), (False, 3)]
    assert "Success at the first was 33.3" in str(result) and prompts(stub)[-1].count("- Turn right.") == 2
    notes = [(row["attempt"], row["reflection"]) for row in load_rollouts(tmp_path) if row["step"] == 0]
    assert notes == [(0, None), (0, "Turn right."), (1, None), (0, "Turn right."), (1, "Turn right."), (2, None)]


def test_a_local_model_reflects_within_the_prompt_limit(saved_model, tmp_path):
    limits = dict(max_episode_steps=5, max_completion_length=5, max_prompt_length=430)
    evaluate(saved_model, Corridor, corridor_tasks([1]), tmp_path, prompting="reflexion", attempts=2, **limits)
    first, *_, last = load_rollouts(tmp_path)
    assert first["reflection"] and f"- {first['reflection']}" in last["prompt"]
    assert last["prompt"].count("Earlier observation") < 4


def test_a_lost_request_stops_the_evaluation_and_costs_no_task(stub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corridor_tasks([1, 1, 1]).to_json("tasks.jsonl")
    stub.reply, stub.script = lambda _: "<think>.</think><action>go right</action>", [200, 400]
    flags = (
        f"eval tests.worlds:Corridor --tasks tasks.jsonl --model_name_or_path m --base_url {stub.url} --batch_size 1"
    )
    flags = [*flags.split(), "--request_options", '{"max_tokens": null, "top_p": 0.5}']
    with pytest.raises(SystemExit, match=r"the endpoint failed.*Run it again"):
        main(flags)
    main(flags)
    (folder,) = tmp_path.glob("outputs/eval/*")
    assert (Evaluation.load(folder).success.value, len(stub.seen)) == (1, 4)
    lost, again = (body for _, body, _ in stub.seen[1:3])
    assert lost == again and again["top_p"] == 0.5
    assert again.keys() == {
        "model",
        "messages",
        "seed",
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "repetition_penalty",
    }
    assert not any(KEY.encode() in path.read_bytes() for path in folder.rglob("*.*"))


def test_a_prompt_that_the_endpoint_refuses_loses_its_oldest_history(stub, tmp_path):
    stub.reply, stub.script = lambda _: "<think>.</think><action>go right</action>", [200, 200, 200, 400]
    assert play(stub, tmp_path, prompting="react").success.value == 1
    assert [prompt.count("Earlier observation") for prompt in prompts(stub)] == [0, 1, 2, 3, 1]
    assert "Earlier observation: room 2" in prompts(stub)[-1]
