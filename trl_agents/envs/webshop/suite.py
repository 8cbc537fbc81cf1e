"""The WebShop suite: one catalogue, its tasks, and a factory of sessions on it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
from datasets import Dataset, Features, List, Value
from filelock import FileLock

from trl_agents._utils.checks import check_choice
from trl_agents._utils.files import replacing
from trl_agents.envs.caches import cache_folder
from trl_agents.envs.suite import Suite
from trl_agents.envs.webshop import files, store
from trl_agents.envs.webshop.demo_shop import demo_records
from trl_agents.envs.webshop.environment import WebShopEnvironment
from trl_agents.envs.webshop.goals import SPLITS, Goals, Task
from trl_agents.envs.webshop.nouns import TitleNouns
from trl_agents.envs.webshop.search import SearchIndex
from trl_agents.envs.webshop.shop import Shop

# The numbers of validation and test goals. The full shop uses the original's numbers.
_HELD_OUT = {"small": (500, 500), "full": (1000, 500)}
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


class WebShop(Suite):
    """WebShop: a factory of environments that share one catalogue, and their tasks.

    Args:
        data_dir: A folder with the benchmark's files. If None, they are downloaded from the Hub and verified. The
            files are `items_shuffle_1000.json` and `items_ins_v2_1000.json`, or `items_shuffle.json` and
            `items_ins_v2.json` for the full catalogue; `items_human_ins.json` for human goals; and optionally
            `title_nouns.json`, which maps each asin to its title's nouns.
        catalogue: "small" is the 1,000 products of the SHADOW paper. "full" is all 1.18 million.
        goals: "synthetic" (made from templates, as in the SHADOW paper) or "human" (written by crowd workers).
        split_by: "goal" is the published split, in which most test products are in train too. "product" keeps each
            product in one split.
        reward: "success" pays 10 for a score of 1, and otherwise 0. "score" pays the graded score.
        pages: "original" is the benchmark's text. "compact" has a field on each line and does not repeat the goal.
        seed: The seed for prices that are drawn from a range, and for the goals' price caps.
        cache_dir: Where the full catalogue's index is cached. By default `~/.cache/trl_agents/webshop`.
    """

    # The SHADOW paper's limits, for evaluating a model that has no saved settings.
    limits: ClassVar[Mapping[str, int]] = {"max_episode_steps": 15, "max_prompt_length": 4096}

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        catalogue: str = "small",
        goals: str = "synthetic",
        split_by: str = "goal",
        reward: str = "success",
        pages: str = "original",
        seed: int = 0,
        cache_dir: str | Path | None = None,
    ) -> None:
        check_choice("catalogue", catalogue, files.CATALOGUES)
        check_choice("goals", goals, ("synthetic", "human"))
        self._set_options(split_by, reward, pages, seed)
        self._arguments: str | None = f"catalogue={catalogue!r}, goals={goals!r}"
        folder = None if data_dir is None else Path(data_dir).expanduser()
        product_file, attribute_file = (files.locate(name, folder) for name in files.CATALOGUES[catalogue])
        written = files.read_json(files.locate(files.HUMAN_INSTRUCTIONS, folder), dict) if goals == "human" else None
        if catalogue == "full":
            products = store.cached(product_file, attribute_file, cache_folder("webshop", cache_dir), seed)
        else:
            records = files.read_json(product_file, list)
            annotations = files.read_json(attribute_file, dict)
            products = store.in_memory(records, annotations, seed, str(product_file))
        noun_file = product_file.with_name(files.TITLE_NOUNS)
        self._stock(products, files.read_json(noun_file, dict) if noun_file.is_file() else {}, written, catalogue)

    @classmethod
    def demo(
        cls, *, split_by: str = "goal", reward: str = "success", pages: str = "original", seed: int = 0
    ) -> "WebShop":
        """Return a built-in shop of 60 synthetic products with short titles. It needs no download."""
        suite = cls.__new__(cls)
        suite._set_options(split_by, reward, pages, seed)
        suite._arguments = None
        records, annotations, nouns = demo_records()
        suite._stock(store.in_memory(records, annotations, seed, "the demo shop"), nouns, None, "small")
        return suite

    def __repr__(self) -> str:
        options = f"split_by={self._split_by!r}, reward={self._reward!r}, pages={self._pages!r}, seed={self._seed}"
        return f"WebShop.demo({options})" if self._arguments is None else f"WebShop({self._arguments}, {options})"

    def __call__(self) -> WebShopEnvironment:
        return WebShopEnvironment(self._shop, self._reward, self._pages, self.wants_expert)

    def tasks(self, split: str) -> Dataset:
        """Return the goals of "train", "validation" or "test" in the benchmark's order. No goal is in two splits."""
        check_choice("split", split, SPLITS)
        rows = self._goals.rows(split)
        folder = self._shop.products.folder
        if folder is None or self._goals.kind == "human":
            return Dataset(pa.Table.from_pylist(list(rows), _TASK_FEATURES.arrow_schema))
        path = folder / f"goals-{self._split_by}-{self._seed}-{split}.arrow"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _write(rows, path)
        return Dataset.from_file(str(path))

    def data_version(self, tasks: Iterable[Mapping[str, Any]]) -> str:
        """Return the source of title nouns and a checksum of the whole catalogue, as a search can find any product."""
        return f"{self._shop.products.checksum()}, nouns from {self.noun_source}"

    @property
    def noun_source(self) -> str:
        """Where the score gets title nouns: "list" or "spacy" give the original's scores, "words" nearly so."""
        return self._shop.nouns.source

    def _set_options(self, split_by: str, reward: str, pages: str, seed: int) -> None:
        check_choice("split_by", split_by, ("goal", "product"))
        check_choice("reward", reward, ("success", "score"))
        check_choice("pages", pages, ("original", "compact"))
        self._split_by = split_by
        self._reward = reward
        self._pages = pages
        self._seed = seed

    def _stock(
        self, products: store.Store, nouns: Mapping[str, Sequence[str]], written: Mapping[str, Any] | None, size: str
    ) -> None:
        self._shop = Shop(products, SearchIndex(products), TitleNouns(products, nouns))
        self._goals = Goals(products, written, self._split_by, _HELD_OUT[size], self._seed)


def _write(rows: Iterable[Task], path: Path) -> None:
    """Write the rows to an Arrow file in batches, since they may not fit in memory."""
    remaining = iter(rows)
    schema = _TASK_FEATURES.arrow_schema
    with replacing(path) as partial, pa.ipc.new_stream(partial, schema) as writer:
        while True:
            batch = list(islice(remaining, 10_000))
            if not batch:
                break
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
