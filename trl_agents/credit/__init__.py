"""Credit for each step of an episode, from comparing it with the other episodes of its group. Needs no torch."""

from trl_agents.credit.assign import assign_credit
from trl_agents.credit.protocol import Credit, CreditSettings

__all__ = ["Credit", "CreditSettings", "assign_credit"]
