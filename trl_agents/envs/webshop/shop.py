"""What all of a suite's sessions share, and none of them changes."""

from collections.abc import Mapping
from dataclasses import dataclass

from trl_agents.envs.webshop.catalogue import Product
from trl_agents.envs.webshop.nouns import TitleNouns
from trl_agents.envs.webshop.search import SearchIndex


@dataclass(frozen=True)
class Shop:
    products: Mapping[str, Product]
    index: SearchIndex
    nouns: TitleNouns
