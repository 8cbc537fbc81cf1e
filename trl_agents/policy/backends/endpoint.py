"""A model behind an OpenAI-compatible endpoint, such as vLLM's server or a hosted one."""

import base64
import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from itertools import groupby
from typing import Any
from urllib.parse import unquote, urlsplit

from trl_agents._utils.checks import check_count, check_range
from trl_agents._utils.images import images_in, in_blocks, openai_block
from trl_agents._utils.texts import storable
from trl_agents.episodes import Messages

logger = logging.getLogger(__name__)

# A wrong key or model name. No other request would fare better.
_HOPELESS = (401, 403, 404)
_LEAST_FAILURES_TO_GIVE_UP = 8
_SHORTEST_SECRET = 8
_USUAL_VARIABLE = "OPENAI_API_KEY"
_SERVER_FAULTS = ("error", "abort", "insufficient_system_resource")
# A server would fill these in from the model's `generation_config`, and then sample unlike a local model.
_NEUTRAL = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
# Hosted reasoning models refuse these. The first goes on as `max_completion_tokens`.
_DISPENSABLE = ("max_tokens", "temperature", "seed")
_UNKNOWN_FIELD = re.compile(r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|not permitted", re.IGNORECASE)


@dataclass(frozen=True)
class Reply:
    """`text` is None if the request failed, for the reason in `problem`, or was not sent after many others had."""

    text: str | None = None
    cut_off: bool = False
    problem: str | None = None
    # It was about this request alone.
    refused: bool = False
    # As the API has them.
    calls: Sequence[Mapping[str, Any]] = ()
    # The model, or a filter before it, would not answer.
    declined: bool = False


@dataclass(frozen=True)
class Endpoint:
    """A served chat model. Its address and its request options may hold secrets, and are never saved or shown.

    Attributes:
        model: The model's name at the endpoint.
        base_url: Such as "http://localhost:8000/v1".
        api_key_env: The environment variable that holds the key, if one is needed. The key is read when it is used,
            and is never stored or shown.
        max_concurrency: Most requests in flight, on each rank.
        timeout: Seconds to wait for a whole reply.
        max_retries: Further tries, with exponential back-off, after a time-out, a lost connection, 429 or 5xx.
        request_options: Further fields of the request. None drops one of ours, such as `seed`.
    """

    model: str
    base_url: str = field(repr=False)
    _: KW_ONLY
    api_key_env: str = field(default=_USUAL_VARIABLE, repr=False)
    max_concurrency: int = 16
    timeout: float = 120.0
    max_retries: int = 4
    request_options: Mapping[str, Any] | None = field(default=None, repr=False)
    _refused: set[str] = field(default_factory=set, init=False, repr=False, compare=False)
    _warned: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not _is_url(str(self.base_url)):
            raise ValueError('`base_url` is not valid. Give a whole URL, such as "http://localhost:8000/v1".')
        check_count("max_concurrency", self.max_concurrency)
        check_count("max_retries", self.max_retries, least=0)
        check_range("timeout", self.timeout, low=1e-3)

    @property
    def key_source(self) -> str:
        """For messages. What names no variable may be the key itself, given by mistake."""
        if self.api_key_env == _USUAL_VARIABLE or self.api_key_env in os.environ:
            return f"${self.api_key_env}"
        return "the variable that `api_key_env` names, which is not set"

    def complete(self, requests: Sequence[Mapping[str, Any]]) -> list[Reply]:
        """A reply to each request, which holds its `messages` and any other fields."""
        key = os.environ.get(self.api_key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError(f"The key in {self.key_source} has a character that no key has. Copy it again.")
        with closing(_Client(self, key)) as client:
            pool = ThreadPoolExecutor(self.max_concurrency)
            try:
                return list(pool.map(client.reply_to, requests))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning(text)


class _Client:
    """One batch of requests to an endpoint."""

    def __init__(self, endpoint: Endpoint, key: str) -> None:
        import openai

        self._endpoint, self._key, self._failures_in_a_row, self._clock = endpoint, key, 0, threading.local()
        hooks = {"request": [lambda _: setattr(self._clock, "deadline", time.monotonic() + endpoint.timeout)]}
        self._openai = openai.OpenAI(
            base_url=endpoint.base_url,
            # The client insists on a key, even for a server that takes none.
            api_key=key or "none",
            timeout=endpoint.timeout,
            max_retries=endpoint.max_retries,
            http_client=openai.DefaultHttpxClient(event_hooks=hooks),
        )

    def close(self) -> None:
        self._openai.close()

    def reply_to(self, request: Mapping[str, Any]) -> Reply:
        import openai

        endpoint = self._endpoint
        # A dead server would otherwise cost every request its time-outs and retries.
        if self._failures_in_a_row >= max(2 * endpoint.max_concurrency, _LEAST_FAILURES_TO_GIVE_UP):
            return Reply()
        fields, status = self._fields(request), None
        try:
            reply = self._ask(fields)
            self._failures_in_a_row = 0
            return reply
        except openai.APIError as error:
            # The client's own message has a server's reason only if that is in OpenAI's form.
            status, said = getattr(error, "status_code", None), f"{error}"
            said += f" - {error.body}" if error.body and " - " not in said else ""
            cause = f"{type(error).__name__}: {said}"
            if status in (400, 422) and self._learn_from(said, fields, request):
                return self.reply_to(request)
        except ConnectionError as error:
            cause = str(error)
        except (AttributeError, LookupError, TypeError, ValueError):
            cause = "its answer was not a chat completion"
        problem = f"the endpoint failed ({self._without_secrets(cause):.300})"
        if status in _HOPELESS:
            raise ValueError(
                f"{endpoint.model} cannot be used: {problem}. Check `base_url`, `model` and the key in "
                f"{endpoint.key_source}."
            )
        # A 400 is about one request, such as one that is too long, and comes at once.
        self._failures_in_a_row += status != 400
        return Reply(problem=problem, refused=status == 400)

    def _fields(self, request: Mapping[str, Any]) -> dict[str, Any]:
        refused, ours = self._endpoint._refused, {**_NEUTRAL, **request}
        if "max_tokens" in refused:
            ours["max_completion_tokens"] = ours["max_tokens"]
        ours = {name: value for name, value in ours.items() if name not in refused}
        return {name: v for name, v in {**ours, **(self._endpoint.request_options or {})}.items() if v is not None}

    def _learn_from(self, message: str, sent: Mapping[str, Any], request: Mapping[str, Any]) -> bool:
        """Note which of our own fields the server does not take, and return whether there were any."""
        endpoint, unknown = self._endpoint, bool(_UNKNOWN_FIELD.search(message))
        ours = sent.keys() - (endpoint.request_options or {}).keys()
        idle = ours & _NEUTRAL.keys() - request.keys()
        named = {name for name in ours & {*idle, *_DISPENSABLE} if re.search(rf"\b{name}\b", message)}
        if not (refused := named or idle if unknown else named & idle):
            return False
        # A server that lacks one of vLLM's fields lacks the others too.
        endpoint._refused.update(refused | (idle - {"top_p"} if refused & idle else set()))
        if refused - {"max_tokens"}:
            lost = "`top_k` and the like" if refused & idle else f"`{min(refused)}`"
            endpoint.warn_once(f"{endpoint.model} does not take {lost}, so there it samples as its server sees fit.")
        return True

    def _ask(self, fields: Mapping[str, Any]) -> Reply:
        """The client tries again by itself only until a reply's headers have come."""
        for retries_left in reversed(range(self._endpoint.max_retries + 1)):
            try:
                return self._read(json.loads(self._body(fields))["choices"][0])
            except ConnectionError:
                if not retries_left:
                    raise
        raise AssertionError

    def _body(self, fields: Mapping[str, Any]) -> bytes:
        others, body = {name: value for name, value in fields.items() if name != "messages"}, bytearray()
        messages: Any = _with_image_blocks(fields["messages"])
        create = self._openai.chat.completions.with_streaming_response.create
        with create(model=self._endpoint.model, messages=messages, extra_body=others) as response:
            try:
                for piece in response.iter_bytes():
                    # A gateway may keep a request alive with blanks.
                    if time.monotonic() > self._clock.deadline:
                        raise TimeoutError(
                            f"no whole reply within the `timeout` of {self._endpoint.timeout:g} seconds"
                        )
                    body += piece
            except Exception as error:
                raise ConnectionError(f"{type(error).__name__}: {error}") from error
        return bytes(body)

    def _read(self, choice: Mapping[str, Any]) -> Reply:
        message, reason = choice["message"], choice.get("finish_reason")
        if reason in _SERVER_FAULTS:
            raise ConnectionError(f"its reply ended with {reason!r}")
        text = storable(self._without_key(message.get("content") or ""))
        calls = [{"function": dict(call["function"])} for call in message.get("tool_calls") or ()]
        declined = bool(message.get("refusal")) or reason == "content_filter"
        return Reply(text, reason == "length", calls=calls, declined=declined)

    def _without_secrets(self, error: str) -> str:
        """A server's error may quote any part of the address or of the request options."""
        address = urlsplit(self._endpoint.base_url)
        values = [pair.partition("=")[2] for pair in address.query.split("&")]
        parts = [address.hostname, address.username, address.password, *address.path.split("/"), *values]
        login = f"{unquote(address.username or '')}:{unquote(address.password or '')}"
        secrets = {base64.b64encode(login.encode()).decode()}
        for text in [*filter(None, parts), *_strings_in(self._endpoint.request_options)]:
            secrets |= {text, unquote(text), *text.split()}
        error = self._without_key(error)
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                error = error.replace(secret, "[hidden]")
        return error

    def _without_key(self, text: str) -> str:
        """Servers quote what they were sent. A placeholder such as "x" is no secret, and is part of many words."""
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text


def _with_image_blocks(messages: Messages) -> list[dict[str, Any]]:
    """The API takes images only from the user, so those of tools follow their results, each after its mark."""
    chat = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        some = list(group)
        if not are_results:
            chat += [in_blocks(message, openai_block) for message in some]
            continue
        chat += [{key: value for key, value in message.items() if key != "images"} for message in some]
        blocks = [
            one for image in images_in(some) for one in ({"type": "text", "text": image.mark}, openai_block(image))
        ]
        if blocks:
            chat.append({"role": "user", "content": blocks})
    return chat


def _is_url(text: str) -> bool:
    try:
        address = urlsplit(text)
        return address.scheme in ("http", "https") and bool(address.hostname) and address.port != 0
    except ValueError:
        return False


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _strings_in(inner)
