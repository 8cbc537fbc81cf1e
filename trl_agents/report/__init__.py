"""The credit viewer: one page with a run's learning curves, and the reasons for each action's credit."""

from trl_agents.report.page import view

__all__ = ["view"]
