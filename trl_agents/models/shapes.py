"""The architectures of the presets' models, so that a run can be planned and a GPU checked offline."""

from typing import Any

from transformers import AutoConfig

_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", 24, 896, 4864, 14, 2, 151_936, True),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 28, 1536, 8960, 12, 2, 151_936, True),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 28, 3584, 18_944, 28, 4, 152_064, False),
    # This is the text model only. The frozen vision tower has another 0.7B parameters.
    "Qwen/Qwen2.5-VL-3B-Instruct": ("qwen2", 36, 2048, 11_008, 16, 2, 151_936, True),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", 32, 4096, 14_336, 32, 8, 128_256, False),
}


def config_of(name: str, **options: Any) -> Any:
    """Return a config with the model's shape. For any other model, `options` go to `AutoConfig.from_pretrained`."""
    if name not in SHAPES:
        return AutoConfig.from_pretrained(name, **options)
    kind, *sizes = SHAPES[name]
    return AutoConfig.for_model(kind, **dict(zip(_FIELDS, sizes, strict=True)))
