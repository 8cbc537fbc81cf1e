"""The building blocks of the scripts under `recipes/`, for use in your own scripts."""

from trl_agents._utils.exits import short_errors
from trl_agents.evaluation.tasks import take_tasks
from trl_agents.recipes.experiment import train_and_report
from trl_agents.recipes.presets import model_init_kwargs, parse_recipe
from trl_agents.recipes.warming import warm_start

__all__ = ["model_init_kwargs", "parse_recipe", "short_errors", "take_tasks", "train_and_report", "warm_start"]
