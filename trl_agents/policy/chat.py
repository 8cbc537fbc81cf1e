"""Text to token ids and back, through a model's chat template."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from trl_agents.episodes import Messages, TokenIds

# Stands in for a message's content. It is made of private-use characters, which no template writes or trims.
_SLOT = "\ue000{}\ue001"
_SLOTS = re.compile(_SLOT.format(r"(\d+)"))
_REMEMBERED_REPLIES, _REMEMBERED_PROMPTS = 4096, 1024


class ChatFormat:
    """A tokenizer and its chat template. Only the template can write control tokens: content always stays text.

    Attributes:
        end_id: The token that ends the model's turn.
        stop_ids: All tokens that end a reply.
        reply_opening: The thinking tags that the template has already written on the model's behalf, if any.
        knows_thinking: The template deals with thinking tags, as those of reasoning models do.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        eos_ids: Iterable[int] = (),
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                f"The tokenizer of {tokenizer.name_or_path!r} has no chat template. Use an instruction-tuned model, "
                "or pass as `processing_class` a tokenizer whose `chat_template` you have set."
            )
        self._tokenizer = tokenizer
        self._start_caches()
        self._template_kwargs = dict(template_kwargs or {})
        added, template = tokenizer.added_tokens_decoder.values(), str(tokenizer.chat_template)
        # Some tokenizers do not mark the tokens of their roles as special, and so would never split them.
        unmarked = {t.content for t in added if not t.special and len(t.content.strip()) > 1 and t.content in template}
        unmarked -= {"<think>", "</think>"}
        self._control_tokens = {*unmarked, *(t.content for t in added if t.special), *tokenizer.all_special_tokens}
        inside = [f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in sorted(unmarked)]
        self._inside_unmarked = re.compile("|".join(inside) or "(?!)")
        self.knows_thinking = "<think>" in template or "</think>" in template

        end_of_turn = get_chat_template_end_of_turn_token_id(tokenizer)
        self.end_id: int = tokenizer.eos_token_id if end_of_turn is None else end_of_turn
        if self.end_id is None:
            raise ValueError(
                f"The tokenizer of {tokenizer.name_or_path!r} has no token that ends a reply. Pass as "
                "`processing_class` a tokenizer whose `eos_token` you have set."
            )
        self.stop_ids = frozenset({self.end_id, tokenizer.eos_token_id, *eos_ids} - {None})

        system, user = ({"role": role, "content": _SLOT.format(i)} for i, role in enumerate(["system", "user"]))
        try:
            self._has_system_role = system["content"] in self._render([system, user])
        except ValueError:
            self._has_system_role = False
        tail = self._render([user]).rpartition(user["content"])[2]
        # Some templates write only the closing tag, to say that there is to be no thinking.
        self.reply_opening = "".join(tail.partition("<think>")[1:]) or "<think></think>" * ("</think>" in tail)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_encode_text", "_encode_chat")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_caches()

    def _start_caches(self) -> None:
        """The same actions are listed again and again, and many situations give the same prompt."""
        self._encode_text = lru_cache(_REMEMBERED_REPLIES)(lambda text: self._encode(text, as_text=True))
        self._encode_chat = lru_cache(_REMEMBERED_PROMPTS)(lambda items: self._encode_prompt(list(map(dict, items))))

    def encode_prompt(self, messages: Messages) -> tuple[str, TokenIds]:
        """Return the text and the token ids of a chat, up to where the model's reply begins."""
        if all(len(message) == 2 for message in messages):
            return self._encode_chat(tuple(tuple(message.items()) for message in messages))
        return self._encode_prompt(messages)

    def _encode_prompt(self, messages: Messages) -> tuple[str, TokenIds]:
        if not self._has_system_role and len(messages) > 1 and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        text = self._render(messages)
        if not any(token in message["content"] for message in messages for token in self._control_tokens):
            return text, self._encode(text, as_text=False)

        frame = self._render([{**message, "content": _SLOT.format(i)} for i, message in enumerate(messages)])
        ids: TokenIds = ()
        for i, piece in enumerate(_SLOTS.split(frame)):
            is_slot = i % 2 == 1
            ids += self._encode(messages[int(piece)]["content"] if is_slot else piece, as_text=is_slot)
        return text, ids

    def encode_reply(self, text: str) -> TokenIds:
        """A whole reply. Its end marker keeps an action that is a prefix of another from being favoured."""
        return (*self._encode_text(text), self.end_id)

    def after_opening(self, reply: str) -> str:
        """A reply without the thinking tags that the template has written already."""
        if "</think>" in self.reply_opening:
            return reply.rpartition("</think>")[2]
        return reply.removeprefix("<think>") if self.reply_opening else reply

    def decode_reply(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token not in self.stop_ids])

    def last_tokens(self, text: str, count: int) -> str:
        """The end of a text, as far back as `count` tokens reach."""
        ids = self._encode(text, as_text=True)
        return text if len(ids) <= count else self._tokenizer.decode(ids[-count:]).lstrip("\ufffd")

    def _render(self, messages: Messages) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, **self._template_kwargs
            )
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages)
            raise ValueError(f"The chat template fails on messages with the roles {roles}: {error}") from error

    def _encode(self, text: str, as_text: bool) -> TokenIds:
        pieces = self._inside_unmarked.split(text) if as_text else [text]
        encoded = self._tokenizer(pieces, add_special_tokens=False, split_special_tokens=as_text, verbose=False)
        return tuple(token for ids in encoded["input_ids"] for token in ids)
