"""The environment that plays ALFWorld games."""

from dataclasses import replace
from typing import Any

from trl_agents._utils.hashing import derive_seed
from trl_agents.envs.alfworld.engine import Engine, View
from trl_agents.envs.alfworld.expert import Expert, read_goal
from trl_agents.envs.alfworld.games import Games
from trl_agents.envs.alfworld.searching_expert import SearchingExpert
from trl_agents.envs.protocol import SUCCESS_REWARD
from trl_agents.episodes import TimeStep

_RULES = (
    "You are doing a chore in a house. Go to a place before you use it, and open it if it is closed. You can carry one"
    " thing at a time."
)
_TASK_OPENING = "Your task is to: "


class ALFWorldEnvironment:
    def __init__(self, games: Games, engine: Engine, with_expert: bool, searching: bool = False) -> None:
        self._games = games
        self._engine = engine
        self.wants_expert = with_expert
        self._searching = searching

    def reset(self, task_id: str, **_: Any) -> TimeStep:
        game = self._games.read(task_id)
        self._goal = read_goal(game.problem) if self.wants_expert else None
        self._searcher = SearchingExpert(self._goal, derive_seed(task_id)) if self._goal and self._searching else None
        view = self._engine.start(game)
        # The task is stated only in the first observation, which soon drops out of the prompt's history.
        goal = view.text.partition(_TASK_OPENING)[2].strip()
        return replace(self._time_step(view), goal=goal, rules=_RULES, success=False)

    def step(self, action: str) -> TimeStep:
        view = self._engine.step(action)
        reward = SUCCESS_REWARD if view.won else 0.0
        return replace(self._time_step(view), reward=reward, terminated=view.won, success=view.won)

    def close(self) -> None:
        self._engine.close()

    def _time_step(self, view: View) -> TimeStep:
        actions = tuple(command for command in view.commands if command != "help")
        if self._goal is None or view.won:
            return TimeStep(view.text, actions)
        facts = self._engine.facts()
        expert = Expert(self._goal, facts, actions)
        advice = self._searcher.action(facts, actions) if self._searcher else expert.action()
        return TimeStep(view.text, actions, privileged=expert.describe(), expert_action=advice)
