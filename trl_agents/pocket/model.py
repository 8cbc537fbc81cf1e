"""A Llama with random weights and one token for each word."""

import math
from collections.abc import Iterable

import torch
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from torch.nn.functional import normalize
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from trl_agents.pocket.words import SummaryWords

_UNKNOWN = "<unknown>"
_REPLY = "<reply>"
_END = "<end>"
_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}<reply> {{ message.content }} <end> "
    "{% else %}{{ message.content }} {% endif %}{% endfor %}{% if add_generation_prompt %}<reply> {% endif %}"
)
# A trainer's first check of a model feeds it token ids up to here.
_MIN_VOCAB_SIZE = 64
# Every word's embedding has this value in dimension 0, which the attention uses as a bias.
_CONSTANT = 4.0
# At the start, the last head's attention falls with this power of a word's distance. The first head's is even.
_RECENCY = 1.5
# For text, the power is larger. It is fitted to distances up to the reach, and is gentle over the nearest words.
_TEXT_RECENCY = 3.0
_NEAREST_WORDS = 4
_REACH = 1024
_RIDGE = 1e-3
# Adam's steps have one size, so weights that are this much smaller learn this much faster. An RMSNorm makes up for it.
_EMBEDDING_SCALE = 0.01
_OUTPUT_SCALE = 1 / 8


def pocket_model(
    words: Iterable[str],
    seed: int = 0,
    width: int = 64,
    layers: int = 2,
    heads: int = 2,
) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    """Create a tiny, randomly initialized Llama and its word-level tokenizer, to train from scratch.

    The initial weights suit finding one relevant word in a long text. With the `words` of `alfworld_prompt` or
    `webshop_prompt`, they suit those short summaries instead.

    Args:
        words: The vocabulary of the prompts and replies. Other words map to one unknown token. An entry with spaces
            is a single token too. List each whole action as an entry, since multi-token actions are learnt slowly.
        seed: The seed of the initial weights.
        width, layers, heads: The model's size. `width` must be a multiple of 4 times `heads`.

    Returns:
        The model and its tokenizer, for a trainer's `model` and `processing_class`.
    """
    vocabulary = {word: i for i, word in enumerate(dict.fromkeys([_UNKNOWN, _REPLY, _END, *words]))}
    backend = Tokenizer(models.WordLevel(vocabulary, _UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([_REPLY, _END])
    backend.add_tokens([AddedToken(entry, single_word=True) for entry in vocabulary if len(entry.split()) > 1])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, chat_template=_TEMPLATE)
    config = LlamaConfig(
        vocab_size=max(len(vocabulary), _MIN_VOCAB_SIZE),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        bos_token_id=None,
        eos_token_id=vocabulary[_END],
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = LlamaForCausalLM(config)
        _initialise(model, reply_id=vocabulary[_REPLY])
    if not isinstance(words, SummaryWords):
        _adapt_to_text(model)
    return model, tokenizer


@torch.no_grad()
def _initialise(model: LlamaForCausalLM, reply_id: int) -> None:
    """Start with a last hidden state that depends on every word of the prompt, and with a uniform policy.

    At Llama's own small scale, the first updates drown the prompt in what all states have in common. The model then
    never finds the words that matter later, such as the kind of task.
    """
    width = model.config.hidden_size
    embeddings = model.model.embed_tokens.weight
    embeddings.copy_(normalize(torch.randn_like(embeddings)) * width**0.5)
    embeddings[:, 0] = _CONSTANT
    embeddings[reply_id] *= 0.2
    for name, weight in model.model.layers.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight[:, 0] = _recency_biases(model.config) / _normalised_constant(model.config)
        elif weight.ndim == 2:
            weight.normal_(std=width**-0.5)
            weight[:, 0] = 0.0
    model.model.norm.weight.fill_(2.0)
    model.lm_head.weight.normal_(std=0.005)


def _recency_biases(config: LlamaConfig) -> torch.Tensor:
    """Return biases for recency. A head with the same bias in its queries and keys prefers near words, through RoPE.

    Its scores are a sum of cosines of the distance, which falls like a logarithm.
    """
    size = config.head_dim
    powers = torch.linspace(0, _RECENCY, config.num_attention_heads)
    strengths = (2 * powers * math.log(config.rope_parameters["rope_theta"]) / size**0.5).sqrt()
    # The slowest frequencies are the same all along a short prompt.
    is_fast = torch.arange(size) < size / 3
    return torch.outer(strengths, is_fast.float()).flatten()


@torch.no_grad()
def _adapt_to_text(model: LlamaForCausalLM) -> None:
    """Let one word among a hundred, such as the answer to a look, come to decide the action within a few rollouts."""
    config = model.config
    attention = model.model.layers[0].self_attn
    # Large queries and keys let a change of a word's embedding draw attention to the word.
    attention.q_proj.weight *= 5
    attention.k_proj.weight *= 5
    attention.o_proj.weight *= 4
    query, key = _falling_biases(model.model.rotary_emb.inv_freq)
    powers = torch.linspace(0, _TEXT_RECENCY, config.num_attention_heads)
    strengths = (powers * config.head_dim**0.5).sqrt() / _normalised_constant(config)
    attention.q_proj.weight[:, 0] = torch.outer(strengths, query).flatten()
    attention.k_proj.weight[:, 0] = torch.outer(strengths, key).flatten()
    model.model.embed_tokens.weight *= _EMBEDDING_SCALE
    model.lm_head.weight *= _OUTPUT_SCALE
    model.model.norm.weight /= _OUTPUT_SCALE


def _falling_biases(frequencies: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a query and a key whose rotary product is a least-squares fit to minus the logarithm of their distance.

    The few equal cosines of `_recency_biases` leave a small head almost blind to the third and fourth word back.
    """
    distances = torch.arange(_REACH).float()
    weights = normalize(1 / (distances + _NEAREST_WORDS), p=1, dim=0)
    angles = torch.outer(distances, frequencies)
    waves = torch.cat([angles.cos(), -angles.sin()], dim=1)
    waves -= weights @ waves
    weighted = waves.T * weights
    target = -(distances + _NEAREST_WORDS).log()
    coefficients = torch.linalg.solve(weighted @ waves + _RIDGE * torch.eye(len(weighted)), weighted @ target)
    sizes = coefficients.view(2, -1).norm(dim=0).sqrt()
    return coefficients / sizes.repeat(2), torch.cat([sizes, torch.zeros_like(sizes)])


def _normalised_constant(config: LlamaConfig) -> float:
    """Return the value of `_CONSTANT` after the first RMSNorm."""
    return _CONSTANT / (1 + _CONSTANT**2 / config.hidden_size) ** 0.5
