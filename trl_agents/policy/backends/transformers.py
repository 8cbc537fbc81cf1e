"""A transformers model in this process as a policy's back end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from trl_agents.episodes import Query
from trl_agents.models.inputs import attention_for_any_shape, evaluation_mode
from trl_agents.models.runner import ModelRunner
from trl_agents.models.sampling import ReplyLimits, Sampler
from trl_agents.models.scoring import Scores, score_after_prompt


class TransformersBackend:
    """It remembers what it has computed, so make a new one after the weights change.

    Args:
        model: With its weights in one piece.
        batch_size: Most prompts in one forward pass.
        autocast: Gives the context of mixed precision.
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
        self._known = dict[tuple[Query, float], Scores]()
        with self.active():
            self._cache = runner.new_cache(model)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Put the model in evaluation mode, without gradients. Around many calls, that is done only once."""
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
        packing = self._runner.packing(self._batch_size)
        known = {} if with_states else self._known
        needed = [query for query in queries if not (packing.merge_equal and (query, temperature) in known)]
        with self.active():
            several = {query for query in needed if len(query.replies) > 1 and not with_states}
            if several and self._runner.shares_only_prompts(self.model):
                known |= {
                    (one, temperature): score_after_prompt(self.model, one, temperature).cpu() for one in several
                }
                needed = [query for query in needed if query not in several]
            for batch in packing.cut(needed):
                scores = self._runner.score(self.model, batch, temperature, cache=self._cache, with_states=with_states)
                known.update(((query, temperature), one.cpu()) for query, one in zip(batch, scores, strict=True))
        return [known[query, temperature] for query in queries]

    @contextmanager
    def sampler(self, limits: ReplyLimits) -> Iterator[Sampler]:
        with self.active():
            yield self._runner.sampler(self.model, limits, self._batch_size, self._cache)
