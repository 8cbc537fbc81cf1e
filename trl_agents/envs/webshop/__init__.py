"""WebShop (Yao et al. 2022), in process and without Java."""

from trl_agents.envs.webshop.suite import WebShop

__all__ = ["WebShop"]
