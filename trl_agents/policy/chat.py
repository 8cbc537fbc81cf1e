"""Chats to token ids and replies back to text, in a model's own format."""

import copy
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from trl_agents._utils.images import images_in
from trl_agents._utils.messages import THOUGHT_KEYS, Message, thought_of
from trl_agents._utils.texts import storable
from trl_agents.episodes import Images, Messages, TokenIds, Tools
from trl_agents.models.image_processing import ImageProcessing
from trl_agents.models.loading import tokenizer_in
from trl_agents.policy.conversation import TOKENS, without_tokens
from trl_agents.policy.settings import ActingSettings
from trl_agents.policy.template import ANSWER, ASKED, THOUGHT, ChatTemplate
from trl_agents.policy.tool_formats import OwnTools, PlainTools, tool_format
from trl_agents.policy.turns import THINK, Reasoning, end_of_turn

_REPLY_CACHE_SIZE = 4096
_PROMPT_CACHE_SIZE = 4096
_NO_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_PLAIN_ENGLISH = "You are in the middle of a room, and there is nothing on the table in front of you."
Encoded = tuple[str, TokenIds]


class ChatFormat:
    """Encodes chats and decodes replies with a tokenizer or a processor and its chat template.

    In "choose", a prompt extends to where an answer would begin.

    Attributes:
        is_raw: A prompt is one text, which is tokenized as it stands, without the chat template.
        ending: The tokens that end the model's turn.
        stop_ids: All tokens that end a reply.
    """

    def __init__(
        self, processing_class: Any, eos_ids: Iterable[int] = (), settings: ActingSettings | None = None
    ) -> None:
        settings = settings or ActingSettings()
        processing = ImageProcessing.of(processing_class)
        tokenizer = tokenizer_in(processing_class)
        if processing and processing_class.chat_template not in (None, tokenizer.chat_template):
            # The tokenizer's template may be the text model's, which renders no images.
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = processing_class.chat_template
        self.tokenizer = tokenizer
        self.is_raw = settings.prompt_style == "raw"
        if self.is_raw:
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = _NO_TEMPLATE
        options = settings.chat_template_kwargs or {}
        self.template = ChatTemplate(tokenizer, options, settings.template_date, processing)
        self.reasoning = Reasoning.of(self.template, settings.reasoning_markers, settings.answer_prefix)
        self._prompt_end = self.reasoning.answer_prefix if settings.action_mode == "choose" else ""
        self._start_caches()

        self.stop_ids = frozenset({tokenizer.eos_token_id, *eos_ids} - {None})
        ending = (
            settings.end_of_turn or end_of_turn(self.template, self._stops(), self.reasoning) or tokenizer.eos_token
        )
        if not ending:
            raise ValueError(
                f"The tokenizer of {tokenizer.name_or_path!r} has no token that ends a reply. Pass as "
                "`processing_class` a tokenizer whose `eos_token` you have set."
            )
        self.ending = self.template.encode(ending, as_text=False)
        if settings.end_of_turn and self.ending[-1] not in tokenizer.added_tokens_decoder:
            raise ValueError(f"`end_of_turn` is {ending!r}, which does not end in a special token of the tokenizer.")
        self.stop_ids |= {self.ending[-1]}
        self._after_reply = () if settings.end_of_turn == "" else self.ending
        self._ends_in_controls = not self.template.controls.sub("", ending)
        if settings.action_mode == "tool":
            self.stop_ids |= set(self.template.encode(self.tools.stop, as_text=False)[-1:])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_cached")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_caches()

    def _start_caches(self) -> None:
        """Create the LRU caches. The same actions are listed repeatedly, and many situations give the same prompt."""
        self._cached_text = lru_cache(_REPLY_CACHE_SIZE)(lambda text: self.template.encode(text, as_text=True))
        self._cached_chat = lru_cache(_PROMPT_CACHE_SIZE)(lambda items: self._whole(list(map(dict, items))))
        self._cached_decoding = lru_cache(_REPLY_CACHE_SIZE)(self.tokenizer.decode)
        self._cached_part = lru_cache(_PROMPT_CACHE_SIZE)(lambda make, key, *more: make(*json.loads(key), *more))

    @cached_property
    def tools(self) -> PlainTools:
        return tool_format(self.template, self.reasoning, self._stops())

    @cached_property
    def characters_a_token(self) -> float:
        """The characters per token in plain English. Most text that an agent sees has fewer."""
        return len(_PLAIN_ENGLISH) / len(self.template.encode(_PLAIN_ENGLISH, as_text=True))

    def encode_prompt(self, messages: Messages, tools: Tools = ()) -> Encoded:
        """Return the text and the token ids of a chat, up to where the model's reply begins."""
        images = images_in(messages)
        if images:
            self._check_takes_images()
            messages = [{key: value for key, value in one.items() if key != "images"} for one in messages]
        if self.is_raw:
            return self._raw(messages, tools)
        if not (tools or images) and all(len(message) == 2 for message in messages):
            return self._cached_chat(tuple(tuple(message.items()) for message in messages))
        replies = [place for place, message in enumerate(messages) if TOKENS in message]
        if not replies:
            return self._whole(messages, tools, images)

        def part(make: Callable[..., Encoded], *arguments: Any) -> Encoded:
            key = json.dumps(arguments)
            return self._cached_part(make, key, tuple(image for image in images if image.mark in key))

        # Rendering the whole chat again would change the earlier turns' tokens, thoughts and tool calls.
        chat = without_tokens(messages)
        parts = [part(self._whole, chat[: replies[0]], tools)]
        for start, end in pairwise([*replies, len(chat)]):
            reply = chat[start]
            after = chat[start + 1 : end]
            ids = tuple(messages[start][TOKENS] or self._cached_part(self.encode_message, json.dumps([reply, tools])))
            calls = reply.get("tool_calls", [])
            # What comes between two replies begins with the template's own end of the first.
            if ids[-len(self.ending) :] == self.ending and not (calls and self.tools.stop):
                ids = ids[: -len(self.ending)]
            if ids and ids[-1] in self.stop_ids:
                ids = ids[:-1]
            if images and self.template.processing:
                # vLLM would look for an image wherever the model has sampled an image token.
                ids = tuple(token for token in ids if token not in self.template.processing.reserved)
            parts += [(self._cached_decoding(ids), ids), part(self._between, calls, after)]
        return "".join(text for text, _ in parts), tuple(token for _, ids in parts for token in ids)

    def encode_reply(self, text: str) -> TokenIds:
        """Encode a whole reply. Its end marker keeps an action that is a prefix of another from being favoured."""
        return (*self._cached_text(text), *self._after_reply)

    def encode_written(self, text: str) -> TokenIds:
        """Encode a reply as the model would write it: with its own reasoning markers, or else as a plain answer."""
        reasoning = self.reasoning
        start, end = reasoning.markers
        thought, closed, answer = text.rpartition(end)
        if not closed:
            has_open_thought = "<think>" in text and start == "<think>"
            prefix = "" if has_open_thought or self._prompt_end else reasoning.answer_prefix
            return self.template.encode(prefix, as_text=False) + self.encode_reply(text)
        if start == "<think>":
            return self.encode_reply(text)
        opened = start if thought.startswith(start) else ""
        thought = thought.removeprefix(start)
        pieces = [(opened, False), (thought, True), (closed, False)]
        return (*(token for piece in pieces for token in self.template.encode(*piece)), *self.encode_reply(answer))

    def encode_message(self, message: Mapping[str, Any], tools: Tools = ()) -> TokenIds:
        """Return the reply tokens for an assistant message, with or without tool calls."""
        thought, content = self._thought_and_content(message)
        if not message.get("tool_calls"):
            return self._encode_answer(thought, content)
        message = {key: value for key, value in message.items() if key not in THOUGHT_KEYS} | {"content": content}
        if not isinstance(self.tools, OwnTools):
            return self._encode_answer(thought, self.tools.for_template([message], ())[0][0]["content"])
        ends = [{"role": "tool", "name": "", "tool_call_id": message["tool_calls"][0].get("id"), "content": ""}]
        if thought:
            message = self._with_thought(thought, message, ends)
        frame, texts = self._frame_of_calls(message, ends, tools)
        return self.template.fill(self.tools.split(frame)[0] + self.tools.stop, texts)[1]

    def decode_reply(self, ids: Sequence[int], with_ending: bool = False) -> str:
        if not with_ending and tuple(ids[-len(self.ending) :]) == self.ending and self._ends_in_controls:
            ids = ids[: -len(self.ending)]
        return storable(self.tokenizer.decode([token for token in ids if with_ending or token not in self.stop_ids]))

    def with_think_tags(self, reply: str) -> str:
        """Return a reply for the built-in parsers: with the template's opening, and its thought in `<think>`."""
        return self.reasoning.as_think_tags(self.reasoning.opening + reply)

    def last_tokens(self, text: str, count: int) -> str:
        """Return the text of the last `count` tokens."""
        ids = self.template.encode(text, as_text=True)
        return text if len(ids) <= count else self.tokenizer.decode(ids[-count:]).lstrip("\ufffd")

    def _thought_and_content(self, message: Mapping[str, Any]) -> tuple[str, str]:
        """Return a message's thought and content. `<think>` text stays in the content unless the markers differ."""
        content = message["content"]
        has_other_markers = self.reasoning.markers != THINK
        if has_other_markers and content.lstrip().startswith(THINK[0]) and THINK[1] in content:
            thought, _, answer = content.lstrip().removeprefix(THINK[0]).partition(THINK[1])
            return thought.strip(), answer.lstrip()
        return thought_of(message), content

    def _encode_answer(self, thought: str, content: str) -> TokenIds:
        reasoning = self.reasoning
        if not thought:
            return self.encode_written(reasoning.after_opening(content))
        if reasoning.around_thought is None:
            start, end = THINK if reasoning.opening else reasoning.markers
            return self.encode_written(reasoning.after_opening(start + thought + end + content))
        before, between = reasoning.around_thought
        pieces = [(before, False), (thought.strip("\n"), True), (between, False), (content, True)]
        if not self.template.controls.search(thought + content):
            pieces = [("".join(text for text, _ in pieces), False)]
        return (*(token for text, as_text in pieces for token in self.template.encode(text, as_text)), *self.ending)

    def _with_thought(self, thought: str, message: Message, results: Messages) -> Message:
        """Add a thought to a message with tool calls, in the place where the template renders it."""
        content = message["content"]

        def writes_thought(beside: str) -> bool:
            trial = message | dict.fromkeys(THOUGHT_KEYS, THOUGHT) | {"content": beside}
            trial["tool_calls"] = message["tool_calls"][:1]
            return THOUGHT in self.template.attempt(*self.tools.for_template([ASKED, trial, *results], ()))

        if writes_thought(beside=content):
            return message | dict.fromkeys(THOUGHT_KEYS, thought)
        # gpt-oss has room for one text before a call.
        if content and writes_thought(beside=""):
            return message | dict.fromkeys(THOUGHT_KEYS, f"{thought}\n\n{content}") | {"content": ""}
        if self.reasoning.markers != THINK:
            return message
        return message | {"content": THINK[0] + thought + THINK[1] + content}

    def _check_takes_images(self) -> None:
        if self.template.processing is None:
            raise ValueError(
                f"A prompt has an image, but the model {self.tokenizer.name_or_path!r} has only a tokenizer, so it "
                "reads only text. Use a vision-language model, and as any `processing_class` pass its processor."
            )
        if self.is_raw:
            raise ValueError('A prompt has an image, which needs the chat template. Unset `prompt_style="raw"`.')

    def _raw(self, messages: Messages, tools: Tools) -> Encoded:
        """Tokenize a raw prompt. As in TRL, control tokens in the text are kept, since it may be templated already."""
        if tools or len(messages) > 1 or images_in(messages):
            raise ValueError(
                '`prompt_style` is "raw", which is for prompts that are one text, without tools or images. Use "full".'
            )
        text = messages[0]["content"]
        return text, tuple(self.tokenizer(text, verbose=False)["input_ids"])

    def _whole(self, messages: Messages, tools: Tools = (), images: Images = ()) -> Encoded:
        if tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages, tools = self.tools.for_template(messages, tools)
        frame, texts = self.template.frame(self._merge_user_messages(messages), tools, images)
        return self.template.fill(frame + self._prompt_end, texts)

    def _between(self, calls: Sequence[Any], after: Messages, images: Images) -> Encoded:
        """Encode the text between two replies: the end of the one with these `calls`, and the messages `after` it."""
        if calls and isinstance(self.tools, OwnTools):
            calling = {"role": "assistant", "content": "", "tool_calls": calls}
            frame, texts = self._frame_of_calls(calling, after, (), images)
            return self.template.fill(self.tools.split(frame)[1], texts)
        if any(message["role"] == "tool" for message in after):
            after = self.tools.for_template(after, ())[0]
        frame, texts = self.template.frame(
            [ASKED, {"role": "assistant", "content": ANSWER}, *self._merge_user_messages(after)], images=images
        )
        if ANSWER not in frame:
            raise ValueError('The chat template leaves out the model\'s earlier turns. Use `history="window"`.')
        return self.template.fill(frame.partition(ANSWER)[2] + self._prompt_end, texts)

    def _merge_user_messages(self, messages: Messages) -> Messages:
        """Merge consecutive user messages if the template requires roles to alternate."""
        chat: list[Mapping[str, Any]] = []
        for message in messages:
            if chat and chat[-1]["role"] == message["role"] == "user" and self._must_alternate:
                chat[-1] = {**chat[-1], "content": f"{chat[-1]['content']}\n\n{message['content']}"}
            else:
                chat.append(message)
        return chat

    @cached_property
    def _must_alternate(self) -> bool:
        return not self.template.attempt([ASKED, ASKED])

    def _frame_of_calls(
        self, message: Mapping[str, Any], after: Messages, tools: Tools, images: Images = ()
    ) -> tuple[str, list[Any]]:
        chat = [ASKED, message, *after]
        calls = message["tool_calls"]
        if len(calls) > 1 and not self.template.attempt(*self.tools.for_template(chat, tools)):
            # Llama's template refuses several calls, which its model may write all the same.
            chat[1] = {**message, "tool_calls": calls[:1]}
        return self.template.frame(*self.tools.for_template(chat, tools), images=images)

    def _stops(self) -> set[str]:
        return {self.tokenizer.decode([token]) for token in self.stop_ids if token < len(self.tokenizer)}
