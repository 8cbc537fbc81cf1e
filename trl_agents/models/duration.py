"""Estimates how long a rollout and its updates take on H100s, from a model's config and the settings alone.

The GPU's rates are fractions of its data sheet's figures, not measurements. `make gpu-check` times a real iteration.
"""

import math
from dataclasses import dataclass

from trl_agents.models.memory import Shape, Workload, is_fetched

# FLOP/s in a pass over many tokens. It is a third of the peak, since much of the work is not matrix products.
_OPERATIONS_PER_SECOND = 330e12
# A decoding step reads all weights once, and launches each layer's small kernels. vLLM fuses those.
_BYTES_PER_SECOND = 2.5e12
_STEP_SECONDS_PER_LAYER = 2e-4
_VLLM_STEP_SECONDS_PER_LAYER = 1e-4
# The host's time per layer in a training pass. A small pass is bound by this rather than by the GPU.
_HOST_SECONDS_PER_LAYER = 0.006
_HOST_SECONDS_PER_SHARDED_LAYER = 0.015
# The fraction of a prompt that is not shared with other prompts in its pass.
_UNSHARED = 0.5


@dataclass(frozen=True)
class Traffic:
    """The amount of data that one rank generates in a rollout, and how often it trains on it.

    Attributes:
        prompt, reply: The token counts of a typical step. In "choose", `reply` counts all its actions.
        writes: Whether replies are sampled token by token.
        uses_vllm: Whether vLLM generates the replies, all at once.
        iterations: The number of passes over a rollout's samples.
    """

    episodes: int
    episode_steps: int
    prompt: int
    reply: int
    writes: bool
    uses_vllm: bool
    iterations: int


def rollout_seconds(shape: Shape, work: Workload, traffic: Traffic) -> dict[str, float]:
    """Return the seconds of playing and of updating. The environments' own time is left out."""
    layers = shape.config.num_hidden_layers
    steps = traffic.episodes * traffic.episode_steps
    token_seconds = 2 * shape.parameters / _OPERATIONS_PER_SECOND
    prompt_tokens = steps * traffic.prompt * _UNSHARED
    tokens = prompt_tokens + steps * traffic.reply

    playing = tokens * token_seconds
    if traffic.writes:
        waves = 1 if traffic.uses_vllm else math.ceil(traffic.episodes / work.replies)
        kernel_seconds = _VLLM_STEP_SECONDS_PER_LAYER if traffic.uses_vllm else _STEP_SECONDS_PER_LAYER
        step_seconds = 2 * shape.parameters / _BYTES_PER_SECOND + layers * kernel_seconds
        playing = prompt_tokens * token_seconds + waves * traffic.episode_steps * traffic.reply * step_seconds

    # A backward pass costs two forward passes, or one where the weights are frozen.
    forwards = 2 if work.lora_rank else 3
    if work.checkpointing:
        forwards += 1
    if work.value_model:
        forwards += 3
    reference_forwards = 1 if work.reference else 0
    on_gpu = tokens * token_seconds * (forwards * traffic.iterations + reference_forwards)
    layer_seconds = _HOST_SECONDS_PER_SHARDED_LAYER if is_fetched(shape, work) else _HOST_SECONDS_PER_LAYER
    on_host = tokens / work.max_packed_tokens * traffic.iterations * layers * layer_seconds
    return {"playing": playing, "updating": max(on_gpu, on_host)}
