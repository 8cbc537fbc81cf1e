"""Environments: the protocol and the built-in suites. Needs no torch."""

from trl_agents.envs.babyai import BabyAI
from trl_agents.envs.protocol import Environment
from trl_agents.envs.webshop import WebShop

__all__ = ["BabyAI", "Environment", "WebShop"]
