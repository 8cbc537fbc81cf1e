"""The environment that plays TextWorld games."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_agents.envs.protocol import SUCCESS_REWARD
from trl_agents.envs.textworld.games import Games
from trl_agents.episodes import TimeStep

_RULES = "You are playing a text adventure."
_REFUSAL = "You can't do that."
# The input prompt and the status line, whose move counter would keep observations from ever repeating.
_STATUS = re.compile(r"\n>[^\n]*\s*\Z")


class TextWorldEnvironment:
    """Runs one TextWorld interpreter. `score` is the share of the game's points that has been won."""

    def __init__(self, games: Games, with_expert: bool) -> None:
        self._games = games
        self.wants_expert = with_expert
        self._file: Path | None = None

    def reset(self, **task: Any) -> TimeStep:
        import textworld

        file = self._games.file(**task)
        if file != self._file:
            self.close()
            wanted = ("admissible_commands", "objective", "description", "won", "lost", "score", "max_score")
            infos = textworld.EnvInfos(**dict.fromkeys(wanted, True), policy_commands=self.wants_expert)
            try:
                self._env = textworld.start(str(file), infos)
            except (ValueError, KeyError) as error:
                raise ValueError(f"{file.with_suffix('.json')} is not a TextWorld game ({error!r}).") from error
            self._file = file
            self._env.seed(1)
        state = self._env.reset()
        # The game's opening text is a banner, the objective and this description.
        self._state = self._look(state, state["description"])
        return replace(self._state, goal=_tidy(state["objective"] or ""), rules=_RULES, success=False)

    def step(self, action: str) -> TimeStep:
        # Unlisted actions are refused, since the game's parser also accepts "restart", "quit" and "save", which writes
        # a file.
        if action not in self._state.actions:
            return replace(self._state, observation=_REFUSAL)
        state, _, done = self._env.step(action)
        self._state = self._look(state, state.feedback)
        won = bool(state["won"])
        return replace(self._state, reward=SUCCESS_REWARD if won else 0.0, terminated=bool(done), success=won)

    def close(self) -> None:
        if self._file is not None:
            self._file = None
            self._env.close()

    def _look(self, state: Any, text: str) -> TimeStep:
        score = (state["score"] or 0) / (state["max_score"] or 1)
        seen = TimeStep(_tidy(_STATUS.sub("", text)), tuple(state["admissible_commands"]), score=score)
        plan = state.get("policy_commands")
        if not plan:
            return seen
        return replace(seen, privileged=f"A way to win from here: {', '.join(plan)}.", expert_action=plan[0])


def _tidy(text: str) -> str:
    return "\n".join(filter(None, map(str.strip, text.splitlines())))
