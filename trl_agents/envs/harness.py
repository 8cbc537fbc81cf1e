"""`Harness`: trains an existing agent, with its own loop and tools, instead of an environment."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from trl_agents._utils.checks import check_count
from trl_agents._utils.hashing import checksum
from trl_agents._utils.references import name_of, unwrapped
from trl_agents.envs.protocol import ContractError

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".ts", ".sh")


class Harness:
    """Trains an agent that calls a model through OpenAI's API. Pass it as `environment_factory`.

    Each episode runs the agent once against a local server that serves the policy. Each API call is a step.

    A function runs in a thread, or on one shared event loop if it is async. With `environment_timeout` or
    `environment_workers`, each episode has a process instead, which can be ended even inside a blocking call.

    Args:
        agent: A function `agent(base_url, api_key, **task)`, sync or async. It returns its reward, True or False for
            success, or a dict with `reward` and `success`. Or it returns its answer as text, or None, and leaves the
            reward to `reward_funcs`.
            Or a command, as a list. It gets `OPENAI_BASE_URL` and `OPENAI_API_KEY`, and the task as JSON on its
            input. Unless there are `reward_funcs`, its last line of output is its reward, or such a dict in JSON.
        host: The address that the server binds, and that `base_url` names. Change it for an agent in a container.
        max_request_bytes: A larger request is refused with the status 413.
    """

    # Agent frameworks write long system prompts, and their histories are never shortened for them.
    limits: ClassVar[Mapping[str, Any]] = {"action_mode": "tool", "max_prompt_length": 8192}

    def __init__(
        self,
        agent: Callable[..., Any] | Sequence[str | os.PathLike],
        *,
        host: str = "127.0.0.1",
        max_request_bytes: int = 32 * 2**20,
    ) -> None:
        is_command = isinstance(agent, list | tuple) and all(isinstance(part, str | os.PathLike) for part in agent)
        if not (callable(agent) or (is_command and agent)):
            raise TypeError(
                f"`agent` is a {type(agent).__name__}. Pass a function `agent(base_url, api_key, **task)` that runs "
                'your agent, or a command as a list, such as ["python", "agent.py"].'
            )
        if not (isinstance(host, str) and host):
            raise ValueError(f'`host` is {host!r}. Give an address of this machine, such as "127.0.0.1".')
        check_count("max_request_bytes", max_request_bytes)
        self.agent: Any = agent if callable(agent) else tuple(map(os.fspath, agent))
        self.host = host
        self.max_request_bytes = max_request_bytes

    @property
    def name(self) -> str:
        """The function's name, or the command's program and scripts. Other arguments may be secret."""
        if callable(self.agent):
            return name_of(unwrapped(self.agent))
        return " ".join(Path(part).name for part in (self.agent[0], *self._scripts()))

    def __repr__(self) -> str:
        return f"Harness({self.name})"

    def __call__(self) -> NoReturn:
        raise ContractError(
            f"{self!r} has no `reset` and `step`, since its agent runs its own loop. Pass it to a trainer, "
            "`evaluate` or `collect_episodes`."
        )

    def data_version(self, tasks: Iterable[Mapping[str, Any]]) -> str | None:
        """Return a checksum of a command's scripts, so that no evaluation is continued with other code."""
        scripts = self._scripts()
        return checksum(Path(script).read_bytes() for script in scripts) if scripts else None

    def _scripts(self) -> list[str]:
        arguments = () if callable(self.agent) else self.agent[1:]
        return [part for part in arguments if part.endswith(_SCRIPT_SUFFIXES) and os.path.isfile(part)]


def refuse_prompt_settings(given: Mapping[str, Any]) -> None:
    """Raise if one of the user's settings is about writing prompts or parsing replies, which the agent does itself."""
    idle = [name for name in ("prompt_builder", "action_parser", "stop_strings") if given.get(name)]
    if given.get("prompting") not in (None, "default"):
        idle.append("prompting")
    if given.get("action_mode") not in (None, "tool"):
        idle.append("action_mode")
    if idle:
        raise ValueError(f"`{idle[0]}` is set, but the agent of a Harness makes its own requests. Unset it.")
