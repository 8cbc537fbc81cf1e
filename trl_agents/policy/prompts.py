"""The default prompt, and the bound on any prompt's length."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from trl_agents.episodes import Messages, Situation, TokenIds, Tools, Turn
from trl_agents.policy.conversation import as_turns, tool_prompt

if TYPE_CHECKING:
    from trl_agents.policy.chat import ChatFormat

# It may have a method `label_actions(situation)`, which gives the text that stands for each action in "choose".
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
_MOST_CHARACTERS_A_TOKEN = 32


def default_prompt(situation: Situation) -> list[dict[str, str]]:
    if situation.action_mode == "tool":
        return tool_prompt(situation)
    if situation.is_chat:
        system = "\n".join(filter(None, [situation.rules, _REPLY_FORMATS[situation.action_mode]]))
        return as_turns(situation, system, lambda state: _describe(state, situation.action_mode))
    return chat_for(situation, _REPLY_FORMATS[situation.action_mode], describe_history(situation))


def brief_prompt(situation: Situation) -> list[dict[str, str]]:
    """The goal, the observation and the last actions alone. Steps on one page then differ in only a few tokens."""
    if situation.action_mode == "tool":
        return tool_prompt(replace(situation, rules=""))
    if situation.is_chat:
        return as_turns(situation, _REPLY_FORMATS[situation.action_mode], lambda state: state.observation)
    lines = [f"Goal: {situation.goal}"] if situation.goal else []
    lines.append(f"Observation: {situation.observation}")
    if situation.history:
        lines.append(f"Your last actions: {', '.join(action or '(none)' for _, action in situation.history)}")
    system = _REPLY_FORMATS[situation.action_mode]
    return [{"role": "system", "content": system}, {"role": "user", "content": "\n".join(lines)}]


PROMPT_STYLES: dict[str, PromptBuilder] = {"full": default_prompt, "brief": brief_prompt}


def labels_actions(builder: object) -> bool:
    return hasattr(builder, "label_actions")


def describe_history(situation: Situation, thoughts: Sequence[str] = ()) -> list[str]:
    lines = []
    for (observation, action), thought in zip(situation.history, chain(thoughts, repeat("")), strict=False):
        lines += [f"Earlier observation: {observation}", *([f"Your thought: {thought}"] if thought else [])]
        lines.append(f"Your action: {action or '(none)'}")
    return lines


def chat_for(situation: Situation, instruction: str, past: Sequence[str]) -> list[dict[str, str]]:
    """Write the chat for one step. What changes least comes first, so that the steps of a group share a prefix."""
    lines = [f"Goal: {situation.goal}"] * bool(situation.goal) + [_describe(situation, situation.action_mode, past)]
    system = "\n".join(filter(None, [situation.rules, instruction]))
    return [{"role": "system", "content": system}, {"role": "user", "content": "\n".join(lines)}]


def _describe(state: Situation | Turn, action_mode: str, past: Sequence[str] = ()) -> str:
    # Only a model that writes its own action can go beyond the list.
    title = "Suggested actions" if state.free_form and action_mode == "generate" else "Actions"
    separator = "\n" if any("," in action for action in state.actions) else ", "
    listed = [f"{title}: {separator.join(_stable_first(state.actions))}"] if state.actions else []
    return "\n".join([*listed, *past, f"Observation: {state.observation}"])


def as_messages(built: Any) -> Messages:
    """What a prompt builder returned."""
    if isinstance(built, str):
        return [{"role": "user", "content": built}]
    if not (isinstance(built, Sequence) and built and all(map(_is_message, built))):
        raise ValueError(
            f'`prompt_builder` returned {built!r:.80}. Return a string, or a list of {{"role": ..., "content": text}}.'
        )
    return built


def as_text(messages: Messages) -> str:
    """A chat for people to read, where there is no template."""
    return "\n".join(
        f"[{message['role']}]\n{message['content']}"
        + "".join(json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
        for message in messages
    )


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _stable_first(actions: Sequence[str]) -> list[str]:
    """The actions of the commonest verb first, such as ALFWorld's "go to …", which hardly change between steps."""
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


@dataclass(frozen=True)
class Prompter:
    """Turns situations into prompts of at most `max_length` tokens."""

    chat: "ChatFormat"
    builder: PromptBuilder
    max_length: int

    def __call__(self, situation: Situation) -> Prompt:
        return self._fit(situation, shortened=False) or self.shortened(situation)

    def messages(self, situation: Situation) -> Messages:
        return as_messages(self.builder(situation))

    def encode(self, messages: Messages, tools: Tools, shortened: bool = False) -> Prompt | None:
        """Apply the chat template and tokenize. Return None if the prompt is too long."""
        if sum(len(message["content"]) for message in messages) > _MOST_CHARACTERS_A_TOKEN * self.max_length:
            return None
        text, ids = self.chat.encode_prompt(messages, tools)
        return Prompt(text, ids, messages, shortened) if len(ids) <= self.max_length else None

    def shortened(self, situation: Situation) -> Prompt:
        """For a prompt that is too long: drop the oldest history first, then the middle of the observation."""
        # A result means nothing without its call, and a chat without a goal has its task in its first message.
        if situation.turns and (situation.action_mode == "tool" or not situation.goal):
            ways = [_with_opening(situation, dropped) for dropped in range(len(situation.turns))]
            if prompt := self._first_that_fits(ways):
                return prompt
        ways = [situation.without_oldest(dropped) for dropped in range(len(situation.history) + 1)]
        if (prompt := self._first_that_fits(ways)) is None:
            _, ids = self.chat.encode_prompt(self.messages(_keeping(ways[-1], 0)), situation.tools)
            offered = f"{len(situation.tools)} tools" if situation.tools else f"{len(situation.actions)} actions"
            raise ValueError(
                f"`max_prompt_length` is {self.max_length}, but the rules, the goal and the {offered} alone take "
                f"{len(ids)} tokens. Raise it, with room for an observation of "
                f"{len(situation.observation):,} characters."
            )
        return prompt

    def labels(self, situation: Situation) -> Sequence[str]:
        """The reply that stands for each action in "choose": the action itself, unless the builder has labels."""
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
        """The prompt with feedback added to its last message. Nothing is cut to make room for it."""
        prompt = self(situation)
        *earlier, last = prompt.messages
        messages = [*earlier, {**last, "content": f"{last['content']}\nFeedback: {feedback}"}]
        return Prompt(*self.chat.encode_prompt(messages, situation.tools), messages, prompt.shortened)

    def _first_that_fits(self, ways: Sequence[Situation]) -> Prompt | None:
        """If none does, the last one with as much of its observation as there is room for."""
        for dropped, situation in enumerate(ways):
            if prompt := self._fit(situation, shortened=dropped > 0):
                return prompt
        best, fits, too_long = self._fit(_keeping(ways[-1], 0), shortened=True), 0, len(ways[-1].observation)
        while best and too_long - fits > 1:
            middle = (fits + too_long) // 2
            if prompt := self._fit(_keeping(ways[-1], middle), shortened=True):
                fits, best = middle, prompt
            else:
                too_long = middle
        return best

    def _fit(self, situation: Situation, shortened: bool) -> Prompt | None:
        return self.encode(self.messages(situation), situation.tools, shortened)


def _keeping(situation: Situation, characters: int) -> Situation:
    text, tail = situation.observation, characters // 2
    observation = text[: characters - tail] + _CUT_MARK + text[len(text) - tail :]
    return replace(situation, observation=observation)


def _with_opening(situation: Situation, dropped: int) -> Situation:
    """Without its oldest turns, but with the observation that it began with."""
    if not dropped:
        return situation
    opening, (first, *later) = situation.turns[0].observation, situation.turns[dropped:]
    seen = opening if situation.action_mode == "tool" else opening + _CUT_MARK + first.observation
    return replace(situation.without_oldest(dropped), turns=(first._replace(observation=seen), *later))
