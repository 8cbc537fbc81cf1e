"""Products, read from records in the format of WebShop's files."""

import math
import random
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trl_agents._utils.hashing import derive_seed

_DEFAULT_PRICE = 100.0
_LONGEST_ASIN = 10


@dataclass(frozen=True)
class Product:
    """A product as the shop shows and scores it.

    Attributes:
        price: The price charged. If `price_tag` shows a range, this is a seeded draw from that range.
        query: The search query that the product was scraped under, which serves as its type.
        instruction: The opening text of its synthetic goals, if it has any. They ask for `instruction_attributes`.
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
    records: Iterable[Mapping[str, Any]], annotations: Mapping[str, Mapping[str, Any]], source: str
) -> Iterator[tuple[Product, list[Any]]]:
    """Yield each product at its lowest price, with the JSON-serializable fields that `restore_product` needs.

    As in the original, duplicates and invalid asins are skipped.
    """
    seen = set()
    for number, record in enumerate(records, start=1):
        try:
            asin = str(record["asin"])
            if asin == "nan" or len(asin) > _LONGEST_ASIN or asin in seen:
                continue
            fields = _fields(asin, record, annotations.get(asin) or {})
        except KeyError as error:
            raise ValueError(f"{source}: product {number} has no field {error}.") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{source}: product {number} is not in WebShop's format ({error}).") from None
        seen.add(asin)
        yield restore_product(fields, seed=None), fields
    if not seen:
        raise ValueError(f"{source} has no products.")


def restore_product(fields: list[Any], seed: int | None) -> Product:
    asin, title, description, bullets, prices, options, attributes, query, categories, instruction, asked_for = fields
    fixed = len(prices) == 1 or seed is None
    return Product(
        asin=asin,
        title=title,
        description=description,
        bullets=tuple(bullets),
        price=prices[0] if fixed else random.Random(derive_seed(seed or 0, "price", asin)).uniform(*prices),
        price_tag=" to ".join(f"${price}" for price in prices),
        options={name: tuple(values) for name, values in options.items()},
        attributes=tuple(attributes),
        query=query,
        categories=frozenset(categories),
        instruction=instruction,
        instruction_attributes=tuple(asked_for),
    )


def as_strings(value: Iterable[str] | str | None) -> tuple[str, ...]:
    """Return a tuple of strings from a field that the files give as a list, a single string or null."""
    return (value,) if isinstance(value, str) else tuple(map(str, value or ()))


def as_keywords(value: Iterable[str] | str | None) -> tuple[str, ...]:
    """Normalize attributes or nouns to the lower case that the score matches them in."""
    return tuple(unicodedata.normalize("NFC", word).strip().lower() for word in as_strings(value))


def _fields(asin: str, record: Mapping[str, Any], annotation: Mapping[str, Any]) -> list[Any]:
    for name in ("name", "query", "product_category"):
        if not isinstance(record[name], str):
            raise ValueError(f"its `{name}` is {record[name]!r:.40}, not text")
    options = {
        name.lower(): tuple(str(choice["value"]).strip().replace("/", " | ").lower() for choice in choices)
        for name, choices in (record.get("customization_options") or {}).items()
        if choices is not None
    }
    return [
        asin,
        record["name"].strip(),
        record.get("full_description") or "",
        as_strings(record.get("small_description")),
        _prices(record.get("pricing")),
        options,
        as_keywords(annotation.get("attributes", "DUMMY_ATTR")),
        record["query"].lower().strip(),
        [level.strip() for level in record["product_category"].split("\u203a")],
        annotation.get("instruction"),
        as_keywords(annotation.get("instruction_attributes")),
    ]


def _prices(pricing: str | float | None) -> list[float]:
    """Return one price, or the two ends of a price range."""
    numbers = re.findall(r"\d[\d,]*(?:\.\d+)?|\.\d+", "" if pricing is None else str(pricing))
    if any(re.search(r",(?!\d{3}(?!\d))", number.rstrip(",")) for number in numbers):
        raise ValueError(f"the price {pricing!r} needs a dot before its cents")
    return [float(number.replace(",", "")) for number in numbers[:2]] or [_DEFAULT_PRICE]


def count_synthetic_goals(product: Product) -> int:
    """Return the product's number of synthetic goals, which is one for each combination of its options."""
    return 0 if product.instruction is None else math.prod(map(len, product.options.values()))
