"""How a model's turn is laid out, as its chat template and its tokenizer show: where it reasons, answers and ends."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from trl_agents._utils.messages import THOUGHT_KEYS
from trl_agents.policy.template import ANSWER, ASKED, FOLLOW_UP, QUESTION, THOUGHT, ChatTemplate

THINK = ("<think>", "</think>")
# Some of Gemma 4's templates write these only beside a tool call.
_CHANNELS = ("<|channel>thought", "<channel|>")
_OPENS_A_THOUGHT = re.compile(r"[<\[][^/]*(?:think|thought|reason)[^/]*[>\]]", re.IGNORECASE)
_ANSWERED = {"role": "assistant", "content": ANSWER}


@dataclass(frozen=True)
class Reasoning:
    """How a chat template marks the model's reasoning.

    Attributes:
        markers: The texts that open and close a thought.
        known: Whether the model has its own markers. If not, `markers` are those that the default prompt asks for.
        header: The template's text from the end of the user's message to the start of the model's turn.
        opening: The markers that the template then writes on the model's behalf, if any.
        answer_prefix: What lies between the prompt and an answer that is given without any thought.
        around_thought: What the template writes between the prompt and a message's thought, and between that and
            its answer. None if it writes no thought there.
    """

    markers: tuple[str, str]
    known: bool
    header: str
    opening: str
    answer_prefix: str
    around_thought: tuple[str, str] | None

    @classmethod
    def of(cls, template: ChatTemplate, markers: Sequence[str] | None, answer_prefix: str | None) -> "Reasoning":
        prompt = template.render([ASKED]).rpartition(QUESTION)[2]
        answered = _turn(template, [ASKED, _ANSWERED]).partition(ANSWER)[0]
        found = markers or _markers(template, prompt, answered)
        start, end = found or THINK
        # Some templates write only the closing marker, to say that there is to be no thinking.
        opening = "".join(prompt.partition(start)[1:])
        if not opening and end in prompt:
            opening = start + end
        header = prompt.partition(start if start in prompt else end)[0]
        if answer_prefix is None:
            rest = answered[len(prompt) :] if answered.startswith(prompt) else ""
            if opening and end not in opening + rest:
                answer_prefix = end
            elif rest.strip():
                answer_prefix = rest
            else:
                answer_prefix = ""
        before, thought, after = _reasoned_turn(template).partition(THOUGHT)
        writes_thought = thought and before.startswith(prompt) and ANSWER in after and end not in opening
        around_thought = (before.removeprefix(prompt), after.partition(ANSWER)[0]) if writes_thought else None
        return cls((start, end), bool(found), header, opening, answer_prefix, around_thought)

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        return [re.compile(r"\s*".join(map(re.escape, marker.split()))) for marker in self.markers]

    def as_think_tags(self, text: str) -> str:
        for pattern, tag in zip(self._patterns, THINK, strict=True):
            text = pattern.sub(tag, text)
        return text

    def after_opening(self, reply: str) -> str:
        """Return a reply without the `<think>` tags that the template has already written."""
        opening = self.as_think_tags(self.opening)
        if THINK[1] in opening:
            return self.as_think_tags(reply).rpartition(THINK[1])[2]
        return reply.removeprefix(THINK[0]).replace(THINK[1], self.markers[1], 1) if opening else reply


def end_of_turn(template: ChatTemplate, stops: Collection[str], reasoning: Reasoning) -> str:
    """Return the text that ends a reply, through its stop token, or "" if the template has none."""
    last = _turn(template, [ASKED, _ANSWERED]).partition(ANSWER)[2]
    earlier = between_turns(template).partition(FOLLOW_UP)[0]
    # A token that also ends a thought cannot stop the reply.
    own = [one for one in template.controls.finditer(last) if one[0] not in reasoning.markers[1]]
    # Some templates add the end of the whole text to the last turn. Others leave it to the next turn to end one.
    found = [*(one for one in own if one[0] in stops and one[0] in earlier), *own, template.controls.search(earlier)]
    return found[0].string[: found[0].end()] if found[0] else ""


def between_turns(template: ChatTemplate) -> str:
    """Return the part of a prompt that follows an earlier answer."""
    return template.attempt([ASKED, _ANSWERED, {"role": "user", "content": FOLLOW_UP}]).partition(ANSWER)[2]


def _turn(template: ChatTemplate, messages: list[dict[str, str]]) -> str:
    return template.attempt(messages, prompt=False).rpartition(QUESTION)[2]


def _reasoned_turn(template: ChatTemplate) -> str:
    return _turn(template, [ASKED, _ANSWERED | dict.fromkeys(THOUGHT_KEYS, THOUGHT)])


def _markers(template: ChatTemplate, prompt: str, answered: str) -> tuple[str, str] | None:
    if any(tag in template.source for tag in THINK):
        return THINK
    before, _, after = _reasoned_turn(template).partition(THOUGHT)
    shared = len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(prompt, answered, before, strict=False))))
    start = before[shared:].strip()
    end = after.partition(ANSWER)[0].strip()
    if start and end:
        return start, end
    if all(marker in template.source for marker in _CHANNELS):
        return _CHANNELS
    added = template.tokenizer.get_added_vocab()
    for start in filter(_OPENS_A_THOUGHT.fullmatch, sorted(added)):
        ends = f"{start[0]}/{start[1:]}", re.sub("START|BEGIN", "END", start), re.sub("start|begin", "end", start)
        end = next((one for one in ends if one != start and one in added), "")
        if end:
            return start, end
    return None
