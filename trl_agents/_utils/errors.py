"""The library's own exception types."""


class EnvironmentFailure(RuntimeError):
    """Too many episodes were dropped for the rest to be trusted."""


class RankFailure(RuntimeError):
    """Another rank raised an exception. The message is that exception's message."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the run to stop. The only argument is the signal's number."""


class CollectiveError(RankFailure):
    """This rank failed during a collective operation, so it cannot notify the others. The launcher ends them."""


class RefusedCall(ValueError):
    """An outside agent's request is answered with an OpenAI API error with this `code`, `param` and HTTP `status`."""

    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status


class PromptTooLong(RefusedCall):
    """The prompt exceeds the limit. Agent frameworks recognise the code or the opening words, and compact history."""

    def __init__(self, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens (`max_prompt_length`), and the messages take "
            "more. Please reduce the length of the messages.",
            code="context_length_exceeded",
            param="messages",
        )
