"""Tracks an outside agent's episode while it runs, and decides its outcome once the agent has ended."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trl_agents._utils.hashing import derive_seed
from trl_agents._utils.messages import calls_of
from trl_agents.envs.protocol import ContractError
from trl_agents.envs.runner import Fault
from trl_agents.envs.slow_calls import WatchedCall
from trl_agents.episodes import Ending, Episode, Situation
from trl_agents.rollout.drops import Dropped
from trl_agents.rollout.harness.call_log import HIDDEN_KEY, STEP_LIMIT, CallLog, Exchange
from trl_agents.rollout.harness.episode import decision_of, episode_of
from trl_agents.rollout.harness.hosting import AgentHost
from trl_agents.rollout.harness.results import AgentResult, read_last_line
from trl_agents.rollout.loop import Assignment

_NO_CALL = "made no call to the model. Give its client the `base_url` and the `api_key` that it is passed"
_KEPT = "Such episodes are learnt from as failures."
_RAISE_THE_LIMIT = " The last reply was cut off, so raise `max_completion_length`."
# Where the `openai` package and the OpenAI Agents SDK keep a key or a client for the whole process.
_GLOBALS = {"openai": ["api_key"], "agents.models._openai_shared": ["_default_openai_key", "_default_openai_client"]}


class RunningAgent:
    """One run of an agent, and the calls that it makes.

    Args:
        task: The task columns to pass to the agent.
        submit: A callback that gets this object and each new call, on the server's thread.

    Attributes:
        is_unpaid: The episode was cut off or abandoned before the agent could return a reward.
    """

    def __init__(
        self,
        assignment: Assignment,
        host: AgentHost,
        task: Mapping[str, Any],
        *,
        max_steps: int,
        submit: Callable[[tuple["RunningAgent", Exchange]], None],
    ) -> None:
        self.assignment = assignment
        self._host = host
        self._calls = 0
        self.is_unpaid = False
        self._watched = WatchedCall(host.name, assignment.task_id, host.patience)
        self._server = host.prepare()
        self._log = CallLog(max_steps, lambda exchange: submit((self, exchange)))
        self._run = host.make_run(self._log.key, task)

    def start(self) -> None:
        self._server.admit(self._log)
        self._run.start()

    @property
    def is_waiting(self) -> bool:
        """Whether the agent is waiting for the model."""
        return self._log.idle_since is None

    def situation_for(self, exchange: Exchange) -> tuple[Situation, int]:
        """Return the situation to give the policy for this call, and the seed of its reply."""
        call = exchange.call
        situation = Situation("", call.messages[-1]["content"], action_mode="tool", tools=call.tools, call=call)
        number = self._calls
        self._calls += 1
        return replace(situation, step=number), derive_seed(self.assignment.seed, number)

    def poll(self) -> Episode | Dropped | None:
        """Return the finished or dropped episode, or None if it is still running."""
        result = self._run.result()
        idle_since = self._log.idle_since
        idle_seconds = 0.0 if idle_since is None else time.monotonic() - idle_since
        if result is None and self._log.is_looping:
            result = AgentResult(fault=Fault("went on making calls that were refused or given up"))
        if result is None and idle_seconds > self._host.timeout:
            summary = f"neither called the model nor ended within {self._host.timeout:g} s (`environment_timeout`)"
            result = AgentResult(fault=Fault(summary, self._run.whereabouts()))
        if result is None:
            self._watched.warn_after(idle_seconds)
            return None
        return self._conclude(result)

    def stop(self) -> bool:
        """Revoke the agent's API key and try to stop it. Return whether it has ended."""
        self._server.revoke(self._log)
        self._log.close()
        return self._run.stop()

    def refuse_a_shared_key(self) -> None:
        """Raise if the agent has put its key where other episodes would find it, which would mix up their calls."""
        found = [getattr(sys.modules.get(module), name, None) for module, names in _GLOBALS.items() for name in names]
        keys = [os.environ.get("OPENAI_API_KEY"), *(getattr(one, "api_key", one) for one in found)]
        if self._log.key in keys:
            raise ContractError(
                f"T{self._host.name[1:]} stores its `api_key` globally, in `os.environ` or as a default client. "
                "Episodes run at once, so their calls would be mixed up. Pass the key to a client of the episode's "
                "own, or set `environment_workers=1` to give each episode a process."
            )

    def warn_of_survival(self) -> None:
        self._warn(
            "survived",
            "is in a blocking call, from which no thread can be freed. It will end when that call returns. With "
            "`environment_timeout`, each episode has a process that can be killed.",
        )

    def _conclude(self, result: AgentResult) -> Episode | Dropped:
        log = self._log
        self._server.revoke(log)
        exchanges = log.close()
        if result.last_line:
            result = self._read_output(result.last_line, exchanges)
        if result.answer is not None and result.reward is None and not self._host.is_judged:
            result = AgentResult(
                mistake="returned a text. Return its reward, or pass `reward_funcs` to judge the text."
            )
        if result.mistake:
            problem = f"On task {self.assignment.task_id!r}, {self._host.name} {result.mistake}"
            raise ContractError(self._without_key(problem))
        for kind, refusal in log.refusals.items():
            if refusal.code != STEP_LIMIT:
                self._warn(kind, f"made a request that was refused: {refusal}")

        cut_off: Ending | None = None
        if log.has_passed_the_limit:
            cut_off = "step_limit"
        elif result.fault and log.unanswered:
            cut_off = "truncated"
        if not exchanges or (result.fault and not (cut_off or result.blames_the_model)):
            return self._dropped(result.fault, len(exchanges))

        self.is_unpaid = result.reward is None and bool(result.fault or cut_off)
        reward_known = result.reward is not None or self.is_unpaid or self._host.is_judged
        if cut_off == "step_limit":
            self._warn(cut_off, f"was cut off at the step limit of {len(exchanges)} calls (`max_episode_steps`).")
        elif result.fault and not cut_off:
            advice = _RAISE_THE_LIMIT if decision_of(exchanges[-1]).cut_off else ""
            self._warn("gave up", f"gave up on the model, and {result.fault.summary:.300}\n{_KEPT}{advice}")
        elif not reward_known:
            self._warn("no reward", "gave no reward, and there are no `reward_funcs`. So its reward is unknown.")
        return episode_of(
            self.assignment, exchanges, result, cut_off=cut_off, unanswered=log.unanswered, reward_known=reward_known
        )

    def _read_output(self, line: str, exchanges: Sequence[Exchange]) -> AgentResult:
        """Read a command's reward. A line that echoes the model is ignored, so the model cannot set its own reward."""
        result = read_last_line(line)
        if self._host.is_judged:
            if line.startswith("{") and result.reward is not None:
                self._warn("ignored", "printed a reward, which is ignored, since `reward_funcs` judge it.")
            return AgentResult()
        message = decision_of(exchanges[-1]).completion_message if exchanges else {"content": ""}
        written = [message["content"], *(value for call in calls_of(message) for value in call.arguments.values())]
        is_an_echo = line.strip() in [str(one).strip() for one in written]
        # A true reward of 0 or 1 can equal the answer by chance.
        return AgentResult() if is_an_echo and line.strip() not in ("0", "1") else result

    def _dropped(self, fault: Fault | None, steps: int) -> Dropped:
        refusal = self._log.last_refusal
        fault = fault or Fault("had no call answered" if refusal else _NO_CALL)
        summary = fault.summary
        if refusal and str(refusal) not in summary:
            summary += f". Its last request was refused: {refusal}"
        fault = Fault(self._without_key(summary), self._without_key(fault.details))
        assignment = self.assignment
        return Dropped(assignment.task_id, assignment.group, assignment.index, steps, fault, culprit=self._host.name)

    def _warn(self, kind: object, text: str) -> None:
        self._host.warn_once(kind, self.assignment.task_id, self._without_key(text))

    def _without_key(self, text: str) -> str:
        return text.replace(self._log.key, HIDDEN_KEY)
