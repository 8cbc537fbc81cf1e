"""A critic behind an OpenAI-compatible endpoint, such as vLLM's server or a hosted model."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trl_agents.checks import check_count, check_range
from trl_agents.episodes import Messages
from trl_agents.reflection.model_critic import CUT_OFF, ModelCritic

# A wrong key or model name. No other request would fare better.
_HOPELESS = (401, 403, 404)
_LEAST_FAILURES_TO_GIVE_UP = 8
_SHORTEST_SECRET = 8


class EndpointCritic(ModelCritic):
    """A served model as the critic. A request that still fails after its retries gets no feedback.

    Args:
        model: The model's name at the endpoint.
        base_url: Such as "http://localhost:8000/v1".
        api_key_env: The environment variable that holds the key, if one is needed. The key is read for each rollout,
            and is never stored or shown.
        max_concurrency: Most requests in flight, on each rank.
        timeout: Seconds to wait for a reply.
        max_retries: Further tries, with exponential back-off, after a time-out, a lost connection, 429 or 5xx.
        request_options: Further fields of the request. None drops one of ours, `temperature` or `max_tokens`.
        style, max_new_tokens, lookahead: As in `ModelCritic`.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        *,
        api_key_env: str = "OPENAI_API_KEY",
        style: str = "name",
        max_new_tokens: int = 256,
        lookahead: int = 15,
        max_concurrency: int = 16,
        timeout: float = 120.0,
        max_retries: int = 4,
        request_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(style, max_new_tokens, lookahead)
        if not str(base_url).startswith(("http://", "https://")):
            raise ValueError(f'`base_url` is {base_url!r}. Give a whole URL, such as "http://localhost:8000/v1".')
        check_count("max_concurrency", max_concurrency)
        check_count("max_retries", max_retries, least=0)
        check_range("timeout", timeout, low=1e-3)
        self.model, self.base_url, self.api_key_env = model, base_url, api_key_env
        self.max_concurrency, self.timeout, self.max_retries = max_concurrency, timeout, max_retries
        options = {"temperature": 0, "max_tokens": max_new_tokens, **(request_options or {})}
        self._options = {name: value for name, value in options.items() if value is not None}

    def replies(self, chats: Sequence[Messages]) -> list[str | None]:
        import openai

        key = os.environ.get(self.api_key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError(f"The key in ${self.api_key_env} has a character that no key has. Copy it again.")
        failures_in_a_row = 0

        def without_key(text: str) -> str:
            """Servers quote what they were sent. A placeholder such as "x" is no secret, and is part of many words."""
            return text.replace(key, "[key]") if len(key) >= _SHORTEST_SECRET else text

        def reply_to(chat: Any) -> str | None:
            nonlocal failures_in_a_row
            # A dead server would otherwise cost every request of the rollout its time-outs and retries.
            if failures_in_a_row >= max(2 * self.max_concurrency, _LEAST_FAILURES_TO_GIVE_UP):
                return None
            try:
                response = client.chat.completions.create(model=self.model, messages=chat, extra_body=self._options)
                choice = response.choices[0]
                failures_in_a_row = 0
                return without_key(choice.message.content or "") + CUT_OFF * (choice.finish_reason == "length")
            except openai.APIError as error:
                status, cause = getattr(error, "status_code", None), f"{type(error).__name__}: {error}"
            except (AttributeError, IndexError, TypeError, ValueError):
                status, cause = None, "its answer was not a chat completion"
            self.last_problem = f"the endpoint failed ({without_key(cause):.300})"
            if status in _HOPELESS:
                raise ValueError(
                    f"The critic cannot be used: {self.last_problem}. Check `base_url`, `model` and the key in "
                    f"${self.api_key_env}."
                )
            # A 400 is about one request, such as one that is too long, and comes at once.
            failures_in_a_row += status != 400
            return None

        # The client insists on a key, even for a server that takes none.
        settings: dict[str, Any] = {"timeout": self.timeout, "max_retries": self.max_retries}
        with openai.OpenAI(base_url=self.base_url, api_key=key or "none", **settings) as client:
            pool = ThreadPoolExecutor(self.max_concurrency)
            try:
                return list(pool.map(reply_to, chats))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
