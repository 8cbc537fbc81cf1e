"""A sequence classifier as a reward function, as `GRPOTrainer` uses one."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from trl_agents._utils.hardware import own_device
from trl_agents.models.loading import load_tokenizer, unsharded
from trl_agents.storage.chats.messages import blocks_of, kind_of

_BATCH_SIZE = 8
# The other options, such as `revision` and `subfolder`, apply only to the policy's files.
_SHARED_OPTIONS = ("dtype", "attn_implementation", "trust_remote_code", "token", "cache_dir")


class RewardModel:
    """Rewards a prompt and its completion with a classifier's first logit. Each rank holds a full copy.

    Args:
        model: A model's name or path, or a model for sequence classification.
        tokenizer: Its tokenizer, or None for the one that is saved with it.
        loading_options: The policy's `model_init_kwargs`.
        template_options: The policy's `chat_template_kwargs`.
    """

    def __init__(
        self, model: Any, tokenizer: Any, loading_options: Mapping[str, Any], template_options: Mapping[str, Any]
    ) -> None:
        options = {name: loading_options[name] for name in _SHARED_OPTIONS if name in loading_options}
        if isinstance(model, str | Path):
            model = _load(str(model), options)
        elif model.can_generate():
            raise TypeError(f"`reward_funcs` has a {type(model).__name__}. Pass a model for sequence classification.")
        path = model.config.name_or_path
        if tokenizer is None and not path:
            raise ValueError("A reward model was made in memory. Pass its tokenizer as `reward_processing_classes`.")
        self.__name__ = Path(path).name or type(model).__name__
        self.tokenizer = load_tokenizer(path, options) if tokenizer is None else tokenizer
        self._template_options = template_options
        if self.tokenizer.pad_token is None:
            self.tokenizer = copy.deepcopy(self.tokenizer)
            self.tokenizer.pad_token = self.tokenizer.eos_token
        # The score is read at the last token that is not padding.
        model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        self.model = (model.to(own_device()) if model.device.type == "cpu" else model).eval()

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        texts = [self._text(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        distinct = sorted(dict.fromkeys(texts), key=len)
        scores: dict[str, float] = {}
        for start in range(0, len(distinct), _BATCH_SIZE):
            batch = distinct[start : start + _BATCH_SIZE]
            inputs = self.tokenizer(
                text=batch, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False
            )
            with torch.inference_mode():
                logits = self.model(**inputs.to(self.model.device)).logits
            scores.update(zip(batch, logits[:, 0].tolist(), strict=True))
        return [scores[text] for text in texts]

    def __repr__(self) -> str:
        return f"RewardModel({self.__name__!r})"

    def _text(self, chat: Any) -> str:
        if isinstance(chat, str):
            return chat
        if any(kind_of(block) == "image" for message in chat for block in blocks_of(message["content"])):
            raise ValueError(f"An episode has an image, but the reward model {self.__name__} reads only text.")
        return self.tokenizer.apply_chat_template(chat, tokenize=False, **self._template_options)


def _load(name: str, options: Mapping[str, Any]) -> Any:
    try:
        with unsharded():
            model, found = AutoModelForSequenceClassification.from_pretrained(
                name, output_loading_info=True, **options
            )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"`reward_funcs` has the text {name!r}, which names a reward model, but none could be loaded. {error}"
        ) from error
    if found["missing_keys"]:
        raise ValueError(
            f"The reward model {name} lacks the weight {min(found['missing_keys'])}, so its rewards would be random. "
            "Use a model that was trained for sequence classification."
        )
    return model
