"""WebShop's goals, as task rows, and their splits."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from trl_agents.envs.webshop.catalogue import Product, as_strings
from trl_agents.seeding import derive_seed

Task = dict[str, Any]

NO_PRICE_CAP = 1_000_000.0
_SHUFFLE_SEED = 233
_HELD_OUT = 500


def synthetic_goals(products: Mapping[str, Product], seed: int) -> Iterator[Task]:
    """One goal for each combination of a product's options."""
    for product in products.values():
        if product.instruction is None:
            continue
        cap = _price_cap(product.price, derive_seed(seed, "cap", product.asin))
        names = sorted(product.options)
        for values in itertools.product(*(product.options[name] for name in names)):
            options = list(zip(names, values, strict=True))
            wanted = ", and ".join(f"{name}: {value}" for name, value in options)
            text = f"{product.instruction} with {wanted}" if wanted else product.instruction
            yield _task(product, text, product.instruction_attributes, options, cap)


def human_goals(
    products: Mapping[str, Product], instructions: Mapping[str, Sequence[Mapping[str, Any]]], seed: int
) -> Iterator[Task]:
    """The instructions that WebShop's crowd workers wrote. Their options have no names."""
    for product in products.values():
        for number, entry in enumerate(instructions.get(product.asin, ())):
            if attributes := as_strings(entry.get("instruction_attributes")):
                cap = _price_cap(product.price, derive_seed(seed, "cap", product.asin, number))
                options = [("", value) for value in as_strings(entry.get("instruction_options"))]
                yield _task(product, entry["instruction"].strip("."), attributes, options, cap)


def split_goals(goals: Iterable[Task], kind: str, split_by: str) -> dict[str, list[Task]]:
    """Shuffle once, as the original does, and number the goals. Test comes first, then validation, then train."""
    shuffled = list(goals)
    random.Random(_SHUFFLE_SEED).shuffle(shuffled)
    tasks = [{"task_id": f"{kind}/{number:08d}", **goal} for number, goal in enumerate(shuffled)]

    key = "asin" if split_by == "product" else "task_id"
    members: dict[str, list[Task]] = {}
    for task in tasks:
        members.setdefault(task[key], []).append(task)
    units = list(members.values())
    if split_by == "product":
        # In the order of their first goals, the products with hundreds of goals would all come first.
        units.sort(key=lambda unit: derive_seed(_SHUFFLE_SEED, unit[0]["asin"]))

    size = min(_HELD_OUT, len(tasks) // 5)
    splits: dict[str, list[Task]] = {"train": [], "validation": [], "test": []}
    for unit in units:
        name = next((name for name in ("test", "validation") if len(splits[name]) + len(unit) <= size), "train")
        splits[name] += unit
    return {name: sorted(split, key=lambda task: task["task_id"]) for name, split in splits.items()}


def _price_cap(price: float, seed: int) -> float:
    candidates = [float(cap) for cap in range(10, 1000, 10) if cap > price][:4]
    return max(random.Random(seed).sample(candidates, 2)) if len(candidates) >= 2 else NO_PRICE_CAP


def _task(
    product: Product, text: str, attributes: Sequence[str], options: Sequence[tuple[str, str]], cap: float
) -> Task:
    return {
        "instruction": text if cap == NO_PRICE_CAP else f"{text}, and price lower than {cap:.2f} dollars",
        "asin": product.asin,
        "attributes": list(attributes),
        "options": [{"name": name, "value": value} for name, value in options],
        "price_cap": cap,
    }
