"""Samples replies token by token, with a separate random stream for each reply."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trl_agents.episodes import Query, Response, TokenIds, image_tokens
from trl_agents.models.inputs import cache_keyword, forward, left_padded

# Takes a reply's tokens so far, and returns whether the last one ends the reply.
EndTest = Callable[[Sequence[int]], bool]

_NOT_A_NUMBER = "The model's log-probabilities are NaN. Lower `learning_rate`, or avoid fp16."


@dataclass(frozen=True)
class ReplyLimits:
    """Sampling settings. A reply ends after `max_tokens`, or when `is_complete` is true of its tokens.

    Attributes:
        stop_ids, stop_texts: The stop conditions of `is_complete`, for an engine that cannot call it.
        top_p, top_k: Nucleus and top-k sampling. They are disabled at 1 and 0.
    """

    temperature: float
    max_tokens: int
    is_complete: EndTest
    stop_ids: Collection[int] = ()
    stop_texts: Sequence[str] = ()
    top_p: float = 1.0
    top_k: int = 0

    def end_test(self, sooner: EndTest | None) -> EndTest:
        """Return `is_complete`, combined with a reply's own stop condition `sooner` if it has one."""
        if sooner is None:
            return self.is_complete
        return lambda tokens: self.is_complete(tokens) or sooner(tokens)

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments for `sample_replies`."""
        return {name: value for name, value in vars(self).items() if not name.startswith("stop_")}


class Sampler(Protocol):
    """Accepts prompts at any time, and returns each reply when it has finished."""

    def add(self, key: Hashable, prompt: TokenIds, seed: int, ends: EndTest | None = None) -> None:
        """Queue a prompt. The sampler may stop the reply early once `ends` is true of its tokens."""

    def advance(self) -> dict[Hashable, Response]:
        """Do some of the work, and return the finished replies by key."""


class BatchSampler:
    """A `Sampler` that wraps a function from a batch of prompts and seeds to their replies.

    Args:
        kind: Maps a prompt's length to a key. All prompts in a batch have the same key.
    """

    def __init__(
        self,
        sample: Callable[[Sequence[TokenIds], Sequence[int]], list[Response]],
        batch_size: int | None = None,
        kind: Callable[[int], Hashable] = bool,
    ) -> None:
        self._sample = sample
        self._batch_size = batch_size
        self._kind = kind
        self._waiting: list[tuple[Hashable, TokenIds, int]] = []

    def add(self, key: Hashable, prompt: TokenIds, seed: int, ends: EndTest | None = None) -> None:
        self._waiting.append((key, prompt, seed))

    def advance(self) -> dict[Hashable, Response]:
        # Sorting reduces padding and puts similar prompts in the same batch.
        waiting = sorted(self._waiting, key=lambda one: (len(one[1]), one[1]))
        self._waiting = []
        size = self._batch_size or len(waiting) or 1
        replies = dict[Hashable, Response]()
        for _, group in groupby(waiting, lambda one: self._kind(len(one[1]))):
            alike = list(group)
            for start in range(0, len(alike), size):
                keys, prompts, seeds = zip(*alike[start : start + size], strict=True)
                replies.update(zip(keys, self._sample(prompts, seeds), strict=True))
        return replies


class SplitSampler:
    """Routes prompts with images to one `Sampler`, and text-only prompts to another."""

    def __init__(self, for_text: Sampler, for_images: Sampler) -> None:
        self._for_text = for_text
        self._for_images = for_images

    def add(self, key: Hashable, prompt: TokenIds, seed: int, ends: EndTest | None = None) -> None:
        sampler = self._for_images if image_tokens(prompt) else self._for_text
        sampler.add(key, prompt, seed, ends)

    def advance(self) -> dict[Hashable, Response]:
        return self._for_text.advance() | self._for_images.advance()


def draw_indices(logps: Tensor, generators: Sequence[torch.Generator], greedy: bool) -> Tensor:
    """Draw one index for each row of `logps`.

    The Gumbel-max trick is used because batch-dependent rounding errors almost never change its result.
    """
    if logps.isnan().any():
        raise FloatingPointError(_NOT_A_NUMBER)
    if greedy:
        return logps.argmax(-1)
    uniform = torch.stack([torch.rand(logps.shape[-1], generator=g, device=g.device) for g in generators])
    return (logps - (-uniform.to(logps.device).log()).log()).argmax(-1)


def truncated(logps: Tensor, top_p: float, top_k: int) -> Tensor:
    """Return `logps` with -inf outside each row's `top_k`, then outside `top_p` of the rest, as in transformers."""
    if top_p >= 1 and not top_k:
        return logps
    best, places = logps.topk(min(top_k or logps.shape[-1], logps.shape[-1]))
    shares = best.softmax(-1)
    if top_p < 1:
        best = best.masked_fill(shares.cumsum(-1) - shares >= top_p, -math.inf)
    return torch.full_like(logps, -math.inf).scatter(-1, places, best)


def draw_tokens(
    logits: Tensor, seeds: Tensor, counts: Tensor, temperature: float, top_p: float = 1.0, top_k: int = 0
) -> Tensor:
    """Return [rows, 2]: a token for each row of `logits`, and its log-probability. Temperature 0 is greedy.

    A row's noise is a hash of its seed and its count, so one call serves a whole batch, and keeps no state. The
    Gumbel-max trick picks a block of the vocabulary and then a token in it, which takes far fewer random numbers.
    """
    logps = (logits.float() / (temperature or 1.0)).log_softmax(-1)
    rows, vocabulary = logps.shape
    if temperature:
        width = math.isqrt(vocabulary - 1) + 1
        likely = truncated(logps, top_p, top_k)
        blocks = nn.functional.pad(likely, (0, width * width - vocabulary), value=-math.inf).view(rows, width, width)
        noise = _gumbel_noise(seeds, counts, 2 * width)
        block = (blocks.logsumexp(-1) + noise[:, :width]).argmax(-1, keepdim=True)
        inside = blocks.gather(1, block[:, :, None].expand(rows, 1, width))[:, 0]
        tokens = (block * width + (inside + noise[:, width:]).argmax(-1, keepdim=True)).clamp(max=vocabulary - 1)
    else:
        tokens = logps.argmax(-1, keepdim=True)
    return torch.cat([tokens.float(), logps.gather(1, tokens)], dim=1)


def check_logp(logp: float) -> float:
    if math.isnan(logp):
        raise FloatingPointError(_NOT_A_NUMBER)
    return logp


def _gumbel_noise(seeds: Tensor, counts: Tensor, size: int) -> Tensor:
    """Return Gumbel noise from SplitMix64 (Steele et al. 2014), computed in signed integers that wrap around."""

    def mixed(state: Tensor) -> Tensor:
        for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
            state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * factor
        return state

    places = counts[:, None] * size + torch.arange(1, size + 1, device=seeds.device)
    bits = mixed(mixed(seeds)[:, None] + places * (0x9E3779B97F4A7C15 - 2**64))
    # With 23 bits, each of these is exact in fp32, and neither 0 nor 1.
    uniform = (((bits >> 41) & (2**23 - 1)).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


@torch.no_grad()
def sample_replies(
    model: nn.Module,
    prompts: Sequence[TokenIds],
    seeds: Sequence[int],
    temperature: float,
    max_tokens: int,
    is_complete: Callable[[Sequence[int]], bool],
    top_p: float = 1.0,
    top_k: int = 0,
) -> list[Response]:
    """Sample one reply to each prompt, with the model's own KV cache.

    Identical prompts are computed once, and finished replies leave the batch.
    """
    device = next(model.parameters()).device
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
    inputs = left_padded(model, list(distinct))
    past = None
    keyword = cache_keyword(model)
    tokens: list[list[int]] = [[] for _ in prompts]
    logps: list[list[float]] = [[] for _ in prompts]
    live = list(range(len(prompts)))
    # For each live reply, its row in the last forward pass.
    rows = [distinct[prompt] for prompt in prompts]

    while live:
        output = forward(model, **inputs, **{keyword: past}, use_cache=True, logits_to_keep=1)
        streams = torch.tensor([[seeds[i], len(tokens[i])] for i in live], device=output.logits.device)
        drawn = draw_tokens(output.logits[rows, -1], streams[:, 0], streams[:, 1], temperature, top_p, top_k)
        for i, (token, logp) in zip(live, drawn.tolist(), strict=True):
            logps[i].append(check_logp(logp))
            tokens[i].append(int(token))

        unfinished = [k for k, i in enumerate(live) if len(tokens[i]) < max_tokens and not is_complete(tokens[i])]
        sources = [rows[k] for k in unfinished]
        past = output[keyword]
        if unfinished and sources != list(range(len(output.logits))):
            past.reorder_cache(torch.tensor(sources, device=device))
        inputs = {
            "input_ids": drawn[unfinished, :1].to(device, torch.long),
            "attention_mask": nn.functional.pad(inputs["attention_mask"][sources], (0, 1), value=1),
            "position_ids": inputs["position_ids"][..., sources, -1:] + 1,
        }
        live = [live[k] for k in unfinished]
        rows = list(range(len(unfinished)))

    return [
        Response(Query(prompt, (tuple(reply),)), 0, tuple(reply_logps))
        for prompt, reply, reply_logps in zip(prompts, tokens, logps, strict=True)
    ]
