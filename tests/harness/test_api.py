"""The server, as the `openai` package sees it."""

import json
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.chats import shipped_tokenizer
from tests.harness.playing import CHAT_TOOLS, QWEN, STOCK, asking, client_of, episode_of, play_agent, said, tagged
from tests.tiny import tiny_tokenizer
from trl_agents.envs import Harness
from trl_agents.rollout.harness import server

ASKED = [said("Nails?", "user")]
RESPONSE_TOOLS = [{"type": "function", "strict": False, **STOCK}]
QWEN3 = shipped_tokenizer("qwen3")


def thinks_and_calls(prompt, seed):
    return f"<think>Hm.</think>One moment.\n{tagged('stock', item='nails')}\n{tagged('stock', item='glue')}"


def post(base_url, api_key, path, **options):
    return httpx.post(f"{base_url}/{path}", headers={"authorization": f"Bearer {api_key}"}, **options)


def events_in(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def test_replies_and_their_streams_are_valid_in_the_types_of_the_openai_package():
    def agent(base_url, api_key):
        chat = dict(model="m", messages=ASKED, tools=CHAT_TOOLS)
        ChatCompletion.model_validate(post(base_url, api_key, "chat/completions", json=chat).json())
        chunks = events_in(post(base_url, api_key, "chat/completions", json=chat | {"stream": True}))
        assert [ChatCompletionChunk.model_validate(one) for one in chunks][-1].choices[0].finish_reason == "tool_calls"
        request = dict(model="m", input="Nails?", tools=RESPONSE_TOOLS)
        Response.model_validate(post(base_url, api_key, "responses", json=request).json())
        events = events_in(post(base_url, api_key, "responses", json=request | {"stream": True}))
        events = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        return True

    assert len(episode_of(agent, thinks_and_calls, tokenizer=QWEN3).steps) == 4


def test_the_clients_stream_helpers_put_the_whole_reply_together():
    def agent(base_url, api_key):
        client = client_of(base_url, api_key)
        tools = [{"type": "function", "function": STOCK | {"strict": True}}]
        usage = {"include_usage": True}
        with client.chat.completions.stream(model="m", messages=ASKED, tools=tools, stream_options=usage) as stream:
            completion = stream.get_final_completion()
        message = completion.choices[0].message
        assert (message.content, message.reasoning_content.strip()) == ("One moment.", "Hm.")
        assert [json.loads(call.function.arguments)["item"] for call in message.tool_calls] == ["nails", "glue"]
        with client.responses.stream(model="m", input="Nails?", tools=RESPONSE_TOOLS) as stream:
            response = stream.get_final_response()
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert response.output_text == "One moment."
        return {"reward": completion.usage.prompt_tokens, "score": completion.usage.completion_tokens}

    episode = episode_of(agent, thinks_and_calls, tokenizer=QWEN3)
    query = episode.steps[0].decision.response.query
    assert (episode.total_reward, episode.score) == (len(query.prompt), len(query.replies[0]))


@pytest.mark.parametrize("tokenizer", [QWEN, tiny_tokenizer()], ids=["own format", "tags"])
def test_both_apis_give_the_same_prompts_and_steps(tokenizer):
    def by_chat(base_url, api_key):
        client = client_of(base_url, api_key)
        messages = [said("Be brief.", "developer"), *ASKED]
        reply = client.chat.completions.create(model="m", messages=messages, tools=CHAT_TOOLS).choices[0].message
        messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "40"}]
        client.chat.completions.create(model="m", messages=messages, tools=CHAT_TOOLS)
        return 1

    def by_responses(base_url, api_key):
        client = client_of(base_url, api_key)
        request = dict(model="m", instructions="Be brief.", tools=[{"type": "function", **STOCK}])
        (call,) = client.responses.create(input="Nails?", **request).output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "40"}
        client.responses.create(input=[*ASKED, call, result], **request)
        return 1

    def write(prompt, seed):
        return "Forty." if "<tool_response>" in prompt else tagged("stock", item="nails")

    first, second = (episode_of(agent, write, tokenizer=tokenizer) for agent in (by_chat, by_responses))
    assert [step.decision.response for step in first.steps] == [step.decision.response for step in second.steps]
    assert first.observations == second.observations == ["Nails?", "40", ""]
    assert (first.goal, first.rules, first.final_answer) == ("Nails?", "Be brief.", "Forty.")
    for step in first.steps:
        assert tokenizer.decode(step.decision.response.query.prompt) == step.decision.prompt


@pytest.mark.parametrize(
    ("fields", "content", "reason", "trained"),
    [
        ({"max_tokens": 3}, "one", "length", "one"),
        ({"max_completion_tokens": 5, "max_tokens": 9}, "one t", "length", "one t"),
        ({"stop": "two"}, "one ", "stop", "one two"),
        ({"stop": ["three", " tw"], "temperature": 0, "top_p": 0.1}, "one", "stop", "one tw"),
        ({"max_tokens": 500}, "one two three", "stop", "one two three<|im_end|>"),
    ],
)
def test_a_reply_ends_where_the_agent_asks_and_no_more_is_trained(fields, content, reason, trained):
    def agent(base_url, api_key):
        (choice,) = client_of(base_url, api_key).chat.completions.create(model="m", messages=ASKED, **fields).choices
        assert (choice.message.content, choice.finish_reason) == (content, reason)
        return 1

    (step,) = episode_of(agent, lambda *_: "one two three").steps
    response = step.decision.response
    assert QWEN.decode(response.query.replies[0]) == trained
    assert len(response.logps) == len(response.query.replies[0]) and step.decision.well_formed


def test_a_broken_call_comes_back_as_text_and_is_penalised():
    def agent(base_url, api_key):
        return asking(base_url, api_key)("Nails?", tools=CHAT_TOOLS) == "<tool_call>{"

    episode = episode_of(agent, lambda *_: "<tool_call>{")
    assert episode.success and not episode.steps[0].decision.well_formed


@pytest.mark.parametrize("tokenizer", [QWEN, tiny_tokenizer()], ids=["own format", "tags"])
def test_tool_choice_is_honoured(tokenizer):
    tools = [*CHAT_TOOLS, {"type": "function", "function": STOCK | {"name": "price"}}]

    def write(prompt, seed):
        if prompt.endswith('"name": "'):
            return 'price", "arguments": {}}\n</tool_call>'
        return '"item": "x"}}\n</tool_call>' if prompt.endswith("{") else tagged("stock") + tagged("price")

    def agent(base_url, api_key):
        def called(**fields):
            client = client_of(base_url, api_key)
            message = (
                client.chat.completions.create(model="m", messages=ASKED, tools=tools, **fields).choices[0].message
            )
            return [call.function.name for call in message.tool_calls or ()]

        assert called(tool_choice="required") == ["price"]
        assert called(tool_choice={"type": "function", "function": {"name": "stock"}}) == ["stock"]
        assert called(tool_choice="none") == []
        assert called() == ["stock", "price"]
        assert called(parallel_tool_calls=False) == ["stock"]
        return 1

    required = episode_of(agent, write, tokenizer=tokenizer).steps[0].decision
    assert tokenizer.decode(required.response.query.replies[0]).startswith("price")
    assert required.completion.startswith("<tool_call>")


def test_what_cannot_be_honoured_is_refused_by_name_and_is_no_step(caplog):
    chat = dict(messages=ASKED)
    requests = [
        ("chat/completions", chat | {"n": 2}, "n"),
        ("chat/completions", chat | {"response_format": {"type": "json_object"}}, "response_format"),
        ("chat/completions", chat | {"logprobs": True}, "logprobs"),
        ("chat/completions", chat | {"max_tokens": 0}, "max_tokens"),
        ("chat/completions", chat | {"tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        ("chat/completions", chat | {"tools": [{"type": "function"}]}, "tools"),
        ("chat/completions", {"messages": [said("x", "narrator")]}, "messages"),
        ("chat/completions", {"messages": [7]}, "messages"),
        ("chat/completions", {}, "messages"),
        ("chat/completions", [], "body"),
        ("responses", {"input": "x", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"input": "x", "tools": [{"type": "web_search"}]}, "tools"),
        ("responses", {"input": "x", "text": {"format": {"type": "json_schema"}}}, "text.format"),
    ]

    def agent(base_url, api_key):
        for path, body, name in requests:
            response = post(base_url, api_key, path, json=body)
            assert (response.status_code, response.json()["error"]["param"]) == (400, name)
            assert f"`{name}`" in response.json()["error"]["message"]
        assert post(base_url, api_key, "responses", content=b"[" * 100_000).status_code == 400
        assert post(base_url, api_key, "embeddings", json={}).status_code == 404
        return asking(base_url, api_key)("Go.", n=1, response_format={"type": "text"}) == "Fine."

    episode = episode_of(agent)
    assert episode.success and len(episode.steps) == 1
    assert "made a request that was refused: `previous_response_id`" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_gets_the_apis_error_and_the_agent_can_compact(stream):
    def agent(base_url, api_key):
        ask = asking(base_url, api_key)
        with pytest.raises(openai.BadRequestError, match="maximum context length is 300") as raised:
            ask("word " * 100, stream=stream)
        assert raised.value.code == "context_length_exceeded"
        return ask("word") == "Fine."

    episode = episode_of(agent, max_prompt_length=300)
    assert episode.ending == "success" and episode.observations[:-1] == ["word"]


@pytest.mark.parametrize("template", ["qwen2_5", "gptoss", "gemma3"])
def test_a_system_message_in_the_middle_reaches_the_model_under_any_template(template):
    def agent(base_url, api_key):
        return bool(asking(base_url, api_key)("Go.", said("No."), said("Try again.", "system")))

    assert "Try again." in episode_of(agent, tokenizer=shipped_tokenizer(template)).steps[0].decision.prompt


def slowly(prompt, seed):
    time.sleep(0.5)
    return f"Reply {seed}"


def test_a_retry_after_a_time_out_is_no_second_step_but_a_revisit_is():
    def agent(base_url, api_key):
        first = asking(base_url, api_key, timeout=0.2, max_retries=9)("Same.")
        return first != asking(base_url, api_key)("Same.")

    episode = episode_of(agent, slowly, max_episode_steps=2)
    assert episode.ending == "success" and len(episode.steps) == 2


def test_a_call_that_the_agent_gave_up_is_no_step():
    def agent(base_url, api_key):
        with pytest.raises(openai.APITimeoutError):
            asking(base_url, api_key, timeout=0.1)("Never mind.")
        return bool(asking(base_url, api_key)("This one."))

    assert episode_of(agent, slowly).observations == ["This one.", ""]


@pytest.mark.parametrize("headers", [{"Idempotency-Key": "a"}, {"x-stainless-retry-count": "1"}])
def test_a_request_that_says_it_is_a_repeat_gets_the_same_reply(headers):
    def agent(base_url, api_key):
        ask = asking(base_url, api_key)
        return ask("Same.", extra_headers=headers) == ask("Same.", extra_headers=headers)

    episode = episode_of(agent, lambda _, seed: f"Reply {seed}")
    assert episode.success and len(episode.steps) == 1


def test_equal_calls_at_once_are_sampled_apart():
    def agent(base_url, api_key):
        with ThreadPoolExecutor(4) as threads:
            return len(set(threads.map(asking(base_url, api_key), ["Vote."] * 4)))

    episode = episode_of(agent, lambda _, seed: f"Reply {seed}")
    assert episode.total_reward == len(episode.steps) == 4


def test_a_slow_stream_is_kept_alive(monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.1)

    def agent(base_url, api_key):
        text = post(base_url, api_key, "chat/completions", json={"messages": ASKED, "stream": True}).text
        return text.startswith(": keep-alive") and text.endswith("data: [DONE]\n\n")

    assert episode_of(agent, slowly).success


def test_the_server_is_on_loopback_and_a_key_opens_only_its_own_running_episode():
    keys = {}

    def agent(base_url, api_key, turn):
        keys[turn] = api_key
        port = urllib.parse.urlsplit(base_url).port
        listening = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
        assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]
        assert [model.id for model in client_of(base_url, api_key).models.list()] == ["policy"]
        assert httpx.post(f"{base_url}/responses", json={"input": "x"}).status_code == 401
        asking(base_url, api_key)(f"My key is {api_key}.")
        if turn == "second":
            deadline = time.monotonic() + 20
            while "first" not in keys or httpx.get(f"{base_url}/models", headers=bearer(keys["first"])).is_success:
                assert time.monotonic() < deadline
                time.sleep(0.02)
            with pytest.raises(openai.AuthenticationError):
                asking(base_url, keys["first"])("Let me in.")
        return 1

    def bearer(key):
        return {"authorization": f"Bearer {key}"}

    played = play_agent(agent, tasks=[{"turn": "first"}, {"turn": "second"}])
    assert [episode.observations[0] for episode in played.episodes] == ["My key is [key]."] * 2
    assert len(set(keys.values())) == 2 and not any(key in repr(played) for key in keys.values())


def test_a_request_past_the_size_limit_is_refused():
    def agent(base_url, api_key):
        with pytest.raises(openai.APIStatusError, match="10,000 bytes") as raised:
            asking(base_url, api_key)("x" * 5_000_000)
        in_pieces = post(base_url, api_key, "responses", content=iter([b" " * 4000] * 9))
        assert raised.value.status_code == in_pieces.status_code == 413
        return bool(asking(base_url, api_key)("Short."))

    assert episode_of(Harness(agent, max_request_bytes=10_000)).success


def test_calls_do_not_go_through_a_proxy(monkeypatch, stub):
    monkeypatch.setenv("http_proxy", stub.url.removesuffix("/v1"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert episode_of(lambda base_url, api_key: asking(base_url, api_key)("Hello.") == "Fine.").success
    assert not stub.seen
