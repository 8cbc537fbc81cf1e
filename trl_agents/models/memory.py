"""An estimate of what a run needs on each GPU, from a model's config and the settings alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from trl_agents.models.head import MAX_LOGITS, MAX_LOGITS_ON_A_GPU
from trl_agents.models.loading import unsharded
from trl_agents.models.packed_weights import MOST_BYTES

GB = 1e9
_CACHED_PACKS = 16
# The prefix cache's share of a card. Without one it has this many bytes.
_CACHE_SHARE, _CACHE_ON_A_CPU = 0.05, 2 * GB
# The CUDA context with its kernels, and what the allocator holds beyond its tensors.
_CONTEXT, _FRAGMENTATION = 1 * GB, 0.05
# DeepSpeed's defaults: two buckets of gradients, and the weights that ZeRO-3 keeps gathered during a pass.
_BUCKET, _LIVE_WEIGHTS = 5e8, 1e9
# vLLM's own activations and graphs, and what it keeps of those while it sleeps.
_VLLM_OVERHEAD, _VLLM_ASLEEP = 2.5 * GB, 1.5 * GB


@dataclass(frozen=True)
class Shape:
    """What the estimate needs to know of a model.

    Attributes:
        config: That of its text part.
        adapted: The inputs and outputs of all its linear layers but the head. LoRA has this many weights for a rank.
    """

    config: Any
    parameters: int
    adapted: int

    @classmethod
    def of(cls, config: Any, trust_remote_code: bool = False) -> "Shape":
        with unsharded(), torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        layers = [one for one in model.modules() if isinstance(one, nn.Linear)]
        adapted = sum(one.in_features + one.out_features for one in layers if one is not model.get_output_embeddings())
        return cls(config.get_text_config(), sum(weight.numel() for weight in model.parameters()), adapted)


@dataclass(frozen=True)
class Workload:
    """The settings that decide a run's memory.

    Attributes:
        weight_bytes: The size of a weight as it is loaded.
        half: Passes are in bf16 or fp16.
        lora_rank: 0 trains the model's own weights.
        reference: A KL term or a teacher needs the starting model.
        value_model: A separate critic of the same size is trained.
        longest, reply: The tokens of a prompt with its reply, and of the reply or the actions alone.
        steps: Those that one rank plays in a rollout.
        replies: How many our own sampler writes at once.
        vllm: The bytes that a colocated vLLM is given, which it frees between rollouts if it `sleeps`.
        card: The GPU's bytes, or 0 for a CPU.
    """

    weight_bytes: float = 4
    half: bool = False
    lora_rank: int = 0
    trainable_layers: int | None = None
    reference: bool = False
    value_model: bool = False
    checkpointing: bool = False
    max_packed_tokens: int = 2048
    longest: int = 2560
    reply: int = 512
    steps: int = 6400
    replies: int = 0
    vllm: float = 0
    sleeps: bool = False
    ranks: int = 1
    zero_stage: int = 0
    offload: bool = False
    card: float = 0


@dataclass(frozen=True)
class Estimate:
    """Bytes by their use: those that are always held, and those of each phase beside them."""

    held: dict[str, float]
    phases: dict[str, dict[str, float]]

    @property
    def peak(self) -> float:
        return max(map(self.total, self.phases))

    def total(self, phase: str) -> float:
        return sum(self.held.values()) + sum(self.phases[phase].values())

    def __str__(self) -> str:
        def listed(parts: dict[str, float]) -> str:
            return ", ".join(f"{name} {size / GB:.1f}" for name, size in parts.items() if size >= 0.05 * GB)

        lines = [f"  {'always':<9}{sum(self.held.values()) / GB:6.1f} GB: {listed(self.held)}"]
        lines += [
            f"  {name:<9}{self.total(name) / GB:6.1f} GB: that, and {listed(parts) or 'little else'}"
            for name, parts in self.phases.items()
        ]
        return "\n".join(lines)


def estimate(shape: Shape, work: Workload) -> Estimate:
    """Return one rank's memory if prompts and replies are as long as they may be."""
    config, total, zero = shape.config, shape.parameters, work.zero_stage
    layers = min(work.trainable_layers or config.num_hidden_layers, config.num_hidden_layers)
    per_layer = (total - config.vocab_size * config.hidden_size) / config.num_hidden_layers
    trained = work.lora_rank * shape.adapted or (layers * per_layer if work.trainable_layers else total)
    size = 2 if work.half else max(work.weight_bytes, 2)
    # DeepSpeed keeps the model in the precision of its passes, beside fp32 copies of what is trained.
    weight = min(size, work.weight_bytes) if zero else work.weight_bytes
    own = 4 if work.lora_rank or zero else weight
    shards, kept = work.ranks if zero else 1, not work.offload
    weight_share = kept / work.ranks if zero == 3 else 1
    held = {
        "weights": (total * weight + bool(work.lora_rank) * trained * own) * weight_share,
        "optimizer": trained * (12 if zero else 2 * own) / shards * kept,
        "reference": total * weight * weight_share * (work.reference and not work.lora_rank),
        "critic": total * 12 * work.value_model,
        "buffers": (trained / shards * kept + 2 * min(trained, _BUCKET)) * size if zero else 0,
        "gradient buckets": trained * own * (work.ranks > 1 and not zero),
        "vLLM": min(work.vllm, _VLLM_ASLEEP) if work.sleeps else work.vllm,
    }

    tokens, token_bytes = max(work.max_packed_tokens, work.longest), cache_bytes(config, size)
    width, inner = config.hidden_size, getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    rows = tokens * work.reply / work.longest
    logits = 4 * min(MAX_LOGITS_ON_A_GPU if work.card else MAX_LOGITS, rows * config.vocab_size)
    # What a layer keeps for its backward pass: of its two norms, of attention and of the MLP.
    layer = tokens * (width * (16 + 9 * size) + 4 * inner * size)
    # PEFT gives each adapter its own fp32 copy of an input that is in half precision.
    layer += tokens * (6 * width + inner) * size * bool(work.lora_rank and size == 2)
    saved = layers * tokens * width * max(weight, size) + layer if work.checkpointing else layers * layer
    casts = 2 * total * (work.half and weight == 4)
    gathered = total * weight * (zero == 3)
    prefixes = min(cache_capacity(config, size, work.max_packed_tokens, work.card), 2 * work.steps * work.longest)
    scoring = {
        "gathered copy": gathered,
        "half-precision copy": casts,
        "prefix cache": prefixes * token_bytes,
        "activations": tokens * (token_bytes + 3 * (width + inner) * size) + 2 * logits,
    }
    packed = min(4 * total, MOST_BYTES) * bool(work.replies and size == 4 and not work.card)
    phases = {
        "playing": scoring | {"reply cache": work.replies * work.longest * token_bytes, "packed weights": packed},
        "updating": {
            "gradients": trained * (4 / shards * kept if zero else own) + total * 6 * work.value_model,
            "gathered layers": min(total, _LIVE_WEIGHTS) * weight * (zero == 3),
            "half-precision copy": casts,
            "activations": saved + tokens * 2 * inner * size,
            "logits": 5 * logits + config.vocab_size * width * own * (trained == total),
        },
    }
    if work.vllm:
        # TRL merges an adapter into all the gathered weights at once, and otherwise sends one weight at a time.
        sending = {"vLLM": work.vllm - held["vLLM"], "gathered copy": gathered * bool(work.lora_rank)}
        phases = {"playing": sending, "scoring": scoring, "updating": phases["updating"]}
    if work.card:
        held["overhead"] = _CONTEXT + _FRAGMENTATION * (Estimate(held, phases).peak - held["vLLM"])
    return Estimate(held, phases)


def vllm_bytes(shape: Shape, replies: int, longest: int) -> float:
    """Return what vLLM needs to write so many replies at once."""
    return 2 * shape.parameters + _VLLM_OVERHEAD + replies * longest * cache_bytes(shape.config, 2)


def cache_bytes(config: Any, size: float) -> float:
    """Return the bytes of one token's keys and values, if a number takes `size`."""
    text = config.get_text_config()
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return 2 * text.num_hidden_layers * heads * head_size * size


def cache_capacity(config: Any, size: float, max_packed_tokens: int, card: float) -> int:
    """Return how many tokens the prefix cache holds: 16 packs, if those fit its share of the memory."""
    budget = _CACHE_SHARE * card if card else _CACHE_ON_A_CPU
    return int(min(_CACHED_PACKS * max_packed_tokens, budget / cache_bytes(config, size)))


def device_memory(device: torch.device) -> float:
    """Return a CUDA card's bytes, and 0 for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
