"""An inverted index with Lucene's BM25 weights, as plain arrays that are built in batches and memory-mapped."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trl_agents._utils.hashing import derive_seed

_K1 = 0.9
_B = 0.4
_TERMS_IN_A_BATCH = 4_000_000
_CHUNK_CACHE_SIZE = 2_000_000


class Lookup(NamedTuple):
    """Maps strings to numbers by binary search over their sorted 63-bit hashes."""

    hashes: NDArray[np.int64]
    numbers: NDArray[np.int64]

    @classmethod
    def of(cls, keys: Iterable[str]) -> "Lookup":
        hashes = np.fromiter(map(derive_seed, keys), np.int64)
        order = hashes.argsort()
        return cls(hashes[order], order)

    def find(self, key: str) -> int | None:
        wanted = derive_seed(key)
        place = self.hashes.searchsorted(wanted)
        return int(self.numbers[place]) if place < len(self.hashes) and self.hashes[place] == wanted else None


class Postings(NamedTuple):
    """Term number t occurs in `documents[starts[t]:starts[t + 1]]`, with the same slice of `weights`."""

    starts: NDArray[np.int64]
    documents: NDArray[np.int32]
    weights: NDArray[np.float32]


class IndexBuilder:
    """Builds the index one document at a time. `analyse` returns the terms of a text without white space."""

    def __init__(self, analyse: Callable[[str], Sequence[str]]) -> None:
        self._chunks = _Chunks(analyse)
        self._lengths = array("q")
        self._terms = array("q")
        self._counted = 0
        self._batches: list[tuple[NDArray, NDArray, NDArray]] = []

    def add(self, text: str) -> None:
        before = len(self._terms)
        self._terms.extend(chain.from_iterable(map(self._chunks.__getitem__, text.split())))
        self._lengths.append(len(self._terms) - before)
        if len(self._terms) > _TERMS_IN_A_BATCH:
            self._count()

    def finish(self) -> tuple[Lookup, Postings]:
        self._count()
        vocabulary = self._chunks.vocabulary
        lengths = np.array(self._lengths)
        frequencies = sum(np.bincount(terms, minlength=len(vocabulary)) for terms, _, _ in self._batches)
        starts = np.concatenate([[0], np.cumsum(frequencies)])
        idf = np.log1p((len(lengths) - frequencies + 0.5) / (frequencies + 0.5))
        norms = _K1 * (1 - _B + _B * _rounded(lengths) / (lengths.mean() or 1))
        postings = Postings(starts, np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32))
        ends = starts[:-1].copy()
        while self._batches:
            terms, documents, counts = self._batches.pop(0)
            places = ends[terms] + np.arange(len(terms)) - terms.searchsorted(terms)
            postings.documents[places] = documents
            postings.weights[places] = idf[terms] * counts / (counts + norms[documents])
            ends += np.bincount(terms, minlength=len(ends))
        return Lookup.of(vocabulary), postings

    def _count(self) -> None:
        """Convert the pending terms into a batch of (term, document, count), sorted by term."""
        documents = np.repeat(np.arange(self._counted, len(self._lengths)), self._lengths[self._counted :])
        pairs, counts = np.unique(np.array(self._terms, np.int64) << 32 | documents, return_counts=True)
        self._batches.append(((pairs >> 32).astype(np.int32), pairs.astype(np.int32), counts.astype(np.int32)))
        self._terms = array("q")
        self._counted = len(self._lengths)


class _Chunks(dict[str, tuple[int, ...]]):
    """A cache of the term numbers of each run of characters between spaces. Most repeat, and analysis is slow."""

    def __init__(self, analyse: Callable[[str], Sequence[str]]) -> None:
        self._analyse = analyse
        self.vocabulary: dict[str, int] = {}

    def __missing__(self, chunk: str) -> tuple[int, ...]:
        if len(self) > _CHUNK_CACHE_SIZE:
            self.clear()
        self[chunk] = tuple(self.vocabulary.setdefault(term, len(self.vocabulary)) for term in self._analyse(chunk))
        return self[chunk]


def _rounded(lengths: NDArray) -> NDArray:
    """Round document lengths as Lucene does to store each in one byte. The rounding decides close rankings."""
    excess = np.maximum(lengths - 24, 0)
    dropped_bits = np.maximum(np.frexp(excess)[1] - 4, 0)
    return lengths - excess + (excess >> dropped_bits << dropped_bits)
