"""Looking at runs: the credit viewer's page for one, and a table and curves for several."""

from trl_agents.report.page import view
from trl_agents.report.summary import report

__all__ = ["report", "view"]
