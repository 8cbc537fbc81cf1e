"""The SHADOW paper's prompting baselines. It gives no prompts for them, so these are ours, without examples."""

import re
from collections.abc import Sequence

from trl_agents.episodes import Episode, Messages, ParsedAction, Situation, TimeStep
from trl_agents.policy.parsing import ActionParser, parse_action
from trl_agents.policy.prompts import PromptBuilder, chat_for, describe_history

PROMPTINGS = ("default", "plain", "react", "reflexion")

_PLAIN = "Reply with one action and nothing else, in exactly this form:\n<action>your action</action>"
_REACT = (
    "Work in turns of thought, action and observation. In your thought, note what you have learnt so far and what is "
    "left to do. Reply in exactly this form, with one action:\n<think>your thought</think><action>your action</action>"
)
_REFLECT = (
    "You tried the task below and did not solve it. In at most three sentences, say what went wrong and what you will "
    "do differently next time. Do not take an action."
)
_THINKING = re.compile(r".*</think>", re.IGNORECASE | re.DOTALL)
_TAGS = re.compile(r"</?(?:think|action)>", re.IGNORECASE)


def parts_of(prompting: str) -> tuple[PromptBuilder, ActionParser]:
    """Return the prompt builder and the action parser of a baseline other than "default"."""
    return (plain_prompt, parse_plain) if prompting == "plain" else (react_prompt, parse_action)


def plain_prompt(situation: Situation) -> Messages:
    """An action, without reasoning."""
    return chat_for(situation, _PLAIN, describe_history(situation))


def parse_plain(reply: str, actions: Sequence[str]) -> ParsedAction:
    return ParsedAction(parse_action(reply, actions).action)


def react_prompt(situation: Situation) -> Messages:
    """ReAct (Yao et al. 2023): the model reads its own earlier thoughts between the observations."""
    thoughts = (_without_tags(re.split("(?i)<action>", reply)[0]) for reply in situation.replies)
    return chat_for(situation, _REACT, describe_history(situation, list(thoughts)))


def reflection_prompt(situation: Situation) -> Messages:
    """Reflexion (Shinn et al. 2023): after a failure, the model writes a note for its next attempt."""
    return chat_for(situation, _REFLECT, describe_history(situation))


def looking_back(episode: Episode) -> Situation:
    """Return the situation at the end of an episode, for reflection. Its rules hold the notes on earlier attempts."""
    first = TimeStep("", goal=episode.goal, rules=episode.rules, goal_images=episode.goal_images)
    last = episode.steps[-1]
    end = TimeStep(last.next_observation, images=last.next_images)
    return Situation.of(first, end, [step.turn for step in episode.steps], len(episode.steps), "generate")


def note_in(reply: str) -> str:
    """Return the text after a reasoning model's thoughts, or else the whole reply."""
    return _without_tags(_THINKING.sub("", reply)) or _without_tags(reply)


def with_note(advice: str, note: str) -> str:
    return f"{advice or 'You have failed at this task before. Your notes on that:'}\n- {note}"


def _without_tags(text: str) -> str:
    return " ".join(_TAGS.sub(" ", text).split())
