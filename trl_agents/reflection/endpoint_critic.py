"""A critic behind an OpenAI-compatible endpoint, such as vLLM's server or a hosted model."""

from collections.abc import Mapping, Sequence
from typing import Any

from trl_agents.episodes import Messages
from trl_agents.policy.backends.endpoint import Endpoint
from trl_agents.reflection.model_critic import CUT_OFF, ModelCritic


class EndpointCritic(ModelCritic):
    """A served model as the critic. A request that still fails after its retries gets no feedback.

    Args:
        model, base_url, api_key_env, max_concurrency, timeout, max_retries, request_options: As in `Endpoint`.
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
        self.model, self._has_answered = model, False
        self.endpoint = Endpoint(
            model,
            base_url,
            api_key_env=api_key_env,
            max_concurrency=max_concurrency,
            timeout=timeout,
            max_retries=max_retries,
            request_options=request_options,
        )

    def try_out(self) -> None:
        """Make one request, and raise if it fails. The trainer does so before a rollout has been paid for."""
        if not self._has_answered and self.replies([[{"role": "user", "content": "Say OK."}]]) == [None]:
            raise ValueError(f"The critic {self.model} did not answer a trial request: {self.last_problem}.")
        self._has_answered = True

    def replies(self, chats: Sequence[Messages]) -> list[str | None]:
        requests = [{"messages": chat, "temperature": 0, "max_tokens": self.max_new_tokens} for chat in chats]
        replies = self.endpoint.complete(requests)
        self.last_problem = next((reply.problem for reply in reversed(replies) if reply.problem), self.last_problem)
        return [None if reply.text is None else reply.text + CUT_OFF * reply.cut_off for reply in replies]
