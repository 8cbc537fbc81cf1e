"""The WebShop suite: one catalogue, its tasks, and a factory of sessions on it."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from datasets import Dataset, Features, List, Value

from trl_agents.checks import check_choice
from trl_agents.envs.webshop import files
from trl_agents.envs.webshop.catalogue import Product, read_products
from trl_agents.envs.webshop.demo_shop import demo_records
from trl_agents.envs.webshop.environment import WebShopEnvironment
from trl_agents.envs.webshop.goals import human_goals, split_goals, synthetic_goals
from trl_agents.envs.webshop.nouns import TitleNouns
from trl_agents.envs.webshop.search import SearchIndex
from trl_agents.envs.webshop.shop import Shop

_TASK_FEATURES = Features(
    {
        "task_id": Value("string"),
        "instruction": Value("string"),
        "asin": Value("string"),
        "attributes": List(Value("string")),
        "options": List({"name": Value("string"), "value": Value("string")}),
        "price_cap": Value("float64"),
    }
)


class WebShop:
    """The 1,000-product WebShop: a factory of environments that share one catalogue, and their tasks.

    Args:
        data_dir: A folder with the benchmark's files. If None, they are downloaded from the Hub and checked.
        goals: "synthetic" (made from templates, as in the SHADOW paper) or "human" (written by crowd workers).
        split_by: "goal" is the published split, in which most test products are in train too. "product" keeps each
            product in one split.
        reward: "success" pays 10 for a score of 1, and otherwise 0. "score" pays the graded score.
        pages: "original" is the benchmark's text. "compact" has a field on each line and does not repeat the goal.
        seed: Decides the prices that are drawn from a range, and the goals' price caps.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        goals: str = "synthetic",
        split_by: str = "goal",
        reward: str = "success",
        pages: str = "original",
        seed: int = 0,
    ) -> None:
        check_choice("goals", goals, ("synthetic", "human"))
        self._set_options(split_by, reward, pages, seed)
        self._goals: str | None = goals
        folder = None if data_dir is None else Path(data_dir).expanduser()
        product_file = files.locate(files.PRODUCTS, folder)
        annotations = files.read_json(files.locate(files.ATTRIBUTES, folder), dict)
        products = read_products(files.read_json(product_file, list), annotations, seed, str(product_file))
        noun_file = product_file.with_name(files.TITLE_NOUNS)
        nouns = files.read_json(noun_file, dict) if noun_file.is_file() else {}
        written = files.read_json(files.locate(files.HUMAN_INSTRUCTIONS, folder), dict) if goals == "human" else None
        self._stock(products, nouns, written)

    @classmethod
    def demo(
        cls, *, split_by: str = "goal", reward: str = "success", pages: str = "original", seed: int = 0
    ) -> "WebShop":
        """A built-in shop of 60 made-up products with short titles, on the same engine. It needs no download."""
        suite = cls.__new__(cls)
        suite._set_options(split_by, reward, pages, seed)
        suite._goals = None
        records, annotations, nouns = demo_records()
        suite._stock(read_products(records, annotations, seed, "the demo shop"), nouns, None)
        return suite

    def __repr__(self) -> str:
        options = f"split_by={self._split_by!r}, reward={self._reward!r}, pages={self._pages!r}, seed={self._seed}"
        return f"WebShop.demo({options})" if self._goals is None else f"WebShop(goals={self._goals!r}, {options})"

    def __call__(self) -> WebShopEnvironment:
        return WebShopEnvironment(self._shop, self._reward, self._pages, self._with_expert)

    def with_expert(self) -> Self:
        """A copy whose environments also tell a critic the wanted product, the options picked and an expert's move."""
        suite = copy.copy(self)
        suite._with_expert = True
        return suite

    def tasks(self, split: str) -> Dataset:
        """The goals of "train", "validation" or "test", in the benchmark's order. No goal is in two splits."""
        check_choice("split", split, self._splits)
        tasks = self._splits[split]
        return Dataset.from_dict({name: [task[name] for task in tasks] for name in _TASK_FEATURES}, _TASK_FEATURES)

    @property
    def noun_source(self) -> str:
        """Where the score gets title nouns: "list" or "spacy" give the original's scores, "words" nearly so."""
        return self._shop.nouns.source

    def _set_options(self, split_by: str, reward: str, pages: str, seed: int) -> None:
        check_choice("split_by", split_by, ("goal", "product"))
        check_choice("reward", reward, ("success", "score"))
        check_choice("pages", pages, ("original", "compact"))
        self._split_by, self._reward, self._pages, self._seed = split_by, reward, pages, seed
        self._with_expert = False

    def _stock(
        self, products: Mapping[str, Product], nouns: Mapping[str, Sequence[str]], written: Mapping[str, Any] | None
    ) -> None:
        self._shop = Shop(products, SearchIndex(products.values()), TitleNouns(products, nouns))
        if written is None:
            self._splits = split_goals(synthetic_goals(products, self._seed), "synthetic", self._split_by)
        else:
            self._splits = split_goals(human_goals(products, written, self._seed), "human", self._split_by)
