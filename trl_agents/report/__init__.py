"""`view` makes the credit viewer's page for one run, and `report` compares several runs in a table and curves."""

from trl_agents.report.page import view
from trl_agents.report.summary import report

__all__ = ["report", "view"]
