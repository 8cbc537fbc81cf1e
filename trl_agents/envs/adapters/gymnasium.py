"""Gymnasium environments that can be played in text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trl_agents.envs.adapters.common import ACTION_KEYS, first_of, is_success, task_seed
from trl_agents.envs.protocol import ContractError
from trl_agents.episodes import TimeStep

_TEXT_KEYS = ("text", "observation")
_GOAL_KEYS = ("goal", "mission")
# A coloured background is how the toy text environments show where the agent is. Brackets take its place.
_HIGHLIGHT = re.compile(r"\x1b\[4\d(?:;1)?m(.*?)\x1b\[0m")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class GymnasiumAdapter:
    """Plays a `gymnasium.Env` whose actions are `Text` or `Discrete`.

    A task's `seed` column is passed to `reset` as its seed, and the other columns as its `options`.

    Args:
        env: The environment.
        actions: For `Discrete`, a name for each number. For `Text`, the list to show where `info` has none.
        describe: From an observation to text. Not needed for a string, a dict with "text", or `render_mode="ansi"`.
        goal: For tasks that have none in a `goal` column, in `info` or in the observation.
        rules: Standing instructions for every prompt.
        success_reward: The least last reward that counts as a success.
    """

    def __init__(
        self,
        env: Any,
        *,
        actions: Sequence[str] = (),
        describe: Callable[[Any], str] | None = None,
        goal: str = "",
        rules: str = "",
        success_reward: float | None = None,
    ) -> None:
        from gymnasium import spaces

        self.env = env
        self._describe, self._goal, self._rules, self._success_reward = describe, goal, rules, success_reward
        self._actions = tuple(actions)
        self._numbers: dict[str, int] | None = None
        space = getattr(env, "action_space", None)
        if isinstance(space, spaces.Discrete):
            numbers = range(int(space.start), int(space.start + space.n))
            if actions and len(set(actions)) != len(numbers):
                raise ContractError(f"`actions` has {len(set(actions))} names, but the action space is {space}.")
            self._numbers = dict(zip(actions or map(str, numbers), numbers, strict=True))
        elif not isinstance(space, spaces.Text | None):
            raise ContractError(f"The action space is {space}. An agent can act only in `Text` or `Discrete`.")

    def reset(self, **task: Any) -> TimeStep:
        options = {name: value for name, value in task.items() if name not in ("seed", "task_id")}
        observation, info = self.env.reset(seed=task_seed(task), options=options or None)
        sources = [task, info, observation if isinstance(observation, Mapping) else {}]
        goals = [goal for source in sources if isinstance(goal := first_of(source, _GOAL_KEYS), str)]
        self._state = self._look(observation, info)
        return replace(self._state, goal=goals[0] if goals else self._goal, rules=self._rules)

    def step(self, action: str) -> TimeStep:
        if self._numbers is not None and action not in self._state.actions:
            return self._state
        move = action if self._numbers is None else self._numbers[action]
        observation, reward, terminated, truncated, info = self.env.step(move)
        self._state = self._look(observation, info)
        success = is_success(info, terminated, reward, self._success_reward)
        return replace(self._state, reward=reward, terminated=terminated, truncated=truncated, success=success)

    def close(self) -> None:
        self.env.close()

    def _look(self, observation: Any, info: Mapping[str, Any]) -> TimeStep:
        if self._numbers is None:
            listed = first_of(info, ACTION_KEYS)
            return TimeStep(self._text(observation), self._actions if listed is None else listed, free_form=True)
        allowed = info.get("action_mask", [True] * len(self._numbers))
        return TimeStep(self._text(observation), [name for name, ok in zip(self._numbers, allowed, strict=True) if ok])

    def _text(self, observation: Any) -> str:
        if self._describe:
            return self._describe(observation)
        text = first_of(observation, _TEXT_KEYS) if isinstance(observation, Mapping) else observation
        if isinstance(text, str):
            return text
        if self.env.render_mode == "ansi":
            return _COLOUR.sub("", _HIGHLIGHT.sub(r"[\1]", self.env.render()))
        raise ContractError(
            f"The observation {observation!r:.60} is not text. Wrap the environment in "
            '`GymnasiumAdapter(env, describe=...)`, or make it with `render_mode="ansi"`.'
        )
