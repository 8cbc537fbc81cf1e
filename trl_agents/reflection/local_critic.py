"""A critic that runs in this process, with transformers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from trl_agents._utils.checks import check_count
from trl_agents._utils.hardware import has_accelerator, is_sharded, own_device
from trl_agents.episodes import Messages
from trl_agents.models.inputs import attention_for_any_shape, end_ids
from trl_agents.models.loading import load_model, load_processing_class, unsharded
from trl_agents.models.sampling import BatchSampler, sample_replies
from trl_agents.models.vision import attach_processor
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.settings import find_agent_file
from trl_agents.reflection.model_critic import CUT_OFF, ModelCritic


class LocalCritic(ModelCritic):
    """A frozen transformers model as the critic. Each rank holds a copy.

    Args:
        model: A model's name or path, or a model. It must not be the one that is being trained.
        tokenizer: Its tokenizer or its processor, if that cannot be loaded by the model's name.
        batch_size: The most requests in one forward pass.
        model_init_kwargs: Keyword arguments for `from_pretrained`. By default the model goes to this rank's GPU in its
            saved precision, or stays on the CPU in fp32.
        style: "name" asks for the best action. "verdict" asks, as the paper does, whether to maintain or change it.
        max_new_tokens: The most tokens in a reply, which is generated greedily.
        lookahead: The most later steps that the critic sees. It always sees the outcome.
    """

    def __init__(
        self,
        model: str | PreTrainedModel,
        tokenizer: Any = None,
        *,
        style: str = "name",
        max_new_tokens: int = 256,
        lookahead: int = 15,
        batch_size: int = 16,
        model_init_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(style, max_new_tokens, lookahead)
        check_count("batch_size", batch_size)
        self.batch_size = batch_size
        if not isinstance(model, torch.nn.Module):
            find_agent_file(model, model_init_kwargs)
            with unsharded():
                model = load_model(model, _placement() | dict(model_init_kwargs or {}))
        if is_sharded(model):
            raise ValueError("The critic's model is sharded by ZeRO-3, but each rank needs all of it. Pass its name.")
        self.model = cast(Any, model).eval()
        tokenizer = tokenizer or load_processing_class(
            self.model.name_or_path, model_init_kwargs or {}, disable_cpu_tiling=not has_accelerator()
        )
        self.sees_images = attach_processor(self.model, tokenizer) is not None
        self._chat = ChatFormat(tokenizer, end_ids(self.model))

    def replies(self, chats: Sequence[Messages]) -> list[str | None]:
        prompts = [self._chat.encode_prompt(chat)[1] for chat in chats]
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        fitting = [ids for ids in prompts if context is None or len(ids) + self.max_new_tokens <= context]
        if len(fitting) < len(prompts):
            self.last_problem = f"a request and its reply do not fit its {context} tokens. Lower `lookahead`"
        sample = partial(
            sample_replies,
            self.model,
            temperature=0.0,
            max_tokens=self.max_new_tokens,
            is_complete=lambda tokens: tokens[-1] in self._chat.stop_ids,
        )
        sampler = BatchSampler(sample, self.batch_size)
        for ids in fitting:
            sampler.add(ids, ids, 0)
        with attention_for_any_shape():
            texts = {ids: self._text(response.query.replies[0]) for ids, response in sampler.advance().items()}
        return [texts.get(ids) for ids in prompts]

    def _text(self, reply: Sequence[int]) -> str:
        text = self._chat.with_think_tags(self._chat.decode_reply(reply))
        return text if reply[-1] in self._chat.stop_ids else text + CUT_OFF


def _placement() -> dict[str, Any]:
    return {"dtype": "auto", "device_map": own_device()} if has_accelerator() else {"dtype": torch.float32}
