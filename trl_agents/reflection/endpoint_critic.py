"""A critic behind an OpenAI-compatible endpoint, such as vLLM's server or a hosted model."""

from collections.abc import Mapping, Sequence
from typing import Any

from trl_agents.episodes import Messages
from trl_agents.policy.backends.endpoint import Endpoint
from trl_agents.reflection.model_critic import CUT_OFF, ModelCritic


class EndpointCritic(ModelCritic):
    """A served model as the critic.

    A request that still fails after its retries gets no feedback. A wrong key or model name stops the run. After twice
    `max_concurrency` failures in a row (at least 8), the rest of the rollout is not sent.

    Args:
        model, base_url, api_key_env, max_concurrency, timeout, max_retries, request_options: As in `Endpoint`.
        style: "name" asks for the best action. "verdict" asks, as the paper does, whether to maintain or change it.
        max_new_tokens: The most tokens in a reply, which is generated greedily.
        lookahead: The most later steps that the critic sees. It always sees the outcome.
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
        self.model = model
        self._has_answered = False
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
        """Send one test request, and raise if it fails. The trainer calls this before it spends time on a rollout."""
        if not self._has_answered and self.replies([[{"role": "user", "content": "Say OK."}]]) == [None]:
            raise ValueError(f"The critic {self.model} did not answer a trial request: {self.last_problem}.")
        self._has_answered = True

    def replies(self, chats: Sequence[Messages]) -> list[str | None]:
        requests = [{"messages": chat, "temperature": 0, "max_tokens": self.max_new_tokens} for chat in chats]
        replies = self.endpoint.complete(requests)
        self.last_problem = next((reply.problem for reply in reversed(replies) if reply.problem), self.last_problem)
        texts: list[str | None] = []
        for reply in replies:
            if reply.text is not None and reply.cut_off:
                texts.append(reply.text + CUT_OFF)
            else:
                texts.append(reply.text)
        return texts
