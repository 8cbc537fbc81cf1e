"""BabyAI (Chevalier-Boisvert et al. 2019): minigrid's levels, with the agent's view put into words or drawn."""

import contextlib
import difflib
import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from datasets import Dataset

from trl_agents._utils.checks import check_choice
from trl_agents.envs.babyai_captions import full_caption, terse_caption
from trl_agents.envs.babyai_expert import Bot, describe_world
from trl_agents.envs.protocol import SUCCESS_REWARD
from trl_agents.envs.suite import Suite
from trl_agents.episodes import TimeStep

# In the order of minigrid's action numbers.
ACTIONS = ("left", "right", "forward", "pickup", "drop", "toggle")
_ACTION_SETS = {"all": ACTIONS, "move": ACTIONS[:3]}
_CAPTIONS = {"full": full_caption, "terse": terse_caption}
_RULES = {
    "full": (
        "You are in a grid world and see only what lies ahead of you. The actions left and right turn you on the spot,"
        " and forward moves you one step. You are at an object, and can act on it, when it is 1 step forward."
    ),
    "terse": "You walk in a grid world.",
    "pixels": "You walk in a grid world. You are the red triangle at the bottom of the picture, and face upwards.",
}
# The view is 7 tiles wide, so a frame has 224 x 224 pixels.
_TILE_PIXELS = 32
_SEEDS = {
    "train": range(10_000),
    "validation": range(1_000_000, 1_001_000),
    "test": range(2_000_000, 2_001_000),
}


class BabyAI(Suite):
    """A BabyAI level: a factory of environments, and their tasks.

    Args:
        level: A level's name, such as "GoToObj" or "GoToLocal", or its Gymnasium id.
        actions: "all" (the six of `ACTIONS`), "move" (left, right and forward) or a list of names.
        captions: "full" describes walls and objects in sentences. "terse" lists only the objects, in few tokens.
        observations: "text" gives the captions. "pixels" gives a picture of the agent's view instead.
    """

    def __init__(
        self,
        level: str = "GoToLocal",
        actions: str | Sequence[str] = "all",
        captions: str = "full",
        observations: str = "text",
    ) -> None:
        check_choice("observations", observations, ("text", "pixels"))
        check_choice("captions", captions, _CAPTIONS)
        if isinstance(actions, str):
            check_choice("actions", actions, _ACTION_SETS)
            actions = _ACTION_SETS[actions]
        if not actions or not set(actions) <= set(ACTIONS):
            raise ValueError(f"`actions` is {actions!r}. List one or more of {', '.join(ACTIONS)}.")
        self.level, self._gym_id = _find_level(level)
        self.actions = tuple(dict.fromkeys(actions))
        self.captions = captions
        self.observations = observations

    def __repr__(self) -> str:
        view = f"captions={self.captions!r}" if self.observations == "text" else "observations='pixels'"
        return f"BabyAI({self.level!r}, actions={list(self.actions)}, {view})"

    def __call__(self) -> "BabyAIEnvironment":
        view = self.captions if self.observations == "text" else "pixels"
        return BabyAIEnvironment(self._gym_id, self.actions, view, self.wants_expert)

    def tasks(self, split: str) -> Dataset:
        """Return the tasks of "train", "validation" or "test".

        A task is a level seed, and no seed is in two splits. There are 10,000 training tasks and 1,000 of each other
        split. On a small level, two seeds can give the same layout.
        """
        check_choice("split", split, _SEEDS)
        seeds = list(_SEEDS[split])
        return Dataset.from_dict({"task_id": [f"{self.level}/{seed:07d}" for seed in seeds], "seed": seeds})


class BabyAIEnvironment:
    """One grid world. `score` is minigrid's own reward, which shrinks with the length of the episode."""

    def __init__(self, gym_id: str, actions: tuple[str, ...], view: str, with_expert: bool) -> None:
        import gymnasium

        # The "minigrid:" prefix registers the levels, which a fresh process has not done yet.
        self._world = gymnasium.make(f"minigrid:{gym_id}", disable_env_checker=True).unwrapped
        self._actions = actions
        self._caption = _CAPTIONS.get(view)
        self._rules = _RULES[view]
        self.wants_expert = with_expert

    def reset(self, seed: int, **_: Any) -> TimeStep:
        # Levels print a line for each layout that they reject.
        with contextlib.redirect_stdout(io.StringIO()):
            view, _info = self._world.reset(seed=int(seed))
        self._bot = Bot(self._world) if self.wants_expert else None
        self._state = self._look(view, None)
        return replace(self._state, goal=view["mission"], rules=self._rules, success=False)

    def step(self, action: str) -> TimeStep:
        if action not in self._actions:
            return self._state
        view, reward, terminated, truncated, _info = self._world.step(ACTIONS.index(action))
        self._state = self._look(view, ACTIONS.index(action))
        success = float(reward) > 0
        return replace(
            self._state,
            # A reward that depended on the clock would make SHADOW separate states that are the same.
            reward=SUCCESS_REWARD if success else 0.0,
            terminated=bool(terminated),
            truncated=bool(truncated),
            success=success,
            score=float(reward),
        )

    def close(self) -> None:
        self._world.close()

    def _look(self, view: dict[str, Any], last_action: int | None) -> TimeStep:
        if self._caption:
            state = TimeStep(self._caption(view["image"]), self._actions, score=0.0)
        else:
            frame = self._world.get_frame(tile_size=_TILE_PIXELS, agent_pov=True)  # type: ignore[attr-defined]
            state = TimeStep("", self._actions, score=0.0, images=(frame,))
        if self._bot is None:
            return state
        advice = self._bot.advise(last_action)
        expert_action = next((name for name in self._actions if ACTIONS.index(name) == advice), None)
        return replace(state, privileged=describe_world(self._world), expert_action=expert_action)


def _find_level(level: str) -> tuple[str, str]:
    """Return the level's short name and its Gymnasium id."""
    import gymnasium
    import minigrid

    gymnasium.register_envs(minigrid)
    names = {
        gym_id: gym_id.removeprefix("BabyAI-").rpartition("-v")[0]
        for gym_id in sorted(gymnasium.registry)
        if gym_id.startswith("BabyAI-")
    }
    newest = {name: gym_id for gym_id, name in names.items()}
    gym_id = newest.get(level, level)
    if gym_id not in names:
        close = difflib.get_close_matches(str(level), newest, cutoff=0)
        raise ValueError(f"`level` is {level!r}, which is no BabyAI level. The closest are {', '.join(close)}.")
    return names[gym_id], gym_id
