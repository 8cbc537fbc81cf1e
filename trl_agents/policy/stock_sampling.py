"""Sampling with transformers' `generate`, as TRL does. It is the baseline, and gives the same replies as ours."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from trl_agents.episodes import Query, Response, TokenIds
from trl_agents.models.inputs import left_padded
from trl_agents.models.sampling import draw_indices


def sample_with_generate(
    model: Any,
    prompts: Sequence[TokenIds],
    seeds: Sequence[int],
    temperature: float,
    max_tokens: int,
    is_complete: Callable[[Sequence[int]], bool],
) -> list[Response]:
    """`generate` has one random stream for a whole batch. So the draws are made here, and it is left no choice."""
    generators = [torch.Generator(model.device).manual_seed(seed) for seed in seeds]
    tokens: list[list[int]] = [[] for _ in prompts]
    logps: list[list[float]] = [[] for _ in prompts]
    done = [False] * len(prompts)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        distributions = (logits / (temperature or 1.0)).log_softmax(-1)
        drawn = draw_indices(distributions, generators, greedy=temperature == 0)[:, None]
        for i, (token, logp) in enumerate(zip(drawn.tolist(), distributions.gather(1, drawn).tolist(), strict=True)):
            if not done[i]:
                tokens[i] += token
                logps[i] += logp
                done[i] = is_complete(tokens[i])
        return torch.zeros_like(logits).scatter_(1, drawn, 1.0)

    inputs = left_padded(prompts, model.device)
    del inputs["position_ids"]
    # The model's own defaults, such as a repetition penalty, would change the distribution that is trained.
    holder = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
    own_config, holder.generation_config = holder.generation_config, GenerationConfig()
    try:
        holder.generate(
            **inputs,
            generation_config=GenerationConfig(
                max_new_tokens=max_tokens, do_sample=False, pad_token_id=0, use_cache=True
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
