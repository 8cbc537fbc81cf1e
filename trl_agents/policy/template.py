"""A chat template, made to write all that it is given, and to write it alike on any day."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trl_agents.episodes import Messages, TokenIds, Tools

# Stands in for a text. It is made of private-use characters, which no template writes or trims.
_SLOT = "\ue000{}\ue001"
_SLOTS = re.compile(_SLOT.format(r"(\d+)"))
# For looking at where a template puts each part of a chat.
QUESTION, ANSWER, THOUGHT, FOLLOW_UP = (f"\ue002{letter}\ue003" for letter in "qatf")
ASKED = {"role": "user", "content": QUESTION}
# A saved agent's template has a preamble for servers, which does what this module does. These are its marks.
END_OF_PREAMBLE = "{# The lines above prompt as trl_agents did in training. The model's own template follows. #}\n"
TAGGED_TOOLS = "{# Tools are listed in the system message, and called in tags. #}\n"


class ChatTemplate:
    """Only the template can write control tokens: content always stays text.

    Args:
        options: Further variables of the template.
        day: What the template takes for today, as YYYY-MM-DD, or "today".
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any], day: str) -> None:
        name = repr(tokenizer.name_or_path)
        if "MistralCommon" in type(tokenizer).__name__:
            raise ValueError(
                f"The tokenizer of {name} is mistral-common's, which has no chat template to write prompts with. Pass "
                "as `processing_class` what `AutoTokenizer.from_pretrained(name, mistral_format=False)` returns."
            )
        if not tokenizer.chat_template:
            raise ValueError(
                f"The tokenizer of {name} has no chat template. Use an instruction-tuned model, "
                "or pass as `processing_class` a tokenizer whose `chat_template` you have set."
            )
        self.tokenizer = _without_preamble(tokenizer)
        self.source = str(self.tokenizer.chat_template)
        self.options = options
        self.clock = "" if day == "today" else _stopped_clock(date.fromisoformat(day))
        added = tokenizer.added_tokens_decoder.values()
        # Some tokenizers do not mark the tokens of their roles as special, and so would never split them.
        unmarked = {t.content for t in added if not t.special and len(t.content.strip()) > 1}
        unmarked = {token for token in unmarked - {"<think>", "</think>"} if token in self.source}
        controls = {*unmarked, *(t.content for t in added if t.special), *tokenizer.all_special_tokens}
        self.controls = re.compile("|".join(map(re.escape, sorted({*controls, _SLOT[0]}, key=len, reverse=True))))
        inside = [f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})" for token in sorted(unmarked)]
        self._inside_unmarked = re.compile("|".join(inside) or "(?!)")

        # Templates of models that also see pictures may want a list of blocks, and write nothing for a string.
        self.wants_blocks = False
        self.wants_blocks = QUESTION not in self.attempt([ASKED])
        if QUESTION not in self.render([ASKED]):
            raise ValueError(
                f"The chat template of {name} leaves the user's message out. Set another `chat_template`."
            )
        self.has_system_role = THOUGHT in self.attempt([{"role": "system", "content": THOUGHT}, ASKED])

    def render(self, messages: Messages, tools: Tools = (), prompt: bool = True) -> str:
        """The template's own text. With `prompt`, up to where the model's reply begins."""
        chat = [dict(message) for message in messages]
        for message in chat if self.wants_blocks else ():
            message["content"] = [{"type": "text", "text": message["content"]}]
        options = {**({"tools": list(tools)} if tools else {}), **self.options}
        if "strftime_now" in self.source:
            own = self.tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
            options["chat_template"] = self.clock + own
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=prompt, **options)
        except (TemplateError, TypeError, AttributeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise ValueError(f"The chat template fails on messages with the roles {roles}: {error}") from error

    def attempt(self, messages: Messages, tools: Tools = (), prompt: bool = True) -> str:
        """`render`, or "" if the template refuses."""
        try:
            return self.render(messages, tools, prompt)
        except ValueError:
            return ""

    def frame(self, messages: Messages, tools: Tools = ()) -> tuple[str, list[str]]:
        """Return the prompt with a slot for each text that the template would misread or change, and those texts."""
        if not self.has_system_role and len(messages) > 1 and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        texts: list[str] = []
        chat, tools = self._shielded([messages, tools], texts)
        if changed := _missing(chat, frame := self.render(chat, tools)):
            for message in changed:
                message["content"] = _slot(message["content"], texts)
            if lost := _missing(chat, frame := self.render(chat, tools)):
                raise ValueError(
                    f"The chat template leaves out a message of the role {lost[0]['role']!r}, so the model would not "
                    f"see {self.fill(lost[0]['content'], texts)[0]!r:.80}. Use other roles, or another template."
                )
        return frame, texts

    def fill(self, frame: str, texts: Sequence[str]) -> tuple[str, TokenIds]:
        """Return the text and the token ids of a frame, or of a part of one."""
        pieces = [(texts[int(one)], True) if i % 2 else (one, False) for i, one in enumerate(_SLOTS.split(frame))]
        text = "".join(piece for piece, _ in pieces)
        if not any(is_text and self.controls.search(piece) for piece, is_text in pieces):
            return text, self.encode(text, as_text=False)
        return text, tuple(token for piece in pieces for token in self.encode(*piece))

    def encode(self, text: str, as_text: bool) -> TokenIds:
        pieces = self._inside_unmarked.split(text) if as_text else [text]
        encoded = self.tokenizer(pieces, add_special_tokens=False, split_special_tokens=as_text, verbose=False)
        return tuple(token for ids in encoded["input_ids"] for token in ids)

    def _shielded(self, value: Any, texts: list[str]) -> Any:
        if isinstance(value, Mapping):
            return {self._shielded(name, texts): self._shielded(part, texts) for name, part in value.items()}
        if isinstance(value, list | tuple):
            return [self._shielded(part, texts) for part in value]
        return _slot(value, texts) if isinstance(value, str) and self.controls.search(value) else value


def _without_preamble(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A saved agent's tokenizer as its trainer had it, so that the next trainer writes the same prompts."""
    saved = tokenizer.chat_template
    templates = saved if isinstance(saved, Mapping) else {"default": saved}
    if not any(END_OF_PREAMBLE in source for source in templates.values()):
        return tokenizer
    own = {name: source.rpartition(END_OF_PREAMBLE)[2] for name, source in templates.items()}
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = own if isinstance(saved, Mapping) else own["default"]
    if any(TAGGED_TOOLS in source for source in templates.values()):
        tokenizer.response_template = None
    return tokenizer


def _stopped_clock(day: date) -> str:
    """A macro in the place of transformers' `strftime_now`, since a template cannot be handed a function."""
    codes = [f"%{code}" for code in "aAbBdHIjmMpSwxXyY"]
    values = {"%F": day.isoformat(), "%-d": day.day, "%-m": day.month} | {code: day.strftime(code) for code in codes}
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"


def _slot(text: str, texts: list[str]) -> str:
    texts.append(text)
    return _SLOT.format(len(texts) - 1)


def _missing(chat: Sequence[Any], text: str) -> list[Any]:
    """Templates may trim a message, quote it as JSON, or drop the thoughts of the model's earlier turns."""
    return [
        message
        for message in chat
        if message["role"] != "assistant"
        and (content := message["content"].strip()) not in text
        and json.dumps(content, ensure_ascii=False)[1:-1] not in text
    ]
