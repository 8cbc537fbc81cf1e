"""Evaluation on a fixed set of tasks, each played once for each seed, with intervals."""

from trl_agents.evaluation.comparison import compare
from trl_agents.evaluation.results import Evaluation
from trl_agents.evaluation.running import evaluate
from trl_agents.policy.backends.endpoint import Endpoint

__all__ = ["Endpoint", "Evaluation", "compare", "evaluate"]
