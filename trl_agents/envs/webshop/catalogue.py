"""Products, read from records in the format of WebShop's files."""

import random
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trl_agents.seeding import derive_seed

_DEFAULT_PRICE = 100.0
_LONGEST_ASIN = 10


@dataclass(frozen=True)
class Product:
    """A product as the shop shows and scores it.

    Attributes:
        price: What is charged. Where `price_tag` shows a range, this is one seeded draw from it.
        query: The search that the product was collected under, which stands for its type.
        instruction: The start of its synthetic goals, if it has any, which ask for `instruction_attributes`.
    """

    asin: str
    title: str
    description: str
    bullets: tuple[str, ...]
    price: float
    price_tag: str
    options: Mapping[str, tuple[str, ...]]
    attributes: tuple[str, ...]
    query: str
    categories: frozenset[str]
    instruction: str | None
    instruction_attributes: tuple[str, ...]


def read_products(
    records: Iterable[Mapping[str, Any]], annotations: Mapping[str, Mapping[str, Any]], seed: int, source: str
) -> dict[str, Product]:
    """The products by asin, in the file's order. Like the original, it skips repeats and asins that are not valid."""
    products: dict[str, Product] = {}
    for number, record in enumerate(records, start=1):
        try:
            asin = str(record["asin"])
            if asin != "nan" and len(asin) <= _LONGEST_ASIN and asin not in products:
                products[asin] = _product(asin, record, annotations.get(asin) or {}, seed)
        except KeyError as error:
            raise ValueError(f"{source}: product {number} has no field {error}.") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{source}: product {number} is not in WebShop's format ({error}).") from None
    if not products:
        raise ValueError(f"{source} has no products.")
    return products


def as_strings(value: Iterable[str] | str | None) -> tuple[str, ...]:
    """A list of strings, where the files sometimes have a lone string or null."""
    return (value,) if isinstance(value, str) else tuple(map(str, value or ()))


def as_keywords(value: Iterable[str] | str | None) -> tuple[str, ...]:
    """Attributes or nouns, in the lower case that the score looks for them in."""
    return tuple(unicodedata.normalize("NFC", word).strip().lower() for word in as_strings(value))


def _product(asin: str, record: Mapping[str, Any], annotation: Mapping[str, Any], seed: int) -> Product:
    for name in ("name", "query", "product_category"):
        if not isinstance(record[name], str):
            raise ValueError(f"its `{name}` is {record[name]!r:.40}, not text")
    prices = _prices(record.get("pricing"))
    options = {
        name.lower(): tuple(str(choice["value"]).strip().replace("/", " | ").lower() for choice in choices)
        for name, choices in (record.get("customization_options") or {}).items()
        if choices is not None
    }
    return Product(
        asin=asin,
        title=record["name"].strip(),
        description=record.get("full_description") or "",
        bullets=as_strings(record.get("small_description")),
        price=prices[0] if len(prices) == 1 else random.Random(derive_seed(seed, "price", asin)).uniform(*prices),
        price_tag=" to ".join(f"${price}" for price in prices),
        options=options,
        attributes=as_keywords(annotation.get("attributes", "DUMMY_ATTR")),
        query=record["query"].lower().strip(),
        categories=frozenset(level.strip() for level in record["product_category"].split("\u203a")),
        instruction=annotation.get("instruction"),
        instruction_attributes=as_keywords(annotation.get("instruction_attributes")),
    )


def _prices(pricing: str | float | None) -> list[float]:
    """One price, or the two ends of a range."""
    numbers = re.findall(r"\d[\d,]*(?:\.\d+)?|\.\d+", "" if pricing is None else str(pricing))
    if any(re.search(r",(?!\d{3}(?!\d))", number.rstrip(",")) for number in numbers):
        raise ValueError(f"the price {pricing!r} needs a dot before its cents")
    return [float(number.replace(",", "")) for number in numbers[:2]] or [_DEFAULT_PRICE]
