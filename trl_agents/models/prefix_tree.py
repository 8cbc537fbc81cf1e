"""Token sequences merged into a trie, so that a shared prefix is computed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trl_agents.episodes import Query

ROOT = -1


class PrefixTree:
    """A trie of tokens. Nodes are numbered as they are added, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self.children: dict[tuple[int, int], int] = {}

    @classmethod
    def of(cls, sequences: Iterable[Iterable[int]]) -> "PrefixTree":
        tree = cls()
        for sequence in sequences:
            tree.add(sequence)
        return tree

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Iterable[int], parent: int = ROOT) -> list[int]:
        """Add a sequence below `parent`, and return its nodes."""
        path = []
        for token in tokens:
            node = self.children.setdefault((parent, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.parents.append(parent)
                self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
            path.append(node)
            parent = node
        return path

    def add_query(self, query: Query) -> list[int]:
        """Add a query, and return the node that predicts each token of its replies, reply after reply."""
        end = self.add(query.prompt)[-1]
        # A reply's last token predicts nothing that is scored, so it is never fed to the model.
        return [node for reply in query.replies for node in (end, *self.add(reply[:-1], end))]

    def ancestors(self) -> NDArray[np.bool_]:
        """The attention mask: [i, j] is true if j is i or one of its ancestors."""
        mask = np.eye(len(self), dtype=np.bool_)
        for node, parent in enumerate(self.parents):
            if parent != ROOT:
                mask[node, :node] = mask[parent, :node]
        return mask


@dataclass(frozen=True)
class Packing:
    """How queries are put into forward passes.

    Attributes:
        max_queries, max_tokens: The most in one pass. A query with more tokens gets a pass of its own.
        share_prefixes: A pass is a prefix tree, and not a padded row for each reply.
        merge_equal: Equal queries are computed once.
    """

    max_queries: int
    max_tokens: int
    share_prefixes: bool = True
    merge_equal: bool = True

    def ordered(self, queries: Iterable[Query]) -> list[Query]:
        """Each beside those with which it shares the most."""
        return sorted(set(queries) if self.merge_equal else queries, key=lambda query: (query.prompt, query.replies))

    def cut(self, queries: Iterable[Query]) -> Iterator[Sequence[Query]]:
        tree, members = PrefixTree(), list[Query]()
        for query in self.ordered(queries):
            if self.share_prefixes:
                tree.add_query(query)
            tokens = len(tree) if self.share_prefixes else padded_size([*members, query])
            if members and (len(members) == self.max_queries or tokens > self.max_tokens):
                yield members
                tree, members = PrefixTree(), []
                tree.add_query(query)
            members.append(query)
        if members:
            yield members


def padded_size(queries: Sequence[Query]) -> int:
    """The tokens of a pass in which each reply has a padded row of its own."""
    lengths = [len(query.prompt) + len(reply) - 1 for query in queries for reply in query.replies]
    return len(lengths) * max(lengths)
