"""Reasons for a run to stop that no built-in exception names."""


class EnvironmentFailure(RuntimeError):
    """Too many episodes were dropped for the rest to be trusted."""


class RankFailure(RuntimeError):
    """Another process of the run has raised. The message is that of its error."""


class Interrupted(KeyboardInterrupt):
    """A signal has asked the run to stop. Its number is the one argument."""


class BrokenMeeting(RankFailure):
    """This rank failed while the others wait for it, so it cannot tell them. It ends, and the launcher ends them."""


class RefusedCall(ValueError):
    """An outside agent's request gets an error of OpenAI's API, with this `code`, `param` and HTTP `status`."""

    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status


class PromptTooLong(RefusedCall):
    """Agent frameworks compact their history when they see this code, or the words that its message begins with."""

    def __init__(self, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens (`max_prompt_length`), and the messages take "
            "more. Please reduce the length of the messages.",
            code="context_length_exceeded",
            param="messages",
        )
