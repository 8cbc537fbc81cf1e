"""The default prompt, and the bound on any prompt's length."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from trl_agents._utils.errors import PromptTooLong, RefusedCall
from trl_agents._utils.images import MARK, with_images
from trl_agents._utils.messages import SYSTEM_ROLES
from trl_agents._utils.tool_calls import NO_CALL_YET
from trl_agents.episodes import (
    Call,
    Chat,
    ChatSource,
    Images,
    Messages,
    Situation,
    TokenIds,
    Tools,
    image_tokens,
    with_marks,
)
from trl_agents.policy.conversation import State, as_turns, tool_prompt, with_matched_calls, without_tokens
from trl_agents.policy.outside import forced_opening
from trl_agents.storage.chats.messages import blocks_of, place_images, read_messages

if TYPE_CHECKING:
    from trl_agents.policy.chat import ChatFormat

# A builder may have a method `label_actions(situation)`, which returns each action's label in "choose".
PromptBuilder = Callable[[Situation], str | Messages]

_REPLY_FORMATS = {
    # Small models keep to a form that they are shown far more often than to one that is described.
    "generate": (
        "Reply in exactly this form, with one action:\n<think>your brief reasoning</think><action>your action</action>"
    ),
    "choose": "Reply with one action.",
}
_CUT_MARK = " [...] "
# No real text packs more into a token on average, so a longer prompt need not be tokenized to be too long.
_MAX_CHARACTERS_PER_TOKEN = 32
# Used only to estimate how many turns fit. A turn has at least its role headers.
_CHARACTERS_AROUND_A_TURN = 32


def default_prompt(situation: Situation) -> list[dict[str, str]]:
    if situation.action_mode == "tool":
        return tool_prompt(situation)
    if situation.is_chat:
        system = "\n".join(filter(None, [situation.rules, _REPLY_FORMATS[situation.action_mode]]))
        return as_turns(situation, system, lambda state: _describe(state, situation.action_mode))
    return chat_for(situation, _REPLY_FORMATS[situation.action_mode], describe_history(situation))


def brief_prompt(situation: Situation) -> list[dict[str, str]]:
    """Show only the goal, the observation and the last actions, so steps on one page differ in few tokens."""
    if situation.action_mode == "tool":
        opening = tuple(message for message in situation.opening if message["role"] not in SYSTEM_ROLES)
        return tool_prompt(replace(situation, rules="", opening=opening))
    if situation.is_chat:
        return as_turns(situation, _REPLY_FORMATS[situation.action_mode], lambda state: state.observation)
    lines = [f"Goal: {situation.goal}"] if situation.goal else []
    lines.append(f"Observation: {situation.observation}")
    if situation.history:
        lines.append(f"Your last actions: {', '.join(action or '(none)' for _, action in situation.history)}")
    system = _REPLY_FORMATS[situation.action_mode]
    return [{"role": "system", "content": system}, {"role": "user", "content": "\n".join(lines)}]


PROMPT_STYLES: dict[str, PromptBuilder] = {"full": default_prompt, "brief": brief_prompt, "raw": default_prompt}


def source_of(builder: PromptBuilder) -> ChatSource:
    return "prompt_style" if builder is default_prompt or builder is brief_prompt else "prompt_builder"


def labels_actions(builder: object) -> bool:
    return hasattr(builder, "label_actions")


def describe_history(situation: Situation, thoughts: Sequence[str] = ()) -> list[str]:
    lines = []
    for (observation, action), thought in zip(situation.history, chain(thoughts, repeat("")), strict=False):
        lines.append(f"Earlier observation: {observation}")
        if thought:
            lines.append(f"Your thought: {thought}")
        lines.append(f"Your action: {action or '(none)'}")
    return lines


def chat_for(situation: Situation, instruction: str, past: Sequence[str]) -> list[dict[str, str]]:
    """Write the chat for one step. What changes least comes first, so that the steps of a group share a prefix."""
    lines = [f"Goal: {situation.goal}"] if situation.goal else []
    lines.append(_describe(situation, situation.action_mode, past))
    system = "\n".join(filter(None, [situation.rules, instruction]))
    return [{"role": "system", "content": system}, {"role": "user", "content": "\n".join(lines)}]


def _describe(state: State, action_mode: str, past: Sequence[str] = ()) -> str:
    # Only a model that writes its own action can go beyond the list.
    title = "Suggested actions" if state.free_form and action_mode == "generate" else "Actions"
    separator = "\n" if any("," in action for action in state.actions) else ", "
    listed = [f"{title}: {separator.join(_stable_first(state.actions))}"] if state.actions else []
    return "\n".join([*listed, *past, f"Observation: {state.observation}"])


def build_messages(builder: PromptBuilder, situation: Situation) -> Messages:
    """Return the builder's messages with their images, adding any goal or observation images that it left out."""
    messages = as_messages(builder(situation), situation.images)
    if not (situation.images or situation.earlier_images):
        return messages
    needed = [*(image for image in situation.earlier_images if image.mark in situation.goal), *situation.images]
    left_out = [image for image in needed if not any(image.mark in message["content"] for message in messages)]
    *earlier, last = messages
    chat = [*earlier, {**last, "content": with_marks(last["content"], left_out)}]
    known = (*situation.earlier_images, *situation.images)
    return [message if message["role"] == "assistant" else with_images(message, known) for message in chat]


def as_messages(built: Any, images: Images = ()) -> Messages:
    """Validate a prompt builder's result and return it as messages. `images` fill its empty image blocks."""
    if isinstance(built, str):
        return [{"role": "user", "content": built}]
    blocks = [
        block
        for message in (built if isinstance(built, list | tuple) else ())
        if isinstance(message, Mapping)
        for block in blocks_of(message.get("content"))
    ]
    if blocks:
        try:
            return read_messages(place_images(built, images) if {"type": "image"} in blocks else built)
        except ValueError as error:
            raise ValueError(f"`prompt_builder` returned messages that cannot be used: {error}") from None
    if not (isinstance(built, Sequence) and built and all(map(_is_message, built))):
        raise ValueError(
            f'`prompt_builder` returned {built!r:.80}. Return a string, or a list of {{"role": ..., "content": text}}.'
        )
    return built


def as_text(messages: Messages) -> str:
    """Format a chat as readable text, for use where there is no template."""
    return "\n".join(
        f"[{message['role']}]\n{message['content']}"
        + "".join(json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
        for message in messages
    )


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _stable_first(actions: Sequence[str]) -> list[str]:
    """Put the actions with the most common verb first, such as ALFWorld's "go to …". They rarely change."""
    verbs = [re.split(r"\W", action, maxsplit=1)[0] for action in actions]
    ((commonest, count),) = Counter(verbs).most_common(1)
    pairs = sorted(zip(actions, verbs, strict=True), key=lambda pair: count > 2 and pair[1] != commonest)
    return [action for action, _ in pairs]


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: TokenIds
    messages: Messages
    shortened: bool
    chat: Chat


@dataclass(frozen=True)
class Prompter:
    """Turns situations into prompts of at most `max_length` tokens."""

    chat: "ChatFormat"
    builder: PromptBuilder
    max_length: int

    def __call__(self, situation: Situation) -> Prompt:
        if situation.call:
            return self._prompt_for_call(situation.call)
        tried = self.likely_to_fit(situation)
        return self.fitted(situation, tried, self._fit(tried))

    def likely_to_fit(self, situation: Situation) -> Situation:
        """Return the situation to try first. Turns far past the length limit are dropped without being tokenized."""
        if not situation.turns:
            return situation
        room = self.chat.characters_a_token * self.max_length
        for count, turn in enumerate(reversed(situation.turns)):
            if room < 0:
                return _with_last_turns(situation, count, _keeps_opening(situation))
            room -= len(turn.observation) + len(turn.reply) + _CHARACTERS_AROUND_A_TURN
        return situation

    def messages(self, situation: Situation) -> Messages:
        return build_messages(self.builder, situation)

    def encode(self, messages: Messages, tools: Tools) -> Prompt | None:
        """Apply the chat template and tokenize. Return None if the prompt is too long."""
        if sum(len(message["content"]) for message in messages) > _MAX_CHARACTERS_PER_TOKEN * self.max_length:
            return None
        text, ids = self.chat.encode_prompt(messages, tools)
        return self._prompt(text, ids, messages, tools) if len(ids) <= self.max_length else None

    def fitted(self, situation: Situation, tried: Situation, prompt: Prompt | None) -> Prompt:
        """Fit the prompt, given a first try: drop the oldest history, and then the middle of the observation."""
        if prompt and tried is situation:
            return prompt
        total = len(situation.history)
        keeps_opening = _keeps_opening(situation)
        least = int(keeps_opening)

        def with_turns(count: int) -> Prompt | None:
            if count == len(tried.history):
                return prompt
            return self._fit(_with_last_turns(situation, count, keeps_opening))

        count, best = _most_that_fits(with_turns, least, total, len(tried.history))
        if best and count == total:
            return best
        best = best or self._cut(_with_last_turns(situation, least, keeps_opening))
        bare = situation.without_oldest(total)
        if keeps_opening:
            best = best or self._fit(bare) or self._cut(bare)
        if best is None:
            _, ids = self.chat.encode_prompt(self.messages(_truncated(bare, 0)), situation.tools)
            offered = f"{len(situation.tools)} tools" if situation.tools else f"{len(situation.actions)} actions"
            images = image_tokens(ids)
            if images:
                offered += f", with {len(images)} images of {sum(one.count for one in images):,} tokens,"
            raise ValueError(
                f"`max_prompt_length` is {self.max_length}, but the rules, the goal and the {offered} alone take "
                f"{len(ids)} tokens. Raise it, with room for an observation of "
                f"{len(situation.observation):,} characters."
            )
        return replace(best, shortened=True)

    def labels(self, situation: Situation) -> Sequence[str]:
        """Return the reply for each action in "choose": the action itself, unless the builder has labels."""
        if not labels_actions(self.builder):
            return situation.actions
        labels = self.builder.label_actions(situation)  # type: ignore[attr-defined]
        listed = isinstance(labels, list | tuple) and all(isinstance(label, str) and label for label in labels)
        if not listed or len(labels) != len(situation.actions):
            raise ValueError(
                f"`label_actions` returned {labels!r:.80}. Return a list with a text for each of the "
                f"{len(situation.actions)} actions."
            )
        return labels

    def with_feedback(self, situation: Situation, feedback: str) -> Prompt:
        """Return the prompt with feedback appended to its last message. Nothing is truncated to make room."""
        prompt = self(situation)
        *earlier, last = prompt.messages
        messages = [*earlier, {**last, "content": f"{last['content']}\nFeedback: {feedback}"}]
        text, ids = self.chat.encode_prompt(messages, situation.tools)
        informed = replace(self._prompt(text, ids, messages, situation.tools), shortened=prompt.shortened)
        return self._with_forced_opening(informed, situation.call) if situation.call else informed

    def _prompt_for_call(self, call: Call) -> Prompt:
        """Encode an outside agent's call. It is never truncated: the agent gets an error and can compact it."""
        try:
            prompt = self._encode_any_roles(with_matched_calls(call.messages), call.tools)
        except ValueError as error:
            raise RefusedCall(str(error), param="messages") from error
        if prompt is not None:
            prompt = self._with_forced_opening(prompt, call)
        if prompt is None or len(prompt.ids) > self.max_length:
            raise PromptTooLong(self.max_length)
        return replace(prompt, chat=Chat(call.messages, call.tools, "outside"))

    def _encode_any_roles(self, messages: Messages, tools: Tools) -> Prompt | None:
        """Encode a chat. Many templates reject later system messages, so on failure those become user messages."""
        try:
            return self.encode(messages, tools)
        except ValueError:
            first, *later = messages
            later = [{**message, "role": "user"} if message["role"] == "system" else message for message in later]
            return self.encode([first, *later], tools)

    def _with_forced_opening(self, prompt: Prompt, call: Call) -> Prompt:
        opening = forced_opening(self.chat, call)
        return replace(prompt, text=prompt.text + self.chat.tokenizer.decode(opening), ids=prompt.ids + opening)

    def _cut(self, situation: Situation) -> Prompt | None:
        """Return the prompt with as much of the observation as fits, or None."""
        messages = [*situation.messages, *(() if situation.goal else situation.opening)]
        longest = max([len(situation.observation), *(len(message["content"]) for message in messages)])
        return _most_that_fits(lambda characters: self._fit(_truncated(situation, characters)), 0, longest - 1, 0)[1]

    def _fit(self, situation: Situation) -> Prompt | None:
        return self.encode(self.messages(situation), situation.tools)

    def _prompt(self, text: str, ids: TokenIds, messages: Messages, tools: Tools) -> Prompt:
        chat = Chat(tuple(without_tokens(messages)), tools, source_of(self.builder))
        return Prompt(text, ids, messages, shortened=False, chat=chat)


def _most_that_fits(
    build: Callable[[int], Prompt | None], least: int, most: int, guess: int
) -> tuple[int, Prompt | None]:
    """Bisect for the largest size from `least` to `most` that fits. Return it with its prompt, which may be None."""
    best = None
    fits = least - 1
    too_long = most + 1
    size = guess
    while too_long - fits > 1:
        prompt = build(size)
        if prompt:
            best = prompt
            fits = size
        else:
            too_long = size
        # Until a size has failed, the limit is found by doubling, and a size near `most` may never be built.
        size = min(2 * size + 1, most) if too_long > most else (fits + too_long) // 2
    return fits, best


def _truncated(situation: Situation, characters: int) -> Situation:
    """Truncate the current observation to `characters`. Without a goal, the opening messages are truncated too."""

    def cut(text: str) -> str:
        if len(text) <= characters:
            return text
        start = characters - characters // 2
        end = len(text) - characters // 2
        # An image is never cut, and never left out.
        marks = [mark for mark in MARK.finditer(text) if mark.end() > start and mark.start() < end]
        start = min([start, *(mark.start() for mark in marks)])
        end = max([end, *(mark.end() for mark in marks)])
        return text[:start] + _CUT_MARK + "".join(mark[0] for mark in marks) + text[end:]

    def cut_all(messages: Messages) -> Messages:
        return tuple(
            message if message["role"] in SYSTEM_ROLES else {**message, "content": cut(message["content"])}
            for message in messages
        )

    def cut_state(messages: Messages) -> Messages:
        is_the_task = situation.goal and messages[-1:] == situation.opening[-1:]
        return messages if is_the_task else cut_all(messages)

    return replace(
        situation,
        observation=situation.observation if situation.observation == NO_CALL_YET else cut(situation.observation),
        messages=cut_state(situation.messages),
        opening=situation.opening if situation.goal else cut_all(situation.opening),
        turns=tuple(turn._replace(messages=cut_state(turn.messages)) for turn in situation.turns),
    )


def _keeps_opening(situation: Situation) -> bool:
    """Return whether truncation must keep the opening.

    A tool result needs its call, and a chat without a goal has its task in its first message.
    """
    return bool(situation.turns) and (situation.action_mode == "tool" or not situation.goal)


def _with_last_turns(situation: Situation, count: int, keeps_opening: bool) -> Situation:
    """Keep only the last `count` turns. With `keeps_opening`, the first observation is kept too."""
    dropped = len(situation.history) - count
    if not dropped:
        return situation
    shorter = situation.without_oldest(dropped)
    if not keeps_opening:
        return shorter
    opening = situation.turns[0]
    first, *later = shorter.turns
    seen = opening.observation
    if situation.action_mode != "tool":
        seen += _CUT_MARK + first.observation
    return replace(shorter, turns=(first._replace(observation=seen, messages=opening.messages), *later))
