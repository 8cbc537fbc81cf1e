"""What all of a suite's sessions share, and none of them changes."""

from dataclasses import dataclass

from trl_agents.envs.webshop.nouns import TitleNouns
from trl_agents.envs.webshop.search import SearchIndex
from trl_agents.envs.webshop.store import Store


@dataclass(frozen=True)
class Shop:
    products: Store
    index: SearchIndex
    nouns: TitleNouns
