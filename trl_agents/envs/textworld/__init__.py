"""TextWorld (Côté et al. 2018): generated text adventures, and users' own game files."""

from trl_agents.envs.textworld.suite import TextWorld

__all__ = ["TextWorld"]
