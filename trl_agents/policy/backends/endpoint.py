"""A model behind an OpenAI-compatible endpoint, such as vLLM's server or a hosted one."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from typing import Any

from trl_agents._utils.checks import check_count, check_range
from trl_agents._utils.texts import storable

# A wrong key or model name. No other request would fare better.
_HOPELESS = (401, 403, 404)
_LEAST_FAILURES_TO_GIVE_UP = 8
_SHORTEST_SECRET = 8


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


@dataclass(frozen=True)
class Endpoint:
    """A served chat model.

    Attributes:
        model: The model's name at the endpoint.
        base_url: Such as "http://localhost:8000/v1".
        api_key_env: The environment variable that holds the key, if one is needed. The key is read when it is used,
            and is never stored or shown.
        max_concurrency: Most requests in flight, on each rank.
        timeout: Seconds to wait for a reply.
        max_retries: Further tries, with exponential back-off, after a time-out, a lost connection, 429 or 5xx.
        request_options: Further fields of the request. None drops one of ours: `temperature`, `max_tokens` or `seed`.
    """

    model: str
    base_url: str
    _: KW_ONLY
    api_key_env: str = "OPENAI_API_KEY"
    max_concurrency: int = 16
    timeout: float = 120.0
    max_retries: int = 4
    request_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not str(self.base_url).startswith(("http://", "https://")):
            raise ValueError(f'`base_url` is {self.base_url!r}. Give a whole URL, such as "http://localhost:8000/v1".')
        check_count("max_concurrency", self.max_concurrency)
        check_count("max_retries", self.max_retries, least=0)
        check_range("timeout", self.timeout, low=1e-3)

    def complete(self, requests: Sequence[Mapping[str, Any]]) -> list[Reply]:
        """A reply to each request, which holds its `messages` and any other fields."""
        import openai

        key = os.environ.get(self.api_key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError(f"The key in ${self.api_key_env} has a character that no key has. Copy it again.")
        failures_in_a_row = 0

        def without_key(text: str) -> str:
            """Servers quote what they were sent. A placeholder such as "x" is no secret, and is part of many words."""
            return text.replace(key, "[key]") if len(key) >= _SHORTEST_SECRET else text

        def reply_to(request: Mapping[str, Any]) -> Reply:
            nonlocal failures_in_a_row
            # A dead server would otherwise cost every request its time-outs and retries.
            if failures_in_a_row >= max(2 * self.max_concurrency, _LEAST_FAILURES_TO_GIVE_UP):
                return Reply()
            fields = {name: v for name, v in {**request, **(self.request_options or {})}.items() if v is not None}
            try:
                messages = fields.pop("messages")
                response = client.chat.completions.create(model=self.model, messages=messages, extra_body=fields)
                choice = response.choices[0]
                failures_in_a_row = 0
                text = storable(without_key(choice.message.content or ""))
                calls = [{"function": call.function.to_dict()} for call in choice.message.tool_calls or ()]
                return Reply(text, choice.finish_reason == "length", calls=calls)
            except openai.APIError as error:
                status, cause = getattr(error, "status_code", None), f"{type(error).__name__}: {error}"
            except (AttributeError, IndexError, TypeError, ValueError):
                status, cause = None, "its answer was not a chat completion"
            problem = f"the endpoint failed ({without_key(cause):.300})"
            if status in _HOPELESS:
                raise ValueError(
                    f"{self.model} cannot be used: {problem}. Check `base_url`, `model` and the key in "
                    f"${self.api_key_env}."
                )
            # A 400 is about one request, such as one that is too long, and comes at once.
            failures_in_a_row += status != 400
            return Reply(problem=problem, refused=status == 400)

        # The client insists on a key, even for a server that takes none.
        settings: dict[str, Any] = {"timeout": self.timeout, "max_retries": self.max_retries}
        with openai.OpenAI(base_url=self.base_url, api_key=key or "none", **settings) as client:
            pool = ThreadPoolExecutor(self.max_concurrency)
            try:
                return list(pool.map(reply_to, requests))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
