"""The base class of language-model critics, which builds their prompts and parses their replies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from trl_agents._utils.checks import check_choice, check_count
from trl_agents._utils.images import MARK, with_images
from trl_agents.episodes import Images, Messages, with_marks
from trl_agents.policy.parsing import match_action
from trl_agents.reflection.requests import CriticRequest
from trl_agents.reflection.verdicts import STYLES, naming, verdict

# This marker is appended to a reply that hit the token limit.
CUT_OFF = "[cut off]"

_ROLE = "You review an agent's episode with hindsight, and judge one of its actions."
_QUESTIONS = {
    "name": (
        "Which of the possible actions was best in step 1? Give your reason in one sentence. Then write a last line of"
        ' the form "Best action: ...".'
    ),
    "verdict": (
        "Should the agent maintain or change its action in step 1? Give your reason in one sentence. Then write a last"
        ' line that is either "Verdict: maintain" or "Verdict: change".'
    ),
}
_CONCLUSIONS = {
    "name": re.compile(r"[*_# ]*best action[*_ ]*:[*_\s]*(.*)", re.IGNORECASE),
    "verdict": re.compile(r"[*_# ]*verdict[*_ ]*:[*_\s]*(.*)", re.IGNORECASE),
}
_EXPLANATION = re.compile(r"[,;.!](?! or\b)\s|\s(?:[-(\u2013\u2014]|(?:because|since|as|the|its|this)\s)")
_EMPHASIS = "*_ \r"
_THINKING = re.compile(r".*</think>|<think>.*", re.DOTALL)
_LONGEST_LATER_OBSERVATION = 600


class ModelCritic(ABC):
    """A frozen language model that judges a step by the rest of its episode. It never sees an expert's action.

    Args:
        style: "name" asks for the best action. "verdict" asks, as the paper does, whether to maintain or change it.
        max_new_tokens: The most tokens in a reply.
        lookahead: The most later steps to show. The episode's outcome is always shown.
    """

    uses_expert = False
    sees_images = True

    def __init__(self, style: str, max_new_tokens: int, lookahead: int) -> None:
        check_choice("style", style, STYLES)
        check_count("max_new_tokens", max_new_tokens)
        check_count("lookahead", lookahead, least=0)
        self.style = style
        self.max_new_tokens = max_new_tokens
        self.lookahead = lookahead
        self.last_problem: str | None = None

    @abstractmethod
    def replies(self, chats: Sequence[Messages]) -> list[str | None]:
        """Return the model's reply to each chat, with CUT_OFF appended if it is truncated.

        For a failed request, return None and set `last_problem`.
        """

    def __call__(self, requests: Sequence[CriticRequest]) -> list[str | None]:
        # Decoding is greedy, so duplicate questions are asked only once.
        questions = [(self._system(request), self._question(request)) for request in requests]
        distinct = list(dict.fromkeys(questions))
        images = dict(zip(questions, map(self._images, requests), strict=True))
        chats = [
            [
                {"role": "system", "content": system},
                with_images({"role": "user", "content": asked}, images[system, asked]),
            ]
            for system, asked in distinct
        ]
        replies = dict(zip(distinct, self.replies(chats), strict=True))
        return [self._feedback(replies[key], request) for key, request in zip(questions, requests, strict=True)]

    def _images(self, request: CriticRequest) -> Images:
        """Return the images to show to the critic.

        A text-only critic gets none if there is `privileged` text. Otherwise it gets the images, and rejects them.
        """
        if request.privileged and not self.sees_images:
            return ()
        steps = request.steps[: self.lookahead + 1]
        return (*request.goal_images, *(image for step in steps for image in step.images), *steps[-1].next_images)

    def _system(self, request: CriticRequest) -> str:
        return f"{_ROLE} The agent was told: {request.rules}" if request.rules else _ROLE

    def _question(self, request: CriticRequest) -> str:
        lines = [f"Goal: {request.goal}"]
        known = list[str]()
        shown = request.steps[: self.lookahead + 1]
        for number, step in enumerate(shown, start=1):
            seen = step.observation if number == 1 else _brief(step.observation)
            lines.append(f"Step {number}. Seen: {with_marks(seen, step.images)}")
            # Most of the hidden state, such as a map, stays the same from step to step.
            hidden = (step.privileged or "").splitlines()
            new_lines = [line for line in hidden if line not in known]
            if new_lines:
                lines.append(f"Hidden from the agent: {' '.join(new_lines)}")
            known = hidden
            if number == 1:
                lines.append(f"Possible actions: {' ; '.join(step.actions)}")
            lines.append(f"Action: {step.action}" + (f" (reward {step.reward:g})" if step.reward else ""))
        lines.append(f"Then seen: {with_marks(_brief(shown[-1].next_observation), shown[-1].next_images)}")
        skipped = len(request.steps) - len(shown)
        if skipped:
            lines.append(f"Steps that followed: {skipped}.")
        if request.success is not None:
            lines.append(f"In the end the agent {'reached' if request.success else 'did not reach'} its goal.")
        question = "\n".join([*lines, "", _QUESTIONS[self.style]])
        return question if self._images(request) else MARK.sub("", question)

    def _feedback(self, reply: str | None, request: CriticRequest) -> str | None:
        """Return the reply's reasoning followed by its last conclusion in standard wording, or None if it has none."""
        if reply is None:
            return None
        answer = _THINKING.sub("", reply)
        step = request.steps[0]
        options = step.actions if self.style == "name" else ("maintain", "change")
        pattern = _CONCLUSIONS[self.style]
        for conclusion in reversed(list(pattern.finditer(answer))):
            choice = _leading_option(conclusion[1], options)
            if choice:
                closing = naming(choice) if self.style == "name" else verdict(step.action, choice == "maintain")
                # Only one conclusion may reach the policy, but a reason on the same line is worth keeping.
                reason = "" if match_action(conclusion[1].strip(_EMPHASIS), options) else conclusion[1]
                lines = [*pattern.sub("", answer).splitlines(), reason, closing]
                return "\n".join(filter(None, map(str.strip, lines)))
        self.last_problem = (
            f"its reply had no conclusion that could be read: {reply!r:.300}. Raise `max_new_tokens` if it was cut "
            "short, or use a stronger model"
        )
        return None


def _leading_option(text: str, options: Sequence[str]) -> str | None:
    """Return the option that the text equals, or starts with and then explains.

    A bare prefix does not count, because a truncated reply could be the start of another option.
    """
    ends = [len(text), *reversed([mark.start() for mark in _EXPLANATION.finditer(text)])]
    return next(filter(None, (match_action(text[:end].strip(_EMPHASIS), options) for end in ends)), None)


def _brief(observation: str) -> str:
    if len(observation) <= _LONGEST_LATER_OBSERVATION:
        return observation
    return f"{observation[:_LONGEST_LATER_OBSERVATION]} [...]"
