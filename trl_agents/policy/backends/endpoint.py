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

# These statuses mean a wrong key or model name, so every other request would fail too.
_FATAL_STATUSES = (401, 403, 404)
_MIN_FAILURES_TO_STOP = 8
_SHORTEST_SECRET = 8
_DEFAULT_KEY_ENV = "OPENAI_API_KEY"
_SERVER_FAULTS = ("error", "abort", "insufficient_system_resource")
# A server would fill these in from the model's `generation_config`, and then sample unlike a local model.
_NEUTRAL_SAMPLING = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
# Hosted reasoning models reject these fields. `max_tokens` is then sent as `max_completion_tokens`.
_OPTIONAL_FIELDS = ("max_tokens", "temperature", "seed")
_UNKNOWN_FIELD = re.compile(r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|not permitted", re.IGNORECASE)


@dataclass(frozen=True)
class Reply:
    """The result of one request.

    `text` is None if the request failed (see `problem`), or was skipped after many consecutive failures.
    """

    text: str | None = None
    cut_off: bool = False
    problem: str | None = None
    # The server rejected this request alone (status 400).
    refused: bool = False
    # Tool calls in the API's format.
    calls: Sequence[Mapping[str, Any]] = ()
    # The model, or a filter before it, would not answer.
    declined: bool = False


@dataclass(frozen=True)
class Endpoint:
    """A chat model behind an OpenAI-compatible API.

    The URL and the request options may hold secrets, so they are never saved or shown. A request field that the server
    rejects is left out from then on, with a warning. A prompt that is rejected with status 400 loses the older half of
    its history.

    Attributes:
        model: The model's name at the endpoint.
        base_url: Such as "http://localhost:8000/v1".
        api_key_env: The environment variable that holds the key, if one is needed. The key is read when it is used,
            and is never stored or shown.
        max_concurrency: The maximum number of concurrent requests on each rank.
        timeout: Seconds to wait for a whole reply.
        max_retries: The number of retries, with exponential backoff, after a timeout, a lost connection, 429 or 5xx.
        request_options: Extra request fields. A value of None removes a default field, such as `seed`.
    """

    model: str
    base_url: str = field(repr=False)
    _: KW_ONLY
    api_key_env: str = field(default=_DEFAULT_KEY_ENV, repr=False)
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
        """Describe the key's source for error messages. An unset name is hidden, since it may be the key itself."""
        if self.api_key_env == _DEFAULT_KEY_ENV or self.api_key_env in os.environ:
            return f"${self.api_key_env}"
        return "the variable that `api_key_env` names, which is not set"

    def complete(self, requests: Sequence[Mapping[str, Any]]) -> list[Reply]:
        """Return a reply to each request. A request is a dict of `messages` and any other API fields."""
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

        self._endpoint = endpoint
        self._key = key
        self._failures_in_a_row = 0
        self._clock = threading.local()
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
        # Otherwise every request to a dead server would wait through its timeouts and retries.
        if self._failures_in_a_row >= max(2 * endpoint.max_concurrency, _MIN_FAILURES_TO_STOP):
            return Reply()
        fields = self._fields(request)
        status = None
        try:
            reply = self._ask(fields)
            self._failures_in_a_row = 0
            return reply
        except openai.APIError as error:
            # The client's own message has a server's reason only if that is in OpenAI's form.
            status = getattr(error, "status_code", None)
            said = f"{error}"
            if error.body and " - " not in said:
                said += f" - {error.body}"
            cause = f"{type(error).__name__}: {said}"
            if status in (400, 422) and self._record_rejected_fields(said, fields, request):
                return self.reply_to(request)
        except ConnectionError as error:
            cause = str(error)
        except (AttributeError, LookupError, TypeError, ValueError):
            cause = "its answer was not a chat completion"
        problem = f"the endpoint failed ({self._without_secrets(cause):.300})"
        if status in _FATAL_STATUSES:
            raise ValueError(
                f"{endpoint.model} cannot be used: {problem}. Check `base_url`, `model` and the key in "
                f"{endpoint.key_source}."
            )
        # A 400 concerns one request, such as a prompt that is too long, and returns immediately.
        if status != 400:
            self._failures_in_a_row += 1
        return Reply(problem=problem, refused=status == 400)

    def _fields(self, request: Mapping[str, Any]) -> dict[str, Any]:
        refused = self._endpoint._refused
        ours = {**_NEUTRAL_SAMPLING, **request}
        if "max_tokens" in refused:
            ours["max_completion_tokens"] = ours["max_tokens"]
        ours = {name: value for name, value in ours.items() if name not in refused}
        return {name: v for name, v in {**ours, **(self._endpoint.request_options or {})}.items() if v is not None}

    def _record_rejected_fields(self, message: str, sent: Mapping[str, Any], request: Mapping[str, Any]) -> bool:
        """Record which of our own fields the server rejects, and return whether there were any."""
        endpoint = self._endpoint
        ours = sent.keys() - (endpoint.request_options or {}).keys()
        neutral = ours & _NEUTRAL_SAMPLING.keys() - request.keys()
        named = {name for name in ours & {*neutral, *_OPTIONAL_FIELDS} if re.search(rf"\b{name}\b", message)}
        refused = named & neutral
        if _UNKNOWN_FIELD.search(message):
            # If the error names none of our fields, assume that it means the neutral sampling fields.
            refused = named or neutral
        if not refused:
            return False
        # A server that lacks one of vLLM's fields lacks the others too.
        endpoint._refused.update(refused | (neutral - {"top_p"} if refused & neutral else set()))
        if refused - {"max_tokens"}:
            lost = "`top_k` and the like" if refused & neutral else f"`{min(refused)}`"
            endpoint.warn_once(f"{endpoint.model} does not take {lost}, so there it samples as its server sees fit.")
        return True

    def _ask(self, fields: Mapping[str, Any]) -> Reply:
        """Send a request and retry if its body fails. The OpenAI client retries only until the headers arrive."""
        for retries_left in reversed(range(self._endpoint.max_retries + 1)):
            try:
                return self._read(json.loads(self._body(fields))["choices"][0])
            except ConnectionError:
                if not retries_left:
                    raise
        raise AssertionError

    def _body(self, fields: Mapping[str, Any]) -> bytes:
        others = {name: value for name, value in fields.items() if name != "messages"}
        body = bytearray()
        messages: Any = _with_image_blocks(fields["messages"])
        create = self._openai.chat.completions.with_streaming_response.create
        with create(model=self._endpoint.model, messages=messages, extra_body=others) as response:
            try:
                for piece in response.iter_bytes():
                    # A gateway may keep a request alive by sending whitespace.
                    if time.monotonic() > self._clock.deadline:
                        raise TimeoutError(
                            f"no whole reply within the `timeout` of {self._endpoint.timeout:g} seconds"
                        )
                    body += piece
            except Exception as error:
                raise ConnectionError(f"{type(error).__name__}: {error}") from error
        return bytes(body)

    def _read(self, choice: Mapping[str, Any]) -> Reply:
        message = choice["message"]
        reason = choice.get("finish_reason")
        if reason in _SERVER_FAULTS:
            raise ConnectionError(f"its reply ended with {reason!r}")
        text = storable(self._without_key(message.get("content") or ""))
        calls = [{"function": dict(call["function"])} for call in message.get("tool_calls") or ()]
        declined = bool(message.get("refusal")) or reason == "content_filter"
        return Reply(text, reason == "length", calls=calls, declined=declined)

    def _without_secrets(self, error: str) -> str:
        """Redact an error message, which may quote any part of the URL or of the request options."""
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
        """Redact the API key, which servers may echo. A short placeholder such as "x" occurs in words and is kept."""
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text


def _with_image_blocks(messages: Messages) -> list[dict[str, Any]]:
    """Convert images to API blocks.

    Only user messages may have images, so tools' images follow their results in a user message, each after its mark.
    """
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
