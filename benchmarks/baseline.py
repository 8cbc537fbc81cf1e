"""What the speed figures are compared with: TRL's padded scoring, and transformers' `generate` in lock step."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from trl.trainer.utils import add_fused_lm_head

from trl_agents.episodes import Query, Response, TokenIds
from trl_agents.models.inputs import left_padded
from trl_agents.models.runner import ModelRunner
from trl_agents.models.sampling import BatchSampler, ReplyLimits, draw_tokens
from trl_agents.models.scoring import by_query


def use_baseline(trainer: Any) -> Any:
    """Make a trainer compute as TRL would. It plays the same episodes, and makes the same updates."""
    trainer.player.runner = BaselineRunner(trainer)
    trainer.args.overlap_environments = False
    for model in filter(None, (trainer.model, trainer.ref_model)):
        # TRL builds the temperature into the model's output layer.
        temperature = trainer.player.mode.token_temperature(trainer.args.temperature)
        add_fused_lm_head(trainer.accelerator.unwrap_model(model), temperature, outputs=("log_probs", "entropy"))
    return trainer


def use_reply_lengths(trainer: Any, shortest: int, longest: int) -> Any:
    """End each reply at a length that is spread evenly, by a hash of its start. An untrained model keeps no format."""
    limits = trainer.player.mode.limits

    def is_complete(tokens: Sequence[int]) -> bool:
        return len(tokens) >= shortest + zlib.crc32(repr(list(tokens[:shortest])).encode()) % (longest - shortest + 1)

    trainer.player.mode.limits = lambda temperature: replace(limits(temperature), is_complete=is_complete)
    return trainer


def any_action(reply: str, actions: Sequence[str]) -> str:
    """An untrained model writes no valid action. Its episodes would never part, which would flatter the sharing."""
    return actions[zlib.crc32(reply.encode()) % len(actions)]


class BaselineRunner(ModelRunner):
    """Its passes are bounded by their batch size alone."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(max_packed_tokens=10**9, share_prefixes=False)
        self._trainer = trainer

    def score(self, model, queries, temperature=1.0, with_entropy=False, cache=None, with_states=False):
        spans = [(len(query.prompt), query.prompt + reply) for query in queries for reply in query.replies]
        # Padded on the right, because TRL passes no positions.
        ids = pad_sequence([torch.tensor(row) for _, row in spans], True, -1).to(self._trainer.accelerator.device)
        first = min(start for start, _ in spans)
        tables = self._trainer._get_per_token_logps_and_entropies(
            model, ids.clamp(min=0), (ids >= 0).long(), ids.shape[1] - first, compute_entropy=with_entropy
        )

        def replies(table: Tensor) -> Tensor:
            return torch.cat([table[i, start - first : len(row) - first] for i, (start, row) in enumerate(spans)])

        return by_query(queries, replies(tables[0]), replies(tables[1]) if with_entropy else None)

    def sampler(self, model, limits, batch_size, cache):
        return BatchSampler(partial(sample_with_generate, model, limits=limits), batch_size)


def sample_with_generate(
    model: Any,
    prompts: Sequence[TokenIds],
    seeds: Sequence[int],
    limits: ReplyLimits,
) -> list[Response]:
    """`generate` has one random stream for a whole batch. So the draws are made here, and it is left no choice."""
    streams = torch.tensor(seeds, device=model.device)
    tokens: list[list[int]] = [[] for _ in prompts]
    logps: list[list[float]] = [[] for _ in prompts]
    done = [False] * len(prompts)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        counts = torch.tensor(list(map(len, tokens)), device=model.device)
        drawn = draw_tokens(logits, streams, counts, limits.temperature, limits.top_p, limits.top_k)
        for i, (token, logp) in enumerate(drawn.tolist()):
            if not done[i]:
                tokens[i].append(int(token))
                logps[i].append(logp)
                done[i] = limits.is_complete(tokens[i])
        return torch.zeros_like(logits).scatter_(1, drawn[:, :1].long(), 1.0)

    inputs = left_padded(model, prompts)
    del inputs["position_ids"]
    # The model's own defaults, such as a repetition penalty, would change the distribution that is trained.
    holder = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
    own_config = holder.generation_config
    holder.generation_config = GenerationConfig()
    try:
        holder.generate(
            **inputs,
            generation_config=GenerationConfig(
                max_new_tokens=limits.max_tokens, do_sample=False, pad_token_id=0, use_cache=True
            ),
            logits_processor=LogitsProcessorList([draw]),
            stopping_criteria=StoppingCriteriaList([lambda *_, **__: torch.tensor(done, device=model.device)]),
            synced_gpus=False,
        )
    finally:
        holder.generation_config = own_config
    return [
        Response(Query(prompt, (tuple(reply),)), 0, tuple(reply_logps))
        for prompt, reply, reply_logps in zip(prompts, tokens, logps, strict=True)
    ]
