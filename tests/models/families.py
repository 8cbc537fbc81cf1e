"""A tiny random model of each family, with the name of its chat template in TRL where that has it."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.chats import shipped_tokenizer
from tests.tiny import tiny_tokenizer

_SIZES = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
_SIZES |= dict(initializer_range=0.1, max_position_embeddings=4096)
_WINDOWS = dict(head_dim=8, sliding_window=24, layer_types=["sliding_attention", "full_attention"])
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=16)
_MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1], partial_rotary_factor=1.0)
_LINEAR = dict(head_dim=8, rope_parameters=_MROPE, layer_types=["linear_attention", "full_attention"])
_LINEAR |= dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
_VISION = dict(depth=2, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32, patch_size=2)
_VISION |= dict(num_position_embeddings=16, deepstack_visual_indexes=[0])
_LONGROPE = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 4, long_factor=[8.0] * 4)
_LATENT = dict(kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8)
_GROUPED = _EXPERTS | dict(n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1)

# The model's type, its template, and its config.
FAMILIES = {
    "Llama 3": ("llama", "llama3_1", {}),
    "Qwen2.5": ("qwen2", "qwen2_5", {}),
    "Qwen3": ("qwen3", "qwen3", dict(head_dim=8)),
    "Qwen3 MoE": ("qwen3_moe", "qwen3", _EXPERTS | dict(num_experts=4, output_router_logits=True)),
    "Qwen3-VL": ("qwen3_vl", "qwen3_vl", dict(head_dim=8, rope_parameters=_MROPE, vision=True)),
    "Qwen3.5": ("qwen3_5", "qwen3_5_think", _LINEAR | dict(vision=True)),
    "Gemma 2": ("gemma2", "gemma", _WINDOWS),
    "Gemma 3": ("gemma3_text", "gemma3", _WINDOWS),
    "Mistral": ("mistral", "mistral_medium_3_5", dict(sliding_window=24)),
    "Mixtral": ("mixtral", None, dict(num_local_experts=4)),
    "Phi-3.5": ("phi3", "phi3_5", dict(rope_parameters=_LONGROPE, original_max_position_embeddings=256)),
    "gpt-oss": ("gpt_oss", "gptoss", _WINDOWS | dict(num_local_experts=4, num_experts_per_tok=2)),
    "GLM-4.5": ("glm4_moe", "glm4moe", _GROUPED | dict(head_dim=8)),
    "DeepSeek-V3": ("deepseek_v3", "deepseekv3", _GROUPED | _LATENT | dict(num_key_value_heads=4)),
    "Command R7B": ("cohere2", "cohere2", _WINDOWS),
    "LFM2": ("lfm2", "lfm2", dict(layer_types=["conv", "full_attention"])),
    "SmolLM3": ("smollm3", None, {}),
    "OLMo 2": ("olmo2", None, {}),
}


def model_and_tokenizer(family):
    kind, template, own = FAMILIES[family]
    tokenizer = shipped_tokenizer(template) if template else tiny_tokenizer()
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    text = _SIZES | ends | dict(vocab_size=len(tokenizer) + 8) | own
    torch.manual_seed(0)
    if text.pop("vision", False):
        config = AutoConfig.for_model(kind, text_config=text, vision_config=_VISION)
        return AutoModelForImageTextToText.from_config(config).eval(), tokenizer
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **text)).eval(), tokenizer


def saved_family(family, folder):
    for part in model_and_tokenizer(family):
        part.save_pretrained(folder)
    return str(folder)
