"""The shop's search engine: BM25, with text analysed the way Lucene does it for the original."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import regex

from trl_agents.envs.webshop.catalogue import Product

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
_K1, _B = 0.9, 0.4


class SearchIndex:
    def __init__(self, products: Iterable[Product]) -> None:
        import bm25s

        self._products = list(products)
        self._bm25 = bm25s.BM25(k1=_K1, b=_B, method="lucene")
        documents = [_terms(_document(product)) for product in self._products]
        self._bm25.index(documents, show_progress=False)
        _use_rounded_lengths(self._bm25.scores, np.array([len(document) for document in documents]))

    def search(self, query: str) -> list[Product]:
        """The best products among those that match a word of the query. Ties go to the earlier product."""
        terms = [term for term in _terms(query) if term in self._bm25.vocab_dict]
        if not terms:
            return []
        scores = self._bm25.get_scores(terms)
        matches = np.flatnonzero(scores > 0)
        best = matches[np.argsort(-scores[matches], kind="stable")[:MAX_RESULTS]]
        return [self._products[index] for index in best]


def words(text: str) -> list[str]:
    """Lower-case words, less possessive endings and stop words."""
    found = (_POSSESSIVE.sub("", match[0]) for match in _WORD.finditer(unicodedata.normalize("NFC", text).lower()))
    return [word for word in found if word not in STOP_WORDS]


def _terms(text: str) -> list[str]:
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


def _use_rounded_lengths(matrix: dict[str, np.ndarray], lengths: np.ndarray) -> None:
    """Lucene keeps a document's length in one byte, which decides close rankings. Redo bm25s's scores with that.

    A score is idf * tf / (tf + norm), so 1 / score - 1 / idf is proportional to the norm.
    """
    excess = np.maximum(lengths - 24, 0)
    dropped_bits = np.maximum(np.frexp(excess)[1] - 4, 0)
    rounded = lengths - excess + (excess >> dropped_bits << dropped_bits)
    change = (1 - _B + _B * rounded / lengths.mean()) / (1 - _B + _B * lengths / lengths.mean())
    frequencies = np.diff(matrix["indptr"])
    idf = np.repeat(np.log1p((len(lengths) - frequencies + 0.5) / (frequencies + 0.5)), frequencies)
    matrix["data"][:] = 1 / (1 / idf + (1 / matrix["data"] - 1 / idf) * change[matrix["indices"]])


def _document(product: Product) -> str:
    options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], options])
