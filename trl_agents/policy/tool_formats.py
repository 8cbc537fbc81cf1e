"""How a model is shown its tools, and how its calls are written and read."""

import copy
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from trl.chat_template_utils import add_response_schema

from trl_agents._utils.tool_calls import TAGGED_CALL, ToolCall, call_from_json
from trl_agents.episodes import Messages, Tools
from trl_agents.policy.conversation import call_message, result_messages
from trl_agents.policy.parsing import split_thoughts
from trl_agents.policy.template import ANSWER, ASKED, FOLLOW_UP, QUESTION, ChatTemplate
from trl_agents.policy.turns import Reasoning

_TRIAL_CALL = ToolCall("look", {"place": "attic"})
_TRIAL_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}}
_TRIAL_TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "Peer.", "parameters": _TRIAL_PARAMETERS}}
]
HOW_TO_CALL = (
    'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. '
    "A reply without a call is your final answer."
)
# gpt-oss writes a call's recipient after the channel, where its template, and so the parser, has it before.
_RECIPIENT_LAST = re.compile(r"<\|channel\|>commentary (to=functions\.[^\s<]+)\s*(?:<\|constrain\|>)?(?:json)?(?=<)")


class PlainTools:
    """A tool format for any template: the system message lists the tools, and calls and results are tagged text."""

    # The token that ends a reply with tool calls, if it differs from the usual end of a turn.
    stop = ""

    def __init__(self, template: ChatTemplate, reasoning: Reasoning) -> None:
        self._template = template
        self._reasoning = reasoning

    def for_template(self, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        chat: list[Mapping[str, Any]] = []
        for is_result, some in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result:
                results = (f"<tool_response>{message['content']}</tool_response>" for message in some)
                chat.append({"role": "user", "content": "\n".join(results)})
            else:
                chat += ({"role": message["role"], "content": self._text(message)} for message in some)
        if tools:
            listed = [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools]
            rules = [chat.pop(0)["content"]] if chat[0]["role"] == "system" else []
            chat.insert(0, {"role": "system", "content": "\n".join([*rules, "Your tools:", *listed, HOW_TO_CALL])})
        return chat, ()

    def read(self, reply: str, opening: str, tools: Tools) -> tuple[list[ToolCall], str, str]:
        """Return a reply's calls, its other text and its thought. Raise a `ValueError` if a call is broken."""
        thought, answer = split_thoughts(self._reasoning.as_think_tags(opening + reply))
        text = TAGGED_CALL.sub("", answer).strip().removeprefix(self._reasoning.answer_prefix.strip())
        if "tool_call>" in text:
            raise ValueError("A call is not closed, or not opened.")
        return [call_from_json(json.loads(inner)) for inner in TAGGED_CALL.findall(answer)], text.strip(), thought

    def _text(self, message: Mapping[str, Any]) -> str:
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = (f"<tool_call>{json.dumps(function, ensure_ascii=False)}</tool_call>" for function in functions)
        return "\n".join(filter(None, [message["content"], *calls]))


class OwnTools(PlainTools):
    """The template's native tool format, read with transformers' response parser.

    Raises:
        ValueError: The template, or the parser, fails on a trial call.
    """

    def __init__(self, template: ChatTemplate, reasoning: Reasoning, stops: Collection[str], as_json: bool) -> None:
        super().__init__(template, reasoning)
        self.as_json = as_json
        self._parser = copy.copy(template.tokenizer)
        if getattr(self._parser, "response_template", None) is None:
            add_response_schema(self._parser)
        self._parser.response_template = _keeping_spaces(self._parser.response_template)
        self.response_template = self._parser.response_template
        chat = [ASKED, call_message([_TRIAL_CALL]), *result_messages([_TRIAL_CALL], FOLLOW_UP)]
        whole = template.frame(*self.for_template(chat, _TRIAL_TOOLS))[0]
        last = template.render(*self.for_template(chat[:2], _TRIAL_TOOLS), prompt=False)
        between = template.controls.findall(whole.partition("attic")[2].partition(FOLLOW_UP)[0])
        own = template.controls.findall(last.partition("attic")[2])[-1:]
        self.stop = next(iter([*(token for token in between if token in stops), *own, *between]), "")
        if "Peer." not in whole or not self.stop:
            raise ValueError("The template does not write the tools, or the end of a call.")
        reply = self.split(whole)[0] + self.stop
        self._tags = set(re.findall(r"</(\w+)>", reply.rpartition(reasoning.markers[1])[2]))
        if self.read(reply, reasoning.opening, _TRIAL_TOOLS)[0] != [_TRIAL_CALL]:
            raise ValueError("The parser does not read the template's own call.")

    def for_template(self, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        messages = copy.deepcopy(messages)
        if self.as_json:
            for message in messages:
                for call in message.get("tool_calls", ()):
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return messages, tools

    def split(self, frame: str) -> tuple[str, str]:
        """Split a rendered question, tool calls and results into the reply and the text from its `stop` onwards."""
        reasoning = self._reasoning
        header = reasoning.header
        trailing_space = header[len(header.rstrip()) :]
        turn = frame.partition(QUESTION)[2]
        turn = turn.partition(header.strip())[2].removeprefix(trailing_space)
        reply, stop, rest = turn.partition(self.stop)
        if not reply.startswith(reasoning.opening):
            reply = reasoning.opening + reasoning.answer_prefix + reply.rpartition(reasoning.markers[1])[2]
        return reply.removeprefix(reasoning.opening), stop + rest

    def read(self, reply: str, opening: str, tools: Tools) -> tuple[list[ToolCall], str, str]:
        reply = _RECIPIENT_LAST.sub(r" \1<|channel|>commentary json", reply)
        try:
            message = self._parser.parse_response(reply, prefix=self._reasoning.header + opening, tools=list(tools))
        except (TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(str(error)) from error
        thought = next(filter(None, map(message.get, ("reasoning_content", "thinking", "reasoning"))), "")
        said = message.get("content") or ""
        acted = reply.replace(thought.strip(), "", 1)
        # The parser skips what it cannot read, so a broken call would lose its arguments or become an answer.
        for tag in self._tags:
            if f"</{tag}>" in said or len(re.findall(f"<{tag}[=> ]", acted)) != acted.count(f"</{tag}>"):
                raise ValueError(f"<{tag}> is not closed, not opened, or has no call in it.")
        text = self._template.controls.sub("", said).strip()
        return list(map(call_from_json, message.get("tool_calls") or ())), text, thought


def _keeping_spaces(response_template: Any) -> Any:
    """Return a response template that keeps the whitespace of XML arguments.

    TRL's parsers strip it, which removes the indentation of code. The chat templates put at most one newline on each
    side of an argument.
    """
    changed = copy.deepcopy(response_template)
    for field in changed["fields"].values() if isinstance(changed, dict) else ():
        options = field.get("content_args", {})
        if field.get("content") == "xml-inline" and options.get("value_parser") == {"name": "text"}:
            options["tag_pattern"] = options["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
            options["value_parser"] = {"name": "text", "args": {"strip": False}}
    return changed


def tool_format(template: ChatTemplate, reasoning: Reasoning, stops: Collection[str]) -> PlainTools:
    """Return the model's native tool format if its calls can be rendered and parsed, or else the plain one."""
    # A few templates take a call's arguments only as JSON text.
    for as_json in (False, True):
        with suppress(ValueError):
            return OwnTools(template, reasoning, stops, as_json)
    return PlainTools(template, reasoning)


def explain_plain_tools(template: ChatTemplate) -> str:
    trial: Sequence[Any] = [ASKED, call_message([ToolCall("look", {"place": ANSWER})])]
    lack = "has no tool calls"
    if ANSWER in template.attempt(trial, _TRIAL_TOOLS, prompt=False):
        lack = "has tool calls, but no `response_template` is known that reads them (set one on the tokenizer)"
    return f"The chat template {lack}. So the tools are listed in the system message, and called in <tool_call> tags."
