"""Wraps a chat template so that it renders all of its input, and renders it the same on any date."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trl_agents._utils.images import in_blocks, with_images
from trl_agents.episodes import EncodedImage, Images, ImageToken, Messages, TokenIds, Tools
from trl_agents.models.image_processing import ImageProcessing

# Stands in for a text or an image. It is made of private-use characters, which no template writes or trims.
_SLOT = "\ue000{}\ue001"
_SLOTS = re.compile(_SLOT.format(r"(\d+)"))
# Sentinels for finding where a template puts each part of a chat.
QUESTION, ANSWER, THOUGHT, FOLLOW_UP = (f"\ue002{letter}\ue003" for letter in "qatf")
ASKED = {"role": "user", "content": QUESTION}
# These markers identify the preamble in a saved agent's template, which does this module's work on a server.
END_OF_PREAMBLE = "{# The lines above prompt as trl_agents did in training. The model's own template follows. #}\n"
TAGGED_TOOLS = "{# Tools are listed in the system message, and called in tags. #}\n"


class ChatTemplate:
    """Renders and tokenizes chats. Only the template can write control tokens: content always stays text.

    Args:
        options: Extra variables for the template.
        day: The date that the template sees, as YYYY-MM-DD, or "today".
        processing: The model's processor, if it takes images.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: Mapping[str, Any],
        day: str,
        processing: ImageProcessing | None = None,
    ) -> None:
        self.processing = processing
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
        self.clock = "" if day == "today" else _fixed_date_macro(date.fromisoformat(day))
        added = tokenizer.added_tokens_decoder.values()
        # Some tokenizers do not mark the tokens of their roles as special, and so would never split them.
        unmarked = {t.content for t in added if not t.special and len(t.content.strip()) > 1}
        written = self.source + (tokenizer.decode([processing.placeholder]) if processing else "")
        unmarked = {token for token in unmarked - {"<think>", "</think>"} if token in written}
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
        """Return the template's output. With `prompt`, it includes the generation prompt."""
        chat = [dict(message) for message in messages]
        for message in chat:
            if self.wants_blocks and isinstance(message["content"], str):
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
        """Return the result of `render`, or "" if the template fails."""
        try:
            return self.render(messages, tools, prompt)
        except ValueError:
            return ""

    def frame(self, messages: Messages, tools: Tools = (), images: Images = ()) -> tuple[str, list[Any]]:
        """Return the prompt with slots, and what fills them: images, and texts that the template would misread.

        Args:
            images: The images whose marks in the messages are replaced.
        """
        if not self.has_system_role and len(messages) > 1 and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        texts: list[Any] = []
        shown: list[EncodedImage] = []
        if images:
            messages = [_with_image_blocks(message, images, shown) for message in messages]
        chat, tools = self._shielded([messages, tools], texts)
        frame = self.render(chat, tools)
        changed = _missing(chat, frame)
        if changed:
            for _, holder, key in changed:
                holder[key] = _slot(holder[key], texts)
            frame = self.render(chat, tools)
            for role, holder, key in _missing(chat, frame):
                raise ValueError(
                    f"The chat template leaves out a message of the role {role!r}, so the model would not "
                    f"see {self.fill(holder[key], texts)[0]!r:.80}. Use other roles, or another template."
                )
        if shown:
            frame = self._with_image_slots(frame, shown, texts)
        return frame, texts

    def fill(self, frame: str, texts: Sequence[Any]) -> tuple[str, TokenIds]:
        """Return the text and the token ids of a frame, or of a part of one. In the text, an image is its mark."""
        pieces = [(texts[int(one)], True) if i % 2 else (one, False) for i, one in enumerate(_SLOTS.split(frame))]
        images = [piece for piece, _ in pieces if isinstance(piece, EncodedImage)]
        if not images:
            return "".join(piece for piece, _ in pieces), self._encode_pieces(pieces)
        assert self.processing is not None
        expanded: list[tuple[str, bool]] = []
        stand_ins: list[ImageToken] = []
        for piece, is_text in pieces:
            if isinstance(piece, EncodedImage):
                expansion = self.processing.expansion(piece.size)
                stand_ins += [ImageToken(piece, self.processing.placeholder, expansion.count)] * expansion.count
                expanded.append((expansion.text, False))
            else:
                expanded.append((piece, is_text))
        remaining = iter(stand_ins)
        ids = self._encode_pieces(expanded)
        text = "".join(piece if isinstance(piece, str) else piece.mark for piece, _ in pieces)
        return text, tuple(next(remaining) if token == self.processing.placeholder else token for token in ids)

    def _encode_pieces(self, pieces: Sequence[tuple[str, bool]]) -> TokenIds:
        if not any(is_text and self.controls.search(piece) for piece, is_text in pieces):
            return self.encode("".join(piece for piece, _ in pieces), as_text=False)
        return tuple(token for piece in pieces for token in self.encode(*piece))

    def _with_image_slots(self, frame: str, images: Sequence[EncodedImage], texts: list[Any]) -> str:
        assert self.processing is not None
        first, *rest = frame.split(self.processing.token)
        if len(rest) != len(images):
            raise ValueError(
                f"The chat template writes {len(rest)} images where the messages have {len(images)}. It may take "
                "them only from the user, or not at all. Use another template."
            )
        return first + "".join(_slot(image, texts) + after for image, after in zip(images, rest, strict=True))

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
    """Remove the serving preamble from a saved agent's tokenizer, so the next trainer renders the same prompts."""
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


def _fixed_date_macro(day: date) -> str:
    """Return a macro that replaces `strftime_now` with a fixed date. A template cannot be passed a function."""
    codes = [f"%{code}" for code in "aAbBdHIjmMpSwxXyY"]
    values = {"%F": day.isoformat(), "%-d": day.day, "%-m": day.month} | {code: day.strftime(code) for code in codes}
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"


def _with_image_blocks(message: Mapping[str, Any], images: Images, shown: list[EncodedImage]) -> Mapping[str, Any]:
    """Turn a message's image marks into blocks, and append the images to `shown`. The model's marks stay text."""

    def block(image: EncodedImage) -> dict[str, str]:
        shown.append(image)
        return {"type": "image"}

    return message if message["role"] == "assistant" else in_blocks(with_images(message, images), block)


def _slot(filling: str | EncodedImage, texts: list[Any]) -> str:
    texts.append(filling)
    return _SLOT.format(len(texts) - 1)


def _missing(chat: Sequence[Any], text: str) -> list[tuple[str, Any, str]]:
    """Return the role, the containing dict and the key of each text that the template changed or dropped.

    Templates may trim a message, quote it as JSON, or drop the thoughts of the model's earlier turns.
    """
    missing = []
    for message in (one for one in chat if one["role"] != "assistant"):
        content = message["content"]
        places = [(message, "content")] if isinstance(content, str) else [(one, "text") for one in content]
        for holder, key in places:
            words = holder.get(key, "").strip()
            if words not in text and json.dumps(words, ensure_ascii=False)[1:-1] not in text:
                missing.append((message["role"], holder, key))
    return missing
