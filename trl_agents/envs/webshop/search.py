"""The shop's search engine: BM25, with text analysed the way Lucene does it for the original."""

import unicodedata
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import regex

from trl_agents.envs.webshop.catalogue import Product

if TYPE_CHECKING:
    from trl_agents.envs.webshop.store import Store

MAX_RESULTS = 50

STOP_WORDS = frozenset(
    [
        "a",
        "an",
        "and",
        "are",
        "as",
        "at",
        "be",
        "but",
        "by",
        "for",
        "if",
        "in",
        "into",
        "is",
        "it",
        "no",
        "not",
        "of",
        "on",
        "or",
        "such",
        "that",
        "the",
        "their",
        "then",
        "there",
        "these",
        "they",
        "this",
        "to",
        "was",
        "will",
        "with",
    ]
)
# Unicode's word breaks, as far as product texts need them.
_WORD = regex.compile(
    r"""(?xV1)
    \p{Extended_Pictographic} | [\p{Han}\p{Hiragana}]       # each is a word of its own
    | (?&run) (?: (?: (?<=\p{L}) [.:'\u2018\u2019] (?=\p{L})  # these marks join letters,
                    | (?<=\d) [.,;'\u2018\u2019] (?=\d) )     # and these join digits
                  (?&run) )*
    (?(DEFINE) (?P<run> _* [[\p{L}\d]--[\p{Han}\p{Hiragana}]] [[\p{L}\p{M}\p{Cf}\d_]--[\p{Han}\p{Hiragana}]]* ))
    """
)
_POSSESSIVE = regex.compile(r"['\u2019]s$")
_SHORTEST_STEMMED = 3


class SearchIndex:
    def __init__(self, store: "Store") -> None:
        self._store = store
        # The episodes of a group make the same few searches, and an expert makes them at every step.
        self.search = lru_cache(maxsize=64)(self._search)

    def __reduce__(self) -> tuple[Any, ...]:
        return SearchIndex, (self._store,)

    def _search(self, query: str) -> tuple[Product, ...]:
        """The best products among those that match a word of the query. Ties go to the earlier product."""
        store, scores = self._store, np.zeros(len(self._store), np.float32)
        starts, documents, weights = store.postings
        for term in terms(query):
            if (number := store.terms.find(term)) is not None:
                span = slice(starts[number], starts[number + 1])
                np.add.at(scores, documents[span], weights[span])
        # The 50th best of a sample is a floor for the 50 best of all, and spares sorting a million scores.
        sample = scores[:: max(len(scores) // 20_000, 1)]
        floor = np.sort(sample)[-MAX_RESULTS] if len(sample) >= MAX_RESULTS else 0
        matches = np.flatnonzero(scores >= floor if floor else scores > 0)
        best = matches[np.argsort(-scores[matches], kind="stable")[:MAX_RESULTS]]
        return tuple(map(store.at, best.tolist()))


def words(text: str) -> list[str]:
    """Lower-case words, less possessive endings and stop words."""
    found = (_POSSESSIVE.sub("", match[0]) for match in _WORD.finditer(unicodedata.normalize("NFC", text).lower()))
    return [word for word in found if word not in STOP_WORDS]


def terms(text: str) -> list[str]:
    return [_stem(word) for word in words(text)]


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    import Stemmer

    if len(word) < _SHORTEST_STEMMED:
        return word
    # A stemmer can be neither pickled nor shared between threads, and costs next to nothing to make.
    porter = Stemmer.Stemmer("porter", 0).stemWord
    stem = porter(word)
    # Lucene has the two rules that Porter added after his paper, so that "assembly" finds "assemble".
    if stem.endswith("bli") and regex.search("[aeiou][^aeiou]", stem[:-3]):
        return porter(stem[:-1] + "e")
    return stem[:-1] if stem.endswith("logi") and regex.search("[aeiou][^aeiou]", stem[:-4]) else stem


def document(product: Product) -> str:
    options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], options])
