"""Turns text into search terms, as Lucene does in the original WebShop."""

import unicodedata
from functools import lru_cache

import regex

from trl_agents.envs.webshop.catalogue import Product

_STOP_WORDS = (
    "a an and are as at be but by for if in into is it no not of on or such that the their then there these "
    "they this to was will with"
)
STOP_WORDS = frozenset(_STOP_WORDS.split())
# The subset of Unicode's word-break rules that product texts need.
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


def words(text: str) -> list[str]:
    """Return the lower-case words, without possessive endings and stop words."""
    found = (_POSSESSIVE.sub("", match[0]) for match in _WORD.finditer(unicodedata.normalize("NFC", text).lower()))
    return [word for word in found if word not in STOP_WORDS]


def terms(text: str) -> list[str]:
    return [_stem(word) for word in words(text)]


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    import Stemmer

    if len(word) < _SHORTEST_STEMMED:
        return word
    # A stemmer cannot be pickled or shared between threads, and is cheap to create.
    porter = Stemmer.Stemmer("porter", 0).stemWord
    stem = porter(word)
    # Lucene has the two rules that Porter added after his paper, so that "assembly" finds "assemble".
    if stem.endswith("bli") and regex.search("[aeiou][^aeiou]", stem[:-3]):
        return porter(stem[:-1] + "e")
    return stem[:-1] if stem.endswith("logi") and regex.search("[aeiou][^aeiou]", stem[:-4]) else stem


def document(product: Product) -> str:
    options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], options])
