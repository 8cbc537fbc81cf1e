"""All that makes a language model into a policy, but the model."""

from collections.abc import Iterable
from functools import partial

from torch import nn
from transformers import PreTrainedTokenizerBase

from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.model_policies import ActionScorer, ChoosePolicy, GeneratePolicy, Sampler, is_whole_reply
from trl_agents.policy.parsing import ActionParser, parse_action
from trl_agents.policy.prompts import PromptBuilder, Prompter, default_prompt
from trl_agents.policy.protocol import Policy
from trl_agents.policy.sampling import sample_in_batches
from trl_agents.policy.scoring import can_share_prefixes
from trl_agents.policy.settings import ActingSettings


class Actor:
    """The trainers and `Agent` both act through this, so a saved agent acts as it did in training.

    Args:
        batch_size: Most prompts in one forward pass.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        eos_ids: Iterable[int],
        settings: ActingSettings,
        prompt_builder: PromptBuilder | None,
        action_parser: ActionParser | None,
        batch_size: int = 64,
        max_packed_tokens: int = 2048,
        share_prefixes: bool = True,
    ) -> None:
        self.settings = settings
        self.chat = ChatFormat(tokenizer, eos_ids, settings.chat_template_kwargs)
        self.prompter = Prompter(self.chat, prompt_builder or default_prompt, settings.max_prompt_length)
        self._parser = action_parser or parse_action
        self.batch_size, self.max_packed_tokens = batch_size, max_packed_tokens
        self._share_prefixes: bool | None = None if share_prefixes else False

    @property
    def shares_prefixes(self) -> bool:
        return bool(self._share_prefixes)

    @property
    def examined(self) -> bool:
        return self._share_prefixes is not None

    def examine(self, model: nn.Module) -> None:
        """Find out, once, whether the model can take a prefix tree. That needs its weights in one piece."""
        if not self.examined:
            self._share_prefixes = can_share_prefixes(model)

    def scorer(self, model: nn.Module) -> ActionScorer:
        self.examine(model)
        return ActionScorer(model, self.batch_size, self.shares_prefixes, self.max_packed_tokens)

    def policy(self, model: nn.Module, temperature: float) -> Policy:
        """It remembers what it has computed, so make a new one after the weights change."""
        if self.settings.action_mode == "choose":
            return ChoosePolicy(self.scorer(model), self.prompter, temperature)
        self.examine(model)
        sampler = partial(
            sample_in_batches,
            model,
            temperature=temperature,
            max_tokens=self.settings.max_completion_length,
            is_complete=partial(is_whole_reply, self.chat),
            batch_size=self.batch_size,
        )
        return self.sampling_with(sampler)

    def sampling_with(self, sampler: Sampler) -> Policy:
        return GeneratePolicy(sampler, self.prompter, self._parser)
