"""TextArena's games for one player."""

import random
from typing import Any

import numpy as np

from trl_agents.envs.adapters.common import success_at_reset, success_of, task_seed
from trl_agents.envs.adapters.generators import OwnGenerators
from trl_agents.envs.protocol import ContractError
from trl_agents.episodes import TimeStep

# TextArena's default.
_INVALID_MOVE_REWARD = -1.0


class TextArenaAdapter:
    """Plays a game from `textarena.make`. A task's `seed` column, or else the whole row, decides the puzzle.

    The game's prompt is the goal, and its new messages are the observation. An action is put in square brackets unless
    it has some.

    Args:
        env: The game. Its observation wrappers are bypassed, since the trainer keeps the history.
        success_reward: The minimum reward that counts as a success. Most games pay less than 1 for partial progress.
    """

    def __init__(self, env: Any, *, success_reward: float | None = 1.0) -> None:
        from textarena.core import Wrapper

        self.env = env
        self._game = env
        while isinstance(self._game, Wrapper):
            self._game = self._game.env
        self._success_reward = success_reward
        self._generators = OwnGenerators()

    def reset(self, **task: Any) -> TimeStep:
        seed = task_seed(task)
        with self._generators:
            # Some games draw before they seed, or from numpy.
            random.seed(seed)
            np.random.seed(seed % 2**32)
            try:
                self.env.reset(num_players=1, seed=seed)
            except AssertionError as error:
                raise ContractError(f"{type(self._game).__name__} cannot be played alone: {error}") from None
            goal, observation = self._new_messages()
        success = success_at_reset(self._success_reward)
        return TimeStep(observation or "Begin.", goal=goal, free_form=True, success=success)

    def step(self, action: str) -> TimeStep:
        with self._generators:
            done, _ = self.env.step(action if "[" in action else f"[{action}]")
            observation = "\n".join(filter(None, self._new_messages()))
        if not done:
            return TimeStep(observation, free_form=True)
        rewards, details = self.env.close()
        reward = rewards[0]
        reason = details[0].get("reason")
        if isinstance(reward, str):
            # ThreeCardMonte swaps the two when it ends on invalid moves.
            reason = reward
            reward = _INVALID_MOVE_REWARD
        observation = "\n".join(filter(None, [observation, reason]))
        success = success_of({}, True, reward, self._success_reward)
        return TimeStep(observation, reward=reward, terminated=True, success=success, free_form=True)

    def _new_messages(self) -> tuple[str, str]:
        """Return the game's prompt, and its other messages without the echo of the player's action."""
        _, messages = self._game.get_observation()
        # Some games, such as Countdown, mix up the fields of that echo.
        named = [(text, getattr(kind, "name", "PLAYER_ACTION")) for _, text, kind in messages]
        prompts = [text for text, kind in named if kind == "PROMPT"]
        others = [text for text, kind in named if kind not in ("PROMPT", "PLAYER_ACTION")]
        return "\n".join(prompts), "\n".join(others)
