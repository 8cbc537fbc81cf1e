"""ALFWorld (Shridhar et al. 2021): household tasks in text."""

from trl_agents.envs.alfworld.suite import ALFWorld

__all__ = ["ALFWorld"]
