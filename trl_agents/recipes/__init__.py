"""What the scripts under `recipes/` are made of, for use in your own."""

from trl_agents.exits import short_errors
from trl_agents.recipes.experiment import first_tasks, train_and_report
from trl_agents.recipes.presets import model_init_kwargs, parse_recipe

__all__ = ["first_tasks", "model_init_kwargs", "parse_recipe", "short_errors", "train_and_report"]
