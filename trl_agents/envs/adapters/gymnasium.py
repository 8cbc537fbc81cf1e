"""An adapter for Gymnasium and GEM environments whose observations are text or frames."""

import inspect
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from trl_agents._utils.images import is_image
from trl_agents.envs.adapters.colours import without_colours
from trl_agents.envs.adapters.common import ACTION_KEYS, first_of, success_at_reset, success_of, task_seed
from trl_agents.envs.adapters.generators import OwnGenerators
from trl_agents.envs.protocol import ContractError
from trl_agents.episodes import TimeStep

_TEXT_KEYS = ("text", "observation")
_GOAL_KEYS = ("goal", "mission")
# A smaller array is a grid of codes, such as minigrid's view, and no picture.
_MIN_FRAME_SIDE = 8
_MIN_GREY_SIDE = 32
# GEM pays this for a win, and less for a near miss.
_GEM_WIN = 1.0

logger = logging.getLogger(__name__)


class GymnasiumAdapter:
    """Plays a `gymnasium.Env` whose actions are `Text` or `Discrete`, or a text environment in GEM's style.

    Frames in the observation are shown as images. If an observation is neither text nor a frame, the model sees what
    `render_mode="ansi"` or `"rgb_array"` draws. Text actions are listed by `info["admissible_commands"]`, and discrete
    ones are narrowed by `info["action_mask"]`.

    A task's `seed` column is passed to `reset` as its seed, and the other columns as its `options`. In GEM's style,
    `reset` takes no options and returns the instructions, which become the goal. `info["suffix"]` joins each
    observation, and an action is put in `\\boxed{}` if the instructions ask for that. Some of GEM's reasoning-gym
    tasks depend on Python's hash seed, so set `PYTHONHASHSEED` to repeat a run without workers.

    Args:
        env: The environment.
        actions: For `Discrete`, a name for each number. For `Text`, the list to show where `info` has none.
        describe: A function from an observation to text. The model then sees only that text.
        goal: The default goal, for tasks without one in a `goal` column, in `info` or in the observation.
        rules: Standing instructions for every prompt.
        success_reward: The minimum final reward that counts as a success. It defaults to 1 for GEM's environments.
            Without it or a `success`, `is_success` or `won` in `info`, success is unknown.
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
        from gymnasium import Env, spaces

        self.env = env
        self._describe = describe
        self._goal = goal
        self._rules = rules
        self._success_reward = success_reward
        self._actions = tuple(actions)
        self._boxes = False
        taken = inspect.signature(env.reset).parameters
        self._is_like_gem = not isinstance(env, Env) and "options" not in taken
        if success_reward is None and type(getattr(env, "unwrapped", env)).__module__.startswith("gem."):
            self._success_reward = _GEM_WIN
        # GEM seeds the global generators and draws from them.
        self._generators = OwnGenerators() if self._is_like_gem else nullcontext()
        self._numbers: dict[str, int] | None = None
        space = getattr(env, "action_space", None)
        if isinstance(space, spaces.Discrete):
            numbers = range(int(space.start), int(space.start + space.n))
            if actions and len(set(actions)) != len(numbers):
                raise ContractError(f"`actions` has {len(set(actions))} names, but the action space is {space}.")
            self._numbers = dict(zip(actions or map(str, numbers), numbers, strict=True))
        elif self._is_like_gem and isinstance(space, list):
            # GEM's Sokoban lists its moves there.
            self._actions = self._actions or tuple(space)
        elif not isinstance(space, spaces.Text | None):
            raise ContractError(f"The action space is {space}. An agent can act only in `Text` or `Discrete`.")

    def reset(self, **task: Any) -> TimeStep:
        options = {name: value for name, value in task.items() if name not in ("seed", "task_id")}
        keywords = {} if self._is_like_gem else {"options": options or None}
        _forget_earlier_resets(self.env)
        with self._generators:
            observation, info = self.env.reset(seed=task_seed(task), **keywords)
        sources = [task, info, observation if isinstance(observation, Mapping) else {}]
        candidates = [first_of(source, _GOAL_KEYS) for source in sources]
        goals = [goal for goal in candidates if isinstance(goal, str)]
        if self._is_like_gem and isinstance(observation, str) and not (goals or self._goal or self._describe):
            goals = [observation.strip()]
            observation = "" if info.get("suffix") else "Begin."
        self._state = self._look(observation, info)
        self._boxes = self._is_like_gem and "\\boxed" in "".join([*goals[:1], self._state.observation])
        goal = goals[0] if goals else self._goal
        return replace(self._state, goal=goal, rules=self._rules, success=success_at_reset(self._success_reward))

    def step(self, action: str) -> TimeStep:
        if self._numbers is not None and action not in self._state.actions:
            return self._state
        move = action if self._numbers is None else self._numbers[action]
        if self._boxes and "\\boxed{" not in action:
            move = f"\\boxed{{{action}}}"
        with self._generators:
            observation, reward, terminated, truncated, info = self.env.step(move)
        self._state = self._look(observation, info)
        success = success_of(info, terminated, reward, self._success_reward)
        return replace(self._state, reward=reward, terminated=terminated, truncated=truncated, success=success)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _look(self, observation: Any, info: Mapping[str, Any]) -> TimeStep:
        seen = self._seen(observation)
        parts = info.get("prefix"), seen.observation, info.get("suffix")
        text = "\n".join(part for part in parts if part and isinstance(part, str))
        if self._numbers is None:
            listed = first_of(info, ACTION_KEYS)
            return TimeStep(text, self._actions if listed is None else listed, free_form=True, images=seen.images)
        allowed = info.get("action_mask", [True] * len(self._numbers))
        actions = [name for name, ok in zip(self._numbers, allowed, strict=True) if ok]
        return TimeStep(text, actions, images=seen.images)

    def _seen(self, observation: Any) -> TimeStep:
        """Return a time step with the observation's text and frames."""
        if self._describe:
            return TimeStep(self._describe(observation))
        parts = observation if isinstance(observation, Mapping) else {"observation": observation}
        text = first_of(parts, _TEXT_KEYS)
        text = text if isinstance(text, str) else None
        render_mode = getattr(self.env, "render_mode", None)
        if text is None and render_mode == "ansi":
            return TimeStep(without_colours(self.env.render()))
        frames = {name: _frames_in(value) for name, value in parts.items()}
        images = tuple(frame for some in frames.values() for frame in some)
        if text is not None or images:
            others = (name for name, value in parts.items() if value is not text and not frames[name])
            _warn_of_unshown(tuple(name for name in others if name not in _GOAL_KEYS))
            return TimeStep(without_colours(text or ""), images=images)
        if render_mode == "rgb_array":
            return TimeStep("", images=(self.env.render(),))
        raise ContractError(
            f"The observation {observation!r:.60} is not text or a frame of uint8 pixels. Wrap the environment in "
            '`GymnasiumAdapter(env, describe=...)`, or make it with `render_mode="ansi"` or `"rgb_array"`.'
        )


def _frames_in(value: Any) -> list[Any]:
    """Return the frames in a value: one colour or grey frame, a stack of colour frames, or none."""
    if not isinstance(value, np.ndarray):
        return [value] if is_image(value) else []
    if value.ndim == 4:
        return [frame for one in value for frame in _frames_in(one)]
    is_frame = is_image(value[..., None] if value.ndim == 2 else value)
    least = _MIN_GREY_SIDE if value.ndim == 2 else _MIN_FRAME_SIDE
    return [value] if is_frame and min(value.shape[:2]) >= least else []


@cache
def _warn_of_unshown(keys: tuple[str, ...]) -> None:
    if keys:
        logger.warning(
            f"The observation's {', '.join(map(repr, keys))} will not be shown to the model, but only its text and "
            "frames. To show more, wrap the environment in `GymnasiumAdapter(env, describe=...)`."
        )


def _forget_earlier_resets(env: Any) -> None:
    """Zero the reset counter `idx` of GEM's reasoning-gym, which draws new questions after every `size` resets."""
    module = sys.modules.get("gem.envs.reasoning_gym")
    if module and isinstance(getattr(env, "unwrapped", None), module.ReasoningGymEnv):
        env.unwrapped.idx = 0
