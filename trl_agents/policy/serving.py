"""The tokenizer and the generation config with which a chat server prompts a model as its trainer did.

The trainer's preprocessing of a chat is written in Jinja and put before the model's own template.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.settings import ActingSettings
from trl_agents.policy.template import END_OF_PREAMBLE, TAGGED_TOOLS
from trl_agents.policy.tool_formats import HOW_TO_CALL, OwnTools

# These snippets do not loop over a message's content, since vLLM would then pass all content as lists of blocks.
_TEXT_OF = """\
{% macro text_of(message) -%}
{{ message.content if message.content is string else (message.content or []) | map(attribute="text") | join }}
{%- endmacro %}
"""
# Snippets that join texts go between the next two, so that each image keeps its position.
_IMAGES_AS_MARKS = """\
{% set chat = namespace(messages=[], text="") %}
{% for message in messages %}
  {% set chat.text = message.content if message.content is string else "" %}
  {% for block in ([] if message.content is string else message.content or []) %}
    {% set chat.text = chat.text ~ (block.text if block.type == "text" else "\ue004") %}
  {% endfor %}
  {% set chat.messages = chat.messages + [dict(message, content=chat.text)] %}
{% endfor %}
{% set messages = chat.messages %}
"""
_MARKS_AS_IMAGES = """\
{% set chat = namespace(messages=[], blocks=[]) %}
{% for message in messages %}
  {% set chat.blocks = [] %}
  {% for text in message.content.split("\ue004") %}
    {% set image = [] if loop.first else [{"type": "image"}] %}
    {% set chat.blocks = chat.blocks + image + ([{"type": "text", "text": text}] if text else []) %}
  {% endfor %}
  {% set has_images = "\ue004" in message.content %}
  {% set chat.messages = chat.messages + [dict(message, content=chat.blocks) if has_images else message] %}
{% endfor %}
{% set messages = chat.messages %}
"""
_TAGGED_TOOLS = """\
{% set chat = namespace(messages=[], results=[], lines=[]) %}
{% for message in messages %}
  {% if message.role == "tool" %}
    {% set chat.results = chat.results + ["<tool_response>" ~ text_of(message) ~ "</tool_response>"] %}
    {% if loop.last or loop.nextitem.role != "tool" %}
      {% set chat.messages = chat.messages + [{"role": "user", "content": chat.results | join("\\n")}] %}
      {% set chat.results = [] %}
    {% endif %}
  {% else %}
    {% set chat.lines = [text_of(message)] | select | list %}
    {% for call in message.tool_calls or [] %}
      {% set written = {"name": call.function.name, "arguments": call.function.arguments} | tojson %}
      {% set chat.lines = chat.lines + ["<tool_call>" ~ written ~ "</tool_call>"] %}
    {% endfor %}
    {% set chat.messages = chat.messages + [{"role": message.role, "content": chat.lines | join("\\n")}] %}
  {% endif %}
{% endfor %}
{% set messages = chat.messages %}
{% if tools %}
  {% set rules = [messages[0].content] if messages[0].role == "system" else [] %}
  {% set listed = tools | map(attribute="function") | map("tojson") | list %}
  {% set system = (rules + ["Your tools:"] + listed + [HOW_TO_CALL]) | join("\\n") %}
  {% set messages = [{"role": "system", "content": system}] + messages[rules | length:] %}
{% endif %}
{% set tools = none %}
""".replace("HOW_TO_CALL", repr(HOW_TO_CALL))
_ARGUMENTS_AS_TEXT = """\
{% set chat = namespace(messages=[], calls=[]) %}
{% for message in messages %}
  {% set chat.calls = [] %}
  {% for call in message.tool_calls or [] %}
    {% set given = call.function.arguments %}
    {% set function = dict(call.function, arguments=given if given is string else given | tojson) %}
    {% set chat.calls = chat.calls + [dict(call, function=function)] %}
  {% endfor %}
  {% set chat.messages = chat.messages + [dict(message, tool_calls=chat.calls) if chat.calls else message] %}
{% endfor %}
{% set messages = chat.messages %}
"""
_SYSTEM_IN_THE_FIRST_TURN = """\
{% if messages | length > 1 and messages[0].role == "system" %}
  {% set both = text_of(messages[0]) ~ "\\n\\n" ~ text_of(messages[1]) %}
  {% set messages = [dict(messages[1], content=both)] + messages[2:] %}
{% endif %}
"""
_TEXT_IN_BLOCKS = """\
{% set chat = namespace(messages=[]) %}
{% for message in messages %}
  {% set blocks = [{"type": "text", "text": message.content}] if message.content is string else message.content %}
  {% set chat.messages = chat.messages + [dict(message, content=blocks)] %}
{% endfor %}
{% set messages = chat.messages %}
"""


def served_tokenizer(chat: ChatFormat, calls_tools: bool) -> PreTrainedTokenizerBase:
    """Return a copy of the tokenizer whose template renders the trainer's prompts, with any tool-call parser."""
    if chat.is_raw:
        return chat.tokenizer
    tokenizer = copy.copy(chat.template.tokenizer)
    has_tagged_tools = calls_tools and not isinstance(chat.tools, OwnTools)
    preamble = _preamble(chat, calls_tools)
    asked_for = chat.template.options.get("chat_template")
    if asked_for or has_tagged_tools:
        source = tokenizer.get_chat_template(asked_for)
        names = tokenizer.chat_template
        tokenizer.chat_template = dict.fromkeys(names, source) if isinstance(names, Mapping) else source
    if isinstance(tokenizer.chat_template, Mapping):
        tokenizer.chat_template = {name: preamble + source for name, source in tokenizer.chat_template.items()}
    else:
        tokenizer.chat_template = preamble + tokenizer.chat_template
    if calls_tools:
        tokenizer.response_template = _response_template(chat)
    return tokenizer


def served_generation_config(own: GenerationConfig, chat: ChatFormat, settings: ActingSettings) -> GenerationConfig:
    """Return a config that samples and stops as evaluation does.

    The model's `own` may have a penalty that the trainer never applied.
    """
    sampling = {"temperature": settings.eval_temperature, "top_p": settings.top_p, "top_k": settings.top_k}
    stop_ids = sorted(chat.stop_ids, key=lambda token: (token != chat.ending[-1], token))
    return GenerationConfig(
        bos_token_id=own.bos_token_id,
        pad_token_id=own.pad_token_id,
        eos_token_id=stop_ids,
        do_sample=settings.eval_temperature > 0,
        **(sampling if settings.eval_temperature > 0 else {}),
    )


def _preamble(chat: ChatFormat, calls_tools: bool) -> str:
    """Return the Jinja to put before the model's template, or "" if that template needs none."""
    template = chat.template
    parts = [
        f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in template.options.items()
        if name != "chat_template" and name.isidentifier()
    ]
    if template.clock and "strftime_now" in template.source:
        parts.append(template.clock + "\n")
    if calls_tools and not isinstance(chat.tools, OwnTools):
        parts += [TAGGED_TOOLS, _TAGGED_TOOLS]
    elif calls_tools and isinstance(chat.tools, OwnTools) and chat.tools.as_json:
        parts.append(_ARGUMENTS_AS_TEXT)
    if not template.has_system_role:
        parts.append(_SYSTEM_IN_THE_FIRST_TURN)
    if template.processing and (_TAGGED_TOOLS in parts or _SYSTEM_IN_THE_FIRST_TURN in parts):
        parts = [_IMAGES_AS_MARKS, *parts, _MARKS_AS_IMAGES]
    if template.wants_blocks:
        parts.append(_TEXT_IN_BLOCKS)
    return "".join([_TEXT_OF, *parts, END_OF_PREAMBLE]) if parts else ""


def _response_template(chat: ChatFormat) -> dict[str, Any]:
    """Return the template that parses responses.

    Thoughts go in "thinking", the one field name that vLLM and every version of transformers accept.
    """
    if isinstance(chat.tools, OwnTools):
        known = chat.tools.response_template
        fields = {
            "thinking" if name == "reasoning_content" else name: field for name, field in known["fields"].items()
        }
        return {**known, "fields": fields}
    tokenizer = chat.template.tokenizer
    reasoning = chat.reasoning
    stops = [tokenizer.decode([token]) for token in sorted(chat.stop_ids) if token < len(tokenizer)]
    # What precedes an answer closes an empty content, which the answer then replaces.
    ends = filter(None, [tokenizer.decode(chat.ending), *stops, reasoning.answer_prefix.strip()])
    skips_thinking = reasoning.markers[1] in reasoning.opening
    start, end = (r"\s*".join(map(re.escape, marker.split())) for marker in reasoning.markers)
    return {
        "defaults": {"role": "assistant"},
        "start_anchor_pattern": re.escape(reasoning.header) + (f"(?:.*?{end})?" if skips_thinking else ""),
        "fields": {
            "thinking": {"open_pattern": start, "close_pattern": end, "content": "text"},
            "tool_calls": {
                "open_pattern": r"\s*<tool_call>",
                "close": "</tool_call>",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": "{content}"},
            },
            "content": {"close": list(dict.fromkeys(ends)), "content": "text"},
        },
    }
