"""All that makes a language model into a policy, but the model."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from torch import nn
from transformers import PreTrainedTokenizerBase

from trl_agents.episodes import Query
from trl_agents.models.prefill import prefill
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.prefix_tree import Packing
from trl_agents.models.probe import Shortcuts, probe
from trl_agents.models.sampling import Sampler, sample_in_batches, sample_replies
from trl_agents.models.scoring import Scores, score
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.model_policies import ActionScorer, ChoosePolicy, GeneratePolicy, is_whole_reply
from trl_agents.policy.parsing import ActionParser, parse_action
from trl_agents.policy.prompts import PROMPT_STYLES, PromptBuilder, Prompter, labels_actions
from trl_agents.policy.protocol import Policy
from trl_agents.policy.settings import ActingSettings
from trl_agents.policy.stock_sampling import sample_with_generate

# From a model, queries and whether entropies are wanted, at the temperature of the loss.
StockScorer = Callable[[nn.Module, Sequence[Query], bool], list[Scores]]

_CACHED_PACKS = 16


class Actor:
    """The trainers and `Agent` both act through this, so a saved agent acts as it did in training.

    Args:
        batch_size: Most prompts in one forward pass.
        stock_scorer: If given, it does the scoring, transformers' `generate` does the sampling, and nothing is shared.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        eos_ids: Iterable[int],
        settings: ActingSettings,
        prompt_builder: PromptBuilder | None = None,
        action_parser: ActionParser | None = None,
        batch_size: int = 64,
        max_packed_tokens: int = 2048,
        stock_scorer: StockScorer | None = None,
    ) -> None:
        if labels_actions(prompt_builder) and settings.action_mode != "choose":
            raise ValueError('`prompt_builder` has `label_actions`, which only `action_mode="choose"` can use.')
        self.settings = settings
        self.chat = ChatFormat(tokenizer, eos_ids, settings.chat_template_kwargs)
        self.prompter = Prompter(
            self.chat, prompt_builder or PROMPT_STYLES[settings.prompt_style], settings.max_prompt_length
        )
        self.parser = action_parser or parse_action
        self.batch_size, self.max_packed_tokens = batch_size, max_packed_tokens
        self._stock_scorer = stock_scorer
        self.shortcuts: Shortcuts | None = Shortcuts() if stock_scorer else None

    def examine(self, model: nn.Module) -> Shortcuts:
        """Find out, once, which short cuts the model can take. That needs its weights in one piece."""
        if self.shortcuts is None:
            self.shortcuts = probe(model)
        return self.shortcuts

    def packing(self, max_queries: int) -> Packing:
        assert self.shortcuts is not None
        return Packing(max_queries, self.max_packed_tokens, self.shortcuts.share_prefixes, not self._stock_scorer)

    def score(
        self,
        model: nn.Module,
        queries: Sequence[Query],
        temperature: float = 1.0,
        with_entropy: bool = False,
        cache: PrefixCache | None = None,
    ) -> list[Scores]:
        """One forward pass."""
        assert self.shortcuts is not None
        if self._stock_scorer:
            return self._stock_scorer(model, queries, with_entropy)
        return score(
            model, queries, self.shortcuts.share_prefixes, temperature, with_entropy, cache, self.shortcuts.chunk_head
        )

    def new_cache(self, model: nn.Module) -> PrefixCache | None:
        """For as long as the weights stand still."""
        return PrefixCache(_CACHED_PACKS * self.max_packed_tokens) if self.examine(model).share_prefixes else None

    def scorer(self, model: nn.Module, cache: PrefixCache | None) -> ActionScorer:
        return ActionScorer(partial(self.score, model, cache=cache), self.packing(self.batch_size))

    def policy(self, model: nn.Module, temperature: float, cache: PrefixCache | None) -> Policy:
        """It remembers what it has computed, so make a new one after the weights change."""
        if self.settings.action_mode == "choose":
            return ChoosePolicy(self.scorer(model, cache), self.prompter, temperature)
        start = partial(prefill, model, cache=cache, max_tokens=self.max_packed_tokens) if cache else None
        sample = partial(
            sample_with_generate if self._stock_scorer else partial(sample_replies, prefill=start),
            model,
            temperature=temperature,
            max_tokens=self.settings.max_completion_length,
            is_complete=partial(is_whole_reply, self.chat),
        )
        return self.sampling_with(partial(sample_in_batches, sample, self.batch_size))

    def sampling_with(self, sampler: Sampler) -> Policy:
        return GeneratePolicy(sampler, self.prompter, self.parser)
