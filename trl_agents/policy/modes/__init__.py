"""The action modes: how a model's reply is asked for, sampled, and counted in the loss."""

from collections.abc import Iterable
from typing import Any

from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.modes.base import Mode
from trl_agents.policy.modes.choose import ChooseMode
from trl_agents.policy.modes.generate import GenerateMode
from trl_agents.policy.modes.tool import ToolMode
from trl_agents.policy.parsing import ActionParser, parse_action
from trl_agents.policy.prompts import PROMPT_STYLES, PromptBuilder, Prompter, labels_actions
from trl_agents.policy.settings import ActingSettings


def make_mode(
    processing_class: Any,
    eos_ids: Iterable[int],
    settings: ActingSettings,
    prompt_builder: PromptBuilder | None = None,
    action_parser: ActionParser | None = None,
) -> Mode:
    """Build the action mode. The trainers and `Agent` both use this, so a saved agent acts as it did in training."""
    if labels_actions(prompt_builder) and settings.action_mode != "choose":
        raise ValueError('`prompt_builder` has `label_actions`, which only `action_mode="choose"` can use.')
    if settings.action_mode == "tool" and action_parser not in (None, parse_action):
        raise ValueError('`action_parser` is set, but "tool" reads calls with the tokenizer\'s `response_template`.')
    chat = ChatFormat(processing_class, eos_ids, settings)
    prompter = Prompter(chat, prompt_builder or PROMPT_STYLES[settings.prompt_style], settings.max_prompt_length)
    mode: Any = {"generate": GenerateMode, "choose": ChooseMode, "tool": ToolMode}[settings.action_mode]
    return mode(settings, prompter, action_parser or parse_action)
