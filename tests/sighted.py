"""Tiny random vision-language models with their families' own processors, and a world that only pictures tell."""

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    Gemma3ImageProcessorPil,
    Gemma3Processor,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    Qwen2VLImageProcessorPil,
    Qwen2VLProcessor,
)

from tests.chats import shipped_tokenizer
from tests.models.families import FAMILIES
from tests.tiny import make_trainer
from tests.worlds import GuidedCorridor
from trl_agents import TimeStep
from trl_agents._utils.images import in_blocks, trl_block

_TEXT = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
_TEXT |= dict(initializer_range=0.1, max_position_embeddings=4096)
_TOWER = dict(hidden_size=16, intermediate_size=16, initializer_range=0.1, patch_size=4)
_SIGLIP = _TOWER | dict(num_hidden_layers=1, num_attention_heads=2, image_size=16)
_MROPE = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1])
_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


class QwenProcessor(Qwen2VLProcessor):
    """Without its video processor, which needs torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


def frame(seed, width=16, height=16):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def seeing_model(family="SmolVLM"):
    """Return a model and its processor."""
    kind, processor, text, options = {"S": _smolvlm, "Q": _qwen, "G": _gemma}[family[0]](family)
    tokenizer = processor.tokenizer
    processor.chat_template = tokenizer.chat_template
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    config = AutoConfig.for_model(kind, text_config=_TEXT | ends | text | {"vocab_size": len(tokenizer)}, **options)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.named_parameters():
        # Gemma's projector starts at zero, and would hide the image.
        if "mm_input_projection" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return model, processor


def _smolvlm(_):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = shipped_tokenizer("idefics3", ["<image>", "<fake_token_around_image>", "<global-img>", *tiles])
    images = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = Idefics3Processor(images, tokenizer, image_seq_len=4)
    options = dict(vision_config=_SIGLIP, scale_factor=2, image_token_id=processor.image_token_id, pad_token_id=None)
    return "idefics3", processor, {"model_type": "llama"}, options


def _qwen(family):
    tower = _TOWER | dict(depth=1, num_heads=2, out_hidden_size=32)
    if family == "Qwen2.5-VL":
        kind = "qwen2_5_vl"
        template = "qwen2_5_vl"
        text = {"rope_parameters": dict(_MROPE)}
        tower |= dict(window_size=16, fullatt_block_indexes=[0])
    else:
        kind, template, own = FAMILIES[family]
        text = {name: value for name, value in own.items() if name != "vision"}
        tower |= dict(num_position_embeddings=16, deepstack_visual_indexes=[0])
    tokenizer = shipped_tokenizer(template, _QWEN_TOKENS)
    images = Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    options = dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN_TOKENS), strict=True))
    return kind, QwenProcessor(images, tokenizer), text, options | {"vision_config": tower}


def _gemma(_):
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = shipped_tokenizer("gemma3", tokens.values())
    # As in Gemma's own vocabulary, the newlines around an image join those of the text.
    tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])
    tokenizer._set_model_specific_special_tokens(tokens)
    images = Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    text = dict(head_dim=8, sliding_window=24, layer_types=["sliding_attention", "full_attention"])
    options = dict(vision_config=_SIGLIP, mm_tokens_per_image=4, image_token_index=tokenizer.image_token_id)
    return "gemma3", Gemma3Processor(images, tokenizer, image_seq_length=4), text, options


class PictureCorridor(GuidedCorridor):
    """The corridor, in which each observation has become a picture beside the same text."""

    def reset(self, **task):
        return self._drawn(super().reset(**task))

    def step(self, action):
        return self._drawn(super().step(action))

    def _drawn(self, step):
        seed = sum(step.observation.encode())
        picture = frame(seed, width=16 + 8 * (seed % 2))
        return TimeStep(**vars(step) | {"observation": "A room.", "images": [picture]})


def make_seeing_trainer(folder, family="SmolVLM", trainer_options=None, make=make_trainer, **settings):
    model, processor = seeing_model(family)
    options = {"model": model, "processing_class": processor, "environment_factory": PictureCorridor}
    small = {"prompt_style": "brief", "max_episode_steps": 3}
    return make(folder, trainer_options=options | (trainer_options or {}), **small | settings)


def plain_inputs(processor, messages, **options):
    """What the processor alone makes of some messages."""
    chat = [in_blocks(message, trl_block) for message in messages]
    for message in (one for one in chat if isinstance(one["content"], str)):
        message["content"] = [{"type": "text", "text": message["content"]}]
    images = [block["image"] for message in chat for block in message["content"] if block["type"] == "image"]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, **options)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def plain_logps(model, processor, messages, reply, temperature=1.0):
    """The log-probabilities of a reply's tokens, from the model's plain forward pass on pixels."""
    inputs = dict(plain_inputs(processor, messages))
    fed = torch.tensor([reply[:-1]], dtype=torch.long)
    later = {"input_ids": fed, "attention_mask": torch.ones_like(fed)}
    for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], later.get(name, torch.zeros_like(fed))], dim=1)
    logits = model(**inputs, use_cache=False).logits[0, -len(reply) :]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), list(reply)]
