"""Formats a decision as an OpenAI Chat Completions or Responses reply, either whole or as a stream."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from trl_agents._utils.errors import RefusedCall
from trl_agents.episodes import Decision
from trl_agents.rollout.harness.api_requests import ApiRequest

Json = dict[str, Any]


def reply_body(request: ApiRequest, decision: Decision) -> Json:
    return _completion(request, decision) if request.api == "chat" else _response(request, decision)


def reply_events(request: ApiRequest, decision: Decision) -> str:
    """Return the whole reply as server-sent events."""
    body = reply_body(request, decision)
    if request.api == "chat":
        return "".join(map(_event, _chunks(body, request.streams_usage))) + "data: [DONE]\n\n"
    events = enumerate(_response_events(body))
    return "".join(f"event: {one['type']}\n{_event(one | {'sequence_number': number})}" for number, one in events)


def error_body(refusal: RefusedCall) -> Json:
    error = {"message": str(refusal), "type": "invalid_request_error", "param": refusal.param, "code": refusal.code}
    return {"error": error}


def error_event(refusal: RefusedCall) -> str:
    """Return the error as a server-sent event, for a stream whose HTTP status has been sent already."""
    return _event(error_body(refusal))


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _new_id(prefix: str) -> str:
    """Return a unique id, since frameworks merge messages whose ids are equal."""
    return prefix + uuid.uuid4().hex


def _token_counts(decision: Decision) -> tuple[int, int]:
    query = decision.response.query if decision.response else None
    return (len(query.prompt), len(query.replies[0])) if query else (0, 0)


def _function(call: Mapping[str, Any]) -> Json:
    function = call["function"]
    return {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _completion(request: ApiRequest, decision: Decision) -> Json:
    message = dict(decision.completion_message)
    reason = "stop"
    if "tool_calls" in message:
        message["tool_calls"] = [{**call, "function": _function(call)} for call in message["tool_calls"]]
        message["content"] = message["content"] or None
        reason = "tool_calls"
    read, written = _token_counts(decision)
    return {
        "id": _new_id("chatcmpl-"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": "length" if decision.cut_off else reason}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _chunks(completion: Json, with_usage: bool) -> Iterator[Json]:
    (choice,) = completion["choices"]
    chunk = {name: completion[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    message = dict(choice["message"])
    calls = message.pop("tool_calls", ())
    for delta in [message, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]:
        yield chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield chunk | {"choices": [], "usage": completion["usage"]}


def _response(request: ApiRequest, decision: Decision) -> Json:
    read, written = _token_counts(decision)
    status = "incomplete" if decision.cut_off else "completed"
    return {
        "id": _new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if decision.cut_off else None,
        "output": list(_output_items(decision.completion_message, status)),
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        },
        **request.echoed,
    }


def _output_items(message: Mapping[str, Any], status: str) -> Iterator[Json]:
    if "reasoning_content" in message:
        thought = {"type": "reasoning_text", "text": message["reasoning_content"]}
        yield {"type": "reasoning", "id": _new_id("rs_"), "summary": [], "content": [thought]}
    if message["content"] or "tool_calls" not in message:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        yield {"type": "message", "id": _new_id("msg_"), "role": "assistant", "status": status, "content": [text]}
    for call in message.get("tool_calls", ()):
        identity = {"id": _new_id("fc_"), "call_id": call["id"]}
        yield {"type": "function_call", "status": "completed", **identity, **_function(call)}


def _response_events(response: Json) -> Iterator[Json]:
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(response["output"]):
        yield from (event | {"output_index": index} for event in _item_events(item))
    yield {"type": f"response.{response['status']}", "response": response}


def _item_events(item: Json) -> Iterator[Json]:
    place = {"item_id": item["id"]}
    empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
    yield {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}}
    if item["type"] == "function_call":
        whole = {"name": item["name"], "arguments": item["arguments"]}
        yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"], **place}
        yield {"type": "response.function_call_arguments.done", **whole, **place}
    else:
        (part,) = item["content"]
        place["content_index"] = 0
        logprobs: Json = {"logprobs": []} if part["type"] == "output_text" else {}
        yield {"type": "response.content_part.added", "part": part | {"text": ""}, **place}
        yield {"type": f"response.{part['type']}.delta", "delta": part["text"], **logprobs, **place}
        yield {"type": f"response.{part['type']}.done", "text": part["text"], **logprobs, **place}
        yield {"type": "response.content_part.done", "part": part, **place}
    yield {"type": "response.output_item.done", "item": item}
