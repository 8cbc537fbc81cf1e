"""A transformers model in this process as a policy's back end."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from trl_agents.episodes import Query, TokenIds
from trl_agents.models.inputs import attention_for_any_shape, evaluation_mode
from trl_agents.models.runner import ModelRunner
from trl_agents.models.sampling import ReplyLimits, Sampler
from trl_agents.models.scoring import Scores, score_after_prompt
from trl_agents.models.vision import vision_of


class TransformersBackend:
    """Scores and samples with a local model. It caches results, so make a new one after the weights change.

    Args:
        model: The model, with unsharded weights.
        batch_size: The maximum number of prompts in one forward pass.
        autocast: Returns the mixed-precision context manager.
    """

    def __init__(
        self,
        model: nn.Module,
        runner: ModelRunner,
        batch_size: int = 64,
        autocast: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        self.model = model
        self._runner = runner
        self._batch_size = batch_size
        self._autocast = autocast
        self._is_active = False
        # The token log-probabilities of each reply, by the prompt and the temperature.
        self._known = defaultdict[tuple[TokenIds, float], dict[TokenIds, list[float]]](dict)
        vision = vision_of(model)
        if vision:
            vision.follow_weights(model)
        with self.active():
            self._cache = runner.new_cache(model)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Put the model in evaluation mode, without gradients. Nested uses do nothing."""
        if self._is_active:
            yield
            return
        with evaluation_mode(self.model), torch.no_grad(), self._autocast(), attention_for_any_shape():
            self._is_active = True
            try:
                yield
            finally:
                self._is_active = False

    def score(self, queries: Sequence[Query], temperature: float = 1.0, with_states: bool = False) -> list[Scores]:
        """Return each query's token log-probabilities, on the CPU, from as many passes as it takes."""
        if with_states:
            computed = self._compute(queries, temperature, with_states=True)
            return [computed[query] for query in queries]
        scores = []
        for rows in self.token_logps(queries, temperature):
            width = max(map(len, rows))
            scores.append(Scores(torch.tensor([row + [0.0] * (width - len(row)) for row in rows])))
        return scores

    def token_logps(self, queries: Sequence[Query], temperature: float = 1.0) -> list[list[list[float]]]:
        """Return log-probs as floats, indexed by query, reply and token. Each (prompt, reply) is computed once."""
        is_merging = self._runner.packing(self._batch_size).merge_equal
        needed = self._unknown(queries, temperature) if is_merging else queries
        for query, scores in self._compute(needed, temperature).items():
            rows = zip(query.replies, scores.logps.tolist(), strict=True)
            self._known[query.prompt, temperature].update((reply, row[: len(reply)]) for reply, row in rows)
        known = [self._known[query.prompt, temperature] for query in queries]
        return [[rows[reply] for reply in query.replies] for query, rows in zip(queries, known, strict=True)]

    def _unknown(self, queries: Sequence[Query], temperature: float) -> list[Query]:
        """Return the queries without the replies that are cached or that an earlier query already has."""
        asked = defaultdict[TokenIds, set[TokenIds]](set)
        unknown = []
        for query in queries:
            known = self._known[query.prompt, temperature]
            earlier = asked[query.prompt]
            replies = tuple([reply for reply in query.replies if reply not in known and reply not in earlier])
            if replies:
                earlier.update(replies)
                unknown.append(Query(query.prompt, replies))
        return unknown

    def _compute(self, queries: Sequence[Query], temperature: float, with_states: bool = False) -> dict[Query, Scores]:
        computed = {}
        with self.active():
            several = [query for query in queries if len(query.replies) > 1 and not with_states]
            if several and self._runner.shares_only_prompts(self.model):
                computed = {query: score_after_prompt(self.model, query, temperature).cpu() for query in several}
            rest = [query for query in queries if query not in computed]
            for batch in self._runner.packing(self._batch_size).cut(rest):
                scores = self._runner.score(self.model, batch, temperature, cache=self._cache, with_states=with_states)
                computed.update(zip(batch, [one.cpu() for one in scores], strict=True))
        return computed

    @contextmanager
    def sampler(self, limits: ReplyLimits) -> Iterator[Sampler]:
        with self.active():
            yield self._runner.sampler(self.model, limits, self._batch_size, self._cache)
