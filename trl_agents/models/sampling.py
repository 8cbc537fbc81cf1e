"""Sampling replies token by token, each from a random stream of its own."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trl_agents.episodes import Query, Response, TokenIds
from trl_agents.models.inputs import cache_keyword, left_padded


@dataclass(frozen=True)
class ReplyLimits:
    """How replies are sampled. One ends after `max_tokens`, or when `is_complete` says so of its tokens."""

    temperature: float
    max_tokens: int
    is_complete: Callable[[Sequence[int]], bool]


class Sampler(Protocol):
    """Takes prompts at any time, and gives each one's reply when it ends."""

    def add(self, key: Hashable, prompt: TokenIds, seed: int) -> None: ...

    def advance(self) -> dict[Hashable, Response]:
        """Do some of the work, and return the replies that ended, by their keys."""


class BatchSampler:
    """A `Sampler` around a function from a batch of prompts and seeds to their replies."""

    def __init__(
        self, sample: Callable[[Sequence[TokenIds], Sequence[int]], list[Response]], batch_size: int | None = None
    ) -> None:
        self._sample, self._batch_size = sample, batch_size
        self._waiting: list[tuple[Hashable, TokenIds, int]] = []

    def add(self, key: Hashable, prompt: TokenIds, seed: int) -> None:
        self._waiting.append((key, prompt, seed))

    def advance(self) -> dict[Hashable, Response]:
        # This order keeps padding low and like prompts together.
        waiting, self._waiting = sorted(self._waiting, key=lambda one: (len(one[1]), one[1])), []
        size, replies = self._batch_size or len(waiting) or 1, dict[Hashable, Response]()
        for start in range(0, len(waiting), size):
            keys, prompts, seeds = zip(*waiting[start : start + size], strict=True)
            replies.update(zip(keys, self._sample(prompts, seeds), strict=True))
        return replies


def draw_indices(logps: Tensor, generators: Sequence[torch.Generator], greedy: bool) -> Tensor:
    """Response one index for each row of `logps`.

    The Gumbel-max trick is used because rounding that depends on the batch almost never changes its winner.
    """
    if logps.isnan().any():
        raise FloatingPointError("The model's log-probabilities are NaN. Lower `learning_rate`, or avoid fp16.")
    if greedy:
        return logps.argmax(-1)
    uniform = torch.stack([torch.rand(logps.shape[-1], generator=g, device=g.device) for g in generators])
    return (logps - (-uniform.to(logps.device).log()).log()).argmax(-1)


@torch.no_grad()
def sample_replies(
    model: nn.Module,
    prompts: Sequence[TokenIds],
    seeds: Sequence[int],
    temperature: float,
    max_tokens: int,
    is_complete: Callable[[Sequence[int]], bool],
    prefill: Callable[[Sequence[TokenIds]], Any] | None = None,
) -> list[Response]:
    """Sample one reply to each prompt. Identical prompts are prefilled once, and finished replies leave the batch.

    Args:
        prefill: Gives the key-value cache of some sequences, padded on the left, more cheaply than a padded pass.
    """
    device = next(model.parameters()).device
    generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
    inputs = left_padded(list(distinct), device)
    past, keyword = None, cache_keyword(model)
    if prefill:
        past = prefill([prompt[:-1] for prompt in distinct])
        inputs |= {name: inputs[name][:, -1:] for name in ("input_ids", "position_ids")}
    tokens: list[list[int]] = [[] for _ in prompts]
    logps: list[list[float]] = [[] for _ in prompts]
    live = list(range(len(prompts)))
    # For each live reply, its row in the last forward pass.
    rows = [distinct[prompt] for prompt in prompts]

    while live:
        output = model(**inputs, **{keyword: past}, use_cache=True, logits_to_keep=1)
        distributions = (output.logits[rows, -1].float() / (temperature or 1.0)).log_softmax(-1)
        drawn = draw_indices(distributions, [generators[i] for i in live], greedy=temperature == 0)[:, None]
        for i, token, logp in zip(live, drawn.tolist(), distributions.gather(1, drawn).tolist(), strict=True):
            tokens[i] += token
            logps[i] += logp

        going = [k for k, i in enumerate(live) if len(tokens[i]) < max_tokens and not is_complete(tokens[i])]
        # The last rows fill the gaps, so that the others can stay where they are in the cache.
        late = [k for k in going if k >= len(going)]
        going = [k if k in going else late.pop() for k in range(len(going))]
        sources = [rows[k] for k in going]
        past = output[keyword]
        if going and sources != list(range(len(output.logits))):
            past.reorder_cache(torch.tensor(sources, device=device))
        inputs = {
            "input_ids": drawn[going],
            "attention_mask": nn.functional.pad(inputs["attention_mask"][sources], (0, 1), value=1),
            "position_ids": inputs["position_ids"][sources, -1:] + 1,
        }
        live, rows = [live[k] for k in going], list(range(len(going)))

    return [
        Response(Query(prompt, (tuple(reply),)), 0, tuple(reply_logps))
        for prompt, reply, reply_logps in zip(prompts, tokens, logps, strict=True)
    ]
