"""Estimates the memory that a run needs on each GPU, from a model's config and the settings alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from trl_agents.models.head import MAX_LOGITS, MAX_LOGITS_ON_A_GPU
from trl_agents.models.loading import unsharded
from trl_agents.models.packed_weights import MOST_BYTES
from trl_agents.models.reach import windows_of

GB = 1e9
# Up to this many parameters, gathering them takes the host longer than the GPU computes, and a copy is at most 4 GB.
MOST_WEIGHTS_KEPT_WHOLE = 2 * 10**9
_CACHED_PACKS = 16
# The prefix cache's fraction of the GPU's memory, and its size in bytes on a CPU.
_CACHE_SHARE = 0.05
_CACHE_ON_A_CPU = 2 * GB
# The CUDA context with its kernels, and what the allocator holds beyond its tensors.
_CONTEXT = 1 * GB
_FRAGMENTATION = 0.05
# DeepSpeed's defaults: two buckets of gradients, and the weights that ZeRO-3 keeps gathered during a pass.
_BUCKET = 5e8
_LIVE_WEIGHTS = 1e9
# vLLM's own activations and graphs, and what it keeps of those while it sleeps.
_VLLM_OVERHEAD = 2.5 * GB
_VLLM_ASLEEP = 1.5 * GB
# The temporary tensors that are needed to round a weight for vLLM.
_ROUNDING = 0.3 * GB
_LOGIT_OPTIONS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


@dataclass(frozen=True)
class Shape:
    """The properties of a model that the estimate depends on.

    Attributes:
        config: The config of the text model.
        adapted: The summed input and output sizes of all linear layers but the head, which is LoRA's size at rank 1.
        is_plain: Whether all layers use SDPA, and the logits are neither scaled nor capped. Other models may need
            more memory for a pass than is estimated.
    """

    config: Any
    parameters: int
    adapted: int
    is_plain: bool

    @classmethod
    def of(cls, config: Any, trust_remote_code: bool = False) -> "Shape":
        takes_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        model_class: Any = AutoModelForImageTextToText if takes_images else AutoModelForCausalLM
        with unsharded(), torch.device("meta"):
            model = model_class.from_config(config, trust_remote_code=trust_remote_code)
        layers = [one for one in model.modules() if isinstance(one, nn.Linear)]
        adapted = sum(one.in_features + one.out_features for one in layers if one is not model.get_output_embeddings())
        text = model.config.get_text_config()
        changes_logits = any(getattr(text, name, None) not in (None, 1) for name in _LOGIT_OPTIONS)
        is_plain = text._attn_implementation == "sdpa" and windows_of(text) is not None and not changes_logits
        parameters = sum(weight.numel() for weight in model.parameters())
        return cls(config=text, parameters=parameters, adapted=adapted, is_plain=is_plain)


@dataclass(frozen=True)
class Workload:
    """The settings that decide a run's memory.

    Attributes:
        weight_bytes: The bytes per parameter of the loaded model.
        half: Whether passes run in bf16 or fp16.
        lora_rank: The LoRA rank, or 0 to train the model's own weights.
        reference: Whether a KL term or a teacher needs the reference model.
        value_model: Whether a separate value model of the same size is trained.
        longest, reply: The tokens of a prompt with its reply, and of the reply or the actions alone.
        steps: The number of steps that one rank plays in a rollout.
        replies: The batch size of the built-in sampler.
        vllm: The bytes that a colocated vLLM is given, which it frees between rollouts if it `sleeps`.
        card: The GPU's memory in bytes, or 0 for a CPU.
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
    """Memory in bytes, by use. `held` is always allocated, and `phases` has what each phase adds to it."""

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


@dataclass(frozen=True)
class _Sizes:
    """Intermediate sizes that the estimates of all phases share.

    Attributes:
        trained: The number of weights that are trained.
        weight, number: The bytes of a frozen weight, and of an activation.
        tokens: The number of tokens in the largest pass.
        logits: The bytes of one chunk of logits, in fp32.
        casts: The bytes of autocast's copies of the fp32 weights.
    """

    trained: float
    weight: float
    number: float
    tokens: int
    logits: float
    casts: float

    @classmethod
    def of(cls, shape: Shape, work: Workload) -> "_Sizes":
        config = shape.config
        trained: float = shape.parameters
        if work.lora_rank:
            trained = work.lora_rank * shape.adapted
        elif work.trainable_layers:
            in_layers = shape.parameters - config.vocab_size * config.hidden_size
            trained = in_layers * _trained_layers(config, work) / config.num_hidden_layers
        number = 2 if work.half else max(work.weight_bytes, 2)
        # DeepSpeed keeps the model in the compute dtype. Without DeepSpeed, the trainable weights are in fp32.
        weight = min(number, work.weight_bytes) if work.zero_stage else work.weight_bytes
        in_fp32: float
        if weight == 4:
            in_fp32 = shape.parameters
        elif work.zero_stage:
            in_fp32 = 0
        else:
            in_fp32 = trained
        tokens = max(work.max_packed_tokens, work.longest)
        logits = tokens * work.reply / work.longest * config.vocab_size
        return cls(
            trained=trained,
            weight=weight,
            number=number,
            tokens=tokens,
            logits=4 * min(logits, MAX_LOGITS_ON_A_GPU if work.card else MAX_LOGITS),
            casts=2 * in_fp32 if number == 2 else 0,
        )


def estimate(shape: Shape, work: Workload) -> Estimate:
    """Return one rank's memory use when prompts and replies have their maximum length."""
    sizes = _Sizes.of(shape, work)
    held = _held(shape, work, sizes)
    scoring = _scoring(shape, work, sizes)
    if work.vllm:
        # Weights are sent one at a time. The embedding is the largest, and is gathered and rounded.
        sent = 4 * shape.config.vocab_size * shape.config.hidden_size + _ROUNDING
        phases = {"playing": {"vLLM": work.vllm - held["vLLM"], "sending weights": sent}, "scoring": scoring}
    else:
        replies = work.replies * work.longest * cache_bytes(shape.config, sizes.number)
        is_packed = work.replies and sizes.number == 4 and not work.card
        packed = min(4 * shape.parameters, MOST_BYTES) if is_packed else 0
        phases = {"playing": scoring | {"reply cache": replies, "packed weights": packed}}
    phases["updating"] = _updating(shape, work, sizes)
    if work.card:
        held["overhead"] = _CONTEXT + _FRAGMENTATION * (Estimate(held, phases).peak - held["vLLM"])
    return Estimate(held, phases)


def _held(shape: Shape, work: Workload, sizes: _Sizes) -> dict[str, float]:
    trained = sizes.trained
    loaded = shape.parameters * sizes.weight
    weights = loaded
    if work.lora_rank:
        weights += 4 * trained
    elif not work.zero_stage:
        weights += (4 - sizes.weight) * trained
    weight_share = _state_share(work) if work.zero_stage == 3 else 1
    buffered = trained * _state_share(work) + 2 * min(trained, _BUCKET)
    has_reference_copy = work.reference and not work.lora_rank
    copies = 2 if has_reference_copy else 1
    return {
        "weights": weights * weight_share,
        "gathered copies": copies * loaded if stays_gathered(shape, work) else 0,
        # Adam's two moments, and DeepSpeed's own fp32 copy.
        "optimizer": trained * (12 if work.zero_stage else 8) * _state_share(work),
        "reference": loaded * weight_share if has_reference_copy else 0,
        "value model": 12 * shape.parameters if work.value_model else 0,
        "buffers": buffered * sizes.number if work.zero_stage else 0,
        "gradient buckets": 4 * trained if work.ranks > 1 and not work.zero_stage else 0,
        "vLLM": min(work.vllm, _VLLM_ASLEEP) if work.sleeps else work.vllm,
    }


def _scoring(shape: Shape, work: Workload, sizes: _Sizes) -> dict[str, float]:
    config = shape.config
    token_bytes = cache_bytes(config, sizes.number)
    capacity = cache_capacity(config, sizes.number, work.max_packed_tokens, work.card)
    in_a_layer = 3 * (config.hidden_size + _inner_size(config)) * sizes.number
    return {
        "gathered copy": shape.parameters * sizes.weight if is_fetched(shape, work) else 0,
        "half-precision copy": sizes.casts,
        "prefix cache": min(capacity, 2 * work.steps * work.longest) * token_bytes,
        "activations": sizes.tokens * (token_bytes + in_a_layer) + 2 * sizes.logits,
    }


def _updating(shape: Shape, work: Workload, sizes: _Sizes) -> dict[str, float]:
    config = shape.config
    layers = _trained_layers(config, work)
    layer = saved_bytes(config, sizes.number)
    layer_inputs = layers * config.hidden_size * (sizes.weight if work.zero_stage or work.lora_rank else 4)
    saved = layer_inputs + layer if work.checkpointing else layers * layer
    head_gradient = 4 * config.vocab_size * config.hidden_size if sizes.trained == shape.parameters else 0
    # Saved activations keep alive the gathered weights that they were computed with.
    gathered = min(shape.parameters, _LIVE_WEIGHTS) if work.checkpointing else shape.parameters
    value_gradients = 6 * shape.parameters if work.value_model else 0
    return {
        "gradients": 4 * sizes.trained * _state_share(work) + value_gradients,
        "gathered layers": gathered * sizes.weight if is_fetched(shape, work) else 0,
        "half-precision copy": sizes.casts,
        "activations": sizes.tokens * (saved + 2 * _inner_size(config) * sizes.number),
        "logits": 5 * sizes.logits + head_gradient,
    }


def stays_gathered(shape: Shape, work: Workload) -> bool:
    """Return whether ZeRO-3 keeps the policy and the reference gathered, which the trainers set for small models."""
    has_room = not (work.checkpointing or work.offload)
    return work.zero_stage == 3 and has_room and shape.parameters <= MOST_WEIGHTS_KEPT_WHOLE


def is_fetched(shape: Shape, work: Workload) -> bool:
    """Return whether each pass has to gather the weights from the other ranks."""
    return work.zero_stage == 3 and not stays_gathered(shape, work)


def _state_share(work: Workload) -> float:
    """Return the fraction of the optimizer state that is on one GPU."""
    if work.offload:
        return 0
    return 1 / work.ranks if work.zero_stage else 1


def _trained_layers(config: Any, work: Workload) -> int:
    return min(work.trainable_layers or config.num_hidden_layers, config.num_hidden_layers)


def _inner_size(config: Any) -> int:
    """Return the MLP's intermediate size, summed over the experts that a token is routed to."""
    dense = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    expert = getattr(config, "moe_intermediate_size", None) or dense
    shared = getattr(config, "shared_expert_intermediate_size", None) or 0
    return max(dense, (getattr(config, "num_experts_per_tok", None) or 0) * expert + shared)


def saved_bytes(config: Any, size: float) -> float:
    """Return the bytes per token that a layer saves for the backward pass, in its two norms, attention and MLP."""
    return config.hidden_size * (16 + 9 * size) + 4 * _inner_size(config) * size


def vllm_bytes(shape: Shape, replies: int, length: int) -> float:
    """Return the bytes that vLLM needs to generate `replies` sequences at once, each of `length` with its prompt."""
    return 2 * shape.parameters + _VLLM_OVERHEAD + replies * length * cache_bytes(shape.config, 2)


def cache_bytes(config: Any, size: float) -> float:
    """Return the bytes of one token's keys and values, at `size` bytes per element."""
    text = config.get_text_config()
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return 2 * text.num_hidden_layers * heads * head_size * size


def cache_capacity(config: Any, size: float, max_packed_tokens: int, card: float) -> int:
    """Return the prefix cache's capacity in tokens: 16 packed batches, or less if they exceed its memory budget."""
    budget = _CACHE_SHARE * card if card else _CACHE_ON_A_CPU
    return int(min(_CACHED_PACKS * max_packed_tokens, budget / cache_bytes(config, size)))


def device_memory(device: torch.device) -> float:
    """Return a CUDA device's total memory in bytes, or 0 for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
