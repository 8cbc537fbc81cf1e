"""Reasons for a run to stop that no built-in exception names."""


class EnvironmentFailure(RuntimeError):
    """Too many episodes were dropped for the rest to be trusted."""


class RankFailure(RuntimeError):
    """Another process of the run has raised. The message is that of its error."""


class Interrupted(KeyboardInterrupt):
    """A signal has asked the run to stop. Its number is the one argument."""


class BrokenMeeting(RankFailure):
    """This rank failed while the others wait for it, so it cannot tell them. It ends, and the launcher ends them."""
