"""Token sequences merged into a trie, so that a shared prefix is computed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import ne

import numpy as np
from numpy.typing import NDArray

from trl_agents.episodes import Query, TokenIds, image_tokens

ROOT = -1


class PrefixTree:
    """A trie of tokens. Nodes are numbered as they are added, so a parent always comes before its children.

    The new tokens of one `add` are a run of consecutive nodes, which is compared and stored in one piece.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._run_ends: list[int] = []
        # Maps a parent and a token to the first node of the run that starts with that token.
        self._branches: dict[tuple[int, int], int] = {}
        # For each prompt: its last node, and the nodes that predict the tokens of each of its replies.
        self._queries: dict[TokenIds, tuple[int, dict[TokenIds, list[int]]]] = {}

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int]]) -> "PrefixTree":
        tree = cls()
        for sequence in sequences:
            tree.add(sequence)
        return tree

    def __len__(self) -> int:
        return len(self.tokens)

    def match(self, tokens: Sequence[int], parent: int = ROOT) -> list[int]:
        """Return the nodes of the longest prefix of `tokens` that is stored below `parent`."""
        path: list[int] = []
        while len(path) < len(tokens):
            done = len(path)
            node = parent + 1
            token = tokens[done]
            continues_run = parent != ROOT and node < self._run_ends[parent] and self.tokens[node] == token
            if not continues_run:
                node = self._branches.get((parent, token), ROOT)
            if node == ROOT:
                break
            run = self.tokens[node : min(self._run_ends[node], node + len(tokens) - done)]
            length = next(compress(count(), map(ne, run, tokens[done : done + len(run)])), len(run))
            path += range(node, node + length)
            parent = path[-1]
        return path

    def add(self, tokens: Sequence[int], parent: int = ROOT) -> list[int]:
        """Add a sequence below `parent`, and return its nodes."""
        path = self.match(tokens, parent)
        rest = tokens[len(path) :]
        if rest:
            parent = path[-1] if path else parent
            start = len(self.tokens)
            depth = 0 if parent == ROOT else self.depths[parent] + 1
            self._branches[parent, rest[0]] = start
            self.tokens += rest
            self.depths += range(depth, depth + len(rest))
            self._run_ends += [len(self.tokens)] * len(rest)
            path += range(start, len(self.tokens))
        return path

    def runs(self) -> list[tuple[int, int, int]]:
        """Return (parent, start, end) for each run, in node order. `end` is exclusive."""
        return [(parent, start, self._run_ends[start]) for (parent, _), start in self._branches.items()]

    def add_query(self, query: Query) -> list[int]:
        """Add a query, and return the node that predicts each token of its replies, reply after reply."""
        if query.prompt not in self._queries:
            last_node = self.add(query.prompt)[-1]
            self._queries[query.prompt] = (last_node, {})
        end, predictors = self._queries[query.prompt]
        nodes = []
        for reply in query.replies:
            if reply not in predictors:
                # A reply's last token predicts nothing that is scored, so it is never fed to the model.
                predictors[reply] = [end, *self.add(reply[:-1], end)]
            nodes += predictors[reply]
        return nodes

    def spans(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Number the nodes depth first, and return each node's number and the exclusive end of its subtree.

        Node j is node i or one of its ancestors if `starts[j] <= starts[i] < ends[j]`.
        """
        runs = self.runs()
        # The total size of the runs that branch off each node. The last entry belongs to the root.
        branch_sizes = [0] * (len(self) + 1)
        sizes = [0] * len(self)
        for parent, start, end in reversed(runs):
            size = 0
            for node in range(end - 1, start - 1, -1):
                size += branch_sizes[node] + 1
                sizes[node] = size
            branch_sizes[parent] += size
        # A run is numbered consecutively, and the branches of a node come at the end of that node's span.
        starts = [0] * len(self)
        free = [0] * (len(self) + 1)
        for parent, start, end in runs:
            first = free[parent]
            free[parent] += sizes[start]
            for number, node in enumerate(range(start, end), first):
                starts[node] = number
                free[node] = number + sizes[node] - branch_sizes[node]
        return np.array(starts, np.int64), np.add(starts, sizes, dtype=np.int64)


@dataclass(frozen=True)
class Packing:
    """The rules for batching queries into forward passes.

    Attributes:
        max_queries, max_tokens: The limits of one pass. A query with more tokens gets a pass of its own.
        share_prefixes: Whether a pass is a prefix tree instead of one padded row per reply.
        merge_equal: Whether duplicate queries are computed only once.
        border: Queries with a sequence longer than this are never batched with shorter ones.
        pads_images: Whether queries with images use padded rows, in separate passes, even with `share_prefixes`.
    """

    max_queries: int
    max_tokens: int
    share_prefixes: bool = True
    merge_equal: bool = True
    border: int | None = None
    pads_images: bool = False

    def ordered(self, queries: Iterable[Query]) -> list[Query]:
        """Sort the queries so that those with the longest common prefixes are adjacent."""
        return sorted(
            set(queries) if self.merge_equal else queries,
            key=lambda query: (self._kind(query), query.prompt, query.replies),
        )

    def is_a_tree(self, query: Query) -> bool:
        return self.share_prefixes and not (self.pads_images and image_tokens(query.prompt))

    def _kind(self, query: Query) -> tuple[bool, bool]:
        return self._is_long(query), self.is_a_tree(query)

    def _is_long(self, query: Query) -> bool:
        return self.border is not None and len(query.prompt) + max(map(len, query.replies)) - 1 > self.border

    def cut(self, queries: Iterable[Query]) -> Iterator[Sequence[Query]]:
        tree = PrefixTree()
        members = list[Query]()
        for query in self.ordered(queries):
            if self.is_a_tree(query):
                tree.add_query(query)
            tokens = len(tree) if self.is_a_tree(query) else padded_size([*members, query])
            is_full = len(members) == self.max_queries or tokens > self.max_tokens
            if members and (is_full or self._kind(query) != self._kind(members[-1])):
                yield members
                tree = PrefixTree()
                members = []
                tree.add_query(query)
            members.append(query)
        if members:
            yield members


def padded_size(queries: Sequence[Query]) -> int:
    """Return the number of tokens in a pass with one padded row per reply."""
    lengths = [len(query.prompt) + len(reply) - 1 for query in queries for reply in query.replies]
    return len(lengths) * max(lengths)
