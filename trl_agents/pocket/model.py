"""A Llama with random weights and one token for each word."""

from collections.abc import Iterable

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

_UNKNOWN, _REPLY, _END = "<unknown>", "<reply>", "<end>"
_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}<reply> {{ message.content }} <end> "
    "{% else %}{{ message.content }} {% endif %}{% endfor %}{% if add_generation_prompt %}<reply> {% endif %}"
)
# A trainer's first check of a model feeds it token ids up to here.
_LEAST_VOCABULARY = 64


def pocket_model(
    words: Iterable[str], seed: int = 0, width: int = 64, layers: int = 2
) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    """Make a model to train from nothing.

    Args:
        words: All that its prompts and replies are made of. Any other word is read as one and the same.
        seed: Decides the weights.
        width, layers: Its size. The width is a multiple of 8.

    Returns:
        The model and its tokenizer, for a trainer's `model` and `processing_class`.
    """
    vocabulary = {word: i for i, word in enumerate(dict.fromkeys([_UNKNOWN, _REPLY, _END, *words]))}
    backend = Tokenizer(models.WordLevel(vocabulary, _UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([_REPLY, _END])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, chat_template=_TEMPLATE)
    config = LlamaConfig(
        vocab_size=max(len(vocabulary), _LEAST_VOCABULARY),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=vocabulary[_END],
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return LlamaForCausalLM(config), tokenizer
