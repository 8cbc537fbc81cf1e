"""The action modes: how a model's reply is asked for, sampled, and counted in the loss."""

from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.modes.base import Mode
from trl_agents.policy.modes.choose import ChooseMode
from trl_agents.policy.modes.generate import GenerateMode
from trl_agents.policy.parsing import ActionParser, parse_action
from trl_agents.policy.prompts import PROMPT_STYLES, PromptBuilder, Prompter, labels_actions
from trl_agents.policy.settings import ActingSettings


def make_mode(
    tokenizer: PreTrainedTokenizerBase,
    eos_ids: Iterable[int],
    settings: ActingSettings,
    prompt_builder: PromptBuilder | None = None,
    action_parser: ActionParser | None = None,
) -> Mode:
    """The trainers and `Agent` both act through this, so a saved agent acts as it did in training."""
    if labels_actions(prompt_builder) and settings.action_mode != "choose":
        raise ValueError('`prompt_builder` has `label_actions`, which only `action_mode="choose"` can use.')
    chat = ChatFormat(tokenizer, eos_ids, settings.chat_template_kwargs)
    prompter = Prompter(chat, prompt_builder or PROMPT_STYLES[settings.prompt_style], settings.max_prompt_length)
    mode = ChooseMode if settings.action_mode == "choose" else GenerateMode
    return mode(settings, prompter, action_parser or parse_action)
