"""The shop's search engine: BM25 over the store's index."""

from functools import lru_cache
from typing import Any

import numpy as np

from trl_agents.envs.webshop.analysis import terms
from trl_agents.envs.webshop.catalogue import Product
from trl_agents.envs.webshop.store import Store

MAX_RESULTS = 50


class SearchIndex:
    def __init__(self, store: Store) -> None:
        self._store = store
        # The episodes of a group repeat the same few searches, and an expert runs them at every step.
        self.search = lru_cache(maxsize=64)(self._search)

    def __reduce__(self) -> tuple[Any, ...]:
        return SearchIndex, (self._store,)

    def _search(self, query: str) -> tuple[Product, ...]:
        """Return the top products that match a word of the query. Ties go to the earlier product."""
        store = self._store
        scores = np.zeros(len(store), np.float32)
        starts, documents, weights = store.postings
        for term in terms(query):
            number = store.terms.find(term)
            if number is not None:
                span = slice(starts[number], starts[number + 1])
                np.add.at(scores, documents[span], weights[span])
        # A sample's 50th best score is a lower bound for the top 50, which avoids sorting a million scores.
        sample = scores[:: max(len(scores) // 20_000, 1)]
        floor = np.sort(sample)[-MAX_RESULTS] if len(sample) >= MAX_RESULTS else 0
        matches = np.flatnonzero(scores >= floor if floor else scores > 0)
        best = matches[np.argsort(-scores[matches], kind="stable")[:MAX_RESULTS]]
        return tuple(map(store.at, best.tolist()))
