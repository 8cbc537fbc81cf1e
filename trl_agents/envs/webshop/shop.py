"""The read-only data that all sessions of a suite share."""

from dataclasses import dataclass

from trl_agents.envs.webshop.nouns import TitleNouns
from trl_agents.envs.webshop.search import SearchIndex
from trl_agents.envs.webshop.store import Store


@dataclass(frozen=True)
class Shop:
    products: Store
    index: SearchIndex
    nouns: TitleNouns
