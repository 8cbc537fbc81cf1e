"""Handles changes to `trainer.args` after the trainer has been created."""

from collections.abc import Sequence
from dataclasses import fields

from trl_agents._utils.files import local_path
from trl_agents.objectives.base import Objective
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.options import declaration_of
from trl_agents.trainers.player import Player


class LiveSettings:
    """Applies the settings that were changed on `trainer.args` between calls, or raises if one cannot change."""

    def __init__(self, args: AgentConfig, objectives: Sequence[Objective], player: Player) -> None:
        self._args = args
        self._objectives = objectives
        self._player = player
        self._has_reference = needs_reference(objectives)
        self._fixed = self._read_fixed()

    def sync_from_args(self) -> None:
        args = self._args
        for name, value in self._read_fixed().items():
            if value != self._fixed[name]:
                raise ValueError(f"`{name}` has been changed since the trainer was made. Make a new one to change it.")
        args.fill_unset(**args.fallbacks() | args.chosen)
        args.check()
        args.output_dir = str(local_path(args.output_dir))
        if needs_reference(self._objectives) and not self._has_reference:
            name = "beta" if args.beta else "teacher"
            raise ValueError(f"`{name}` needs a copy of the starting model, which this trainer lacks. Make a new one.")
        self._player.follow_settings()

    def _read_fixed(self) -> dict[str, str]:
        return {
            one.name: repr(getattr(self._args, one.name))
            for one in fields(self._args)
            if declaration_of(one).role.is_fixed
        }


def needs_reference(objectives: Sequence[Objective]) -> bool:
    return any(objective.needs_kl or objective.needs_reference for objective in objectives)
