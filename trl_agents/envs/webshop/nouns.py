"""The nouns of product titles, which the score uses to tell whether a purchase is the right type of product."""

import importlib.util
import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from trl_agents.envs.webshop.analysis import words
from trl_agents.envs.webshop.catalogue import Product, as_keywords
from trl_agents.envs.webshop.files import TITLE_NOUNS

logger = logging.getLogger(__name__)

_SPACY_MODEL = "en_core_web_sm"


class TitleNouns:
    """Gets a title's nouns from a list, or else from spaCy as in the original, or else uses all but stop words.

    Attributes:
        source: "list", "spacy" or "words": the least exact of the three that this catalogue needs.
    """

    def __init__(self, products: Mapping[str, Product], listed: Mapping[str, Sequence[str]]) -> None:
        self._known: dict[str, Sequence[str]] = {asin: as_keywords(nouns) for asin, nouns in listed.items()}
        if products.keys() <= listed.keys():
            self.source = "list"
        elif all(importlib.util.find_spec(package) for package in ("spacy", _SPACY_MODEL)):
            self.source = "spacy"
        else:
            self.source = "words"
            _warn_of_plain_words()

    def __call__(self, product: Product) -> Sequence[str]:
        if product.asin not in self._known:
            if self.source == "spacy":
                tokens = _spacy_pipeline()(product.title)
                self._known[product.asin] = [t.text.lower() for t in tokens if t.pos_ in ("NOUN", "PROPN")]
            else:
                self._known[product.asin] = words(product.title)
        return self._known[product.asin]


@cache
def _spacy_pipeline() -> Any:
    import spacy

    return spacy.load(_SPACY_MODEL)


@cache
def _warn_of_plain_words() -> None:
    logger.warning(
        "WebShop compares titles by their plain words, not their nouns, so the score for buying a wrong product can "
        f"differ from the original's. For exact scores, install spaCy and {_SPACY_MODEL}, or put {TITLE_NOUNS} in "
        "`data_dir`."
    )
