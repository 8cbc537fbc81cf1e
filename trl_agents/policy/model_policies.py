"""A language model as a policy, in each of the two action modes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor, nn

from trl_agents.episodes import Decision, Draw, ParsedAction, Query, Situation
from trl_agents.policy.parsing import ACTION_END, ActionParser
from trl_agents.policy.prefix_cache import PrefixCache
from trl_agents.policy.prefix_tree import pack
from trl_agents.policy.prompts import Prompt, Prompter
from trl_agents.policy.sampling import draw_indices, sample_replies
from trl_agents.policy.scoring import score

_CACHED_PACKS = 16
# No token is shorter than a character, so the closing tag lies within this many.
_TAG_TOKENS = len(ACTION_END.pattern)


class ChoosePolicy:
    """A softmax over the admissible actions. It remembers what it has scored, so make a new one after an update."""

    def __init__(
        self,
        model: nn.Module,
        prompter: Prompter,
        temperature: float,
        batch_size: int,
        share_prefixes: bool,
        max_packed_tokens: int,
    ) -> None:
        self._model = model
        self._temperature = temperature
        self._limits = (batch_size, max_packed_tokens)
        self._share_prefixes = share_prefixes
        self._cache = PrefixCache(_CACHED_PACKS * max_packed_tokens) if share_prefixes else None
        self._prompt = cache(prompter)
        self._reply = cache(prompter.chat.encode_reply)
        self._known: dict[Query, Tensor] = {}

    @torch.no_grad()
    def __call__(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[Decision]:
        for situation in situations:
            if not situation.actions:
                raise ValueError(
                    f"The environment lists no actions at {situation.observation!r:.80}, so there is nothing to "
                    'choose. Set `actions` in each TimeStep, or use `action_mode="generate"`.'
                )
        prompts = [self._prompt(replace(situation, action_mode="choose")) for situation in situations]
        queries = [
            Query(prompt.ids, tuple(map(self._reply, situation.actions)))
            for prompt, situation in zip(prompts, situations, strict=True)
        ]
        for batch in pack((query for query in queries if query not in self._known), *self._limits):
            results = score(self._model, batch, self._share_prefixes, cache=self._cache)
            for query, scores in zip(batch, results, strict=True):
                self._known[query] = scores.action_logps(self._temperature or 1.0).cpu()

        decisions = []
        for situation, prompt, query, seed in zip(situations, prompts, queries, seeds, strict=True):
            logps = self._known[query]
            chosen = int(draw_indices(logps[None], [torch.Generator().manual_seed(seed)], self._temperature == 0))
            action, draw = situation.actions[chosen], Draw(query, chosen, tuple(logps.tolist()))
            decisions.append(Decision(action, True, prompt.text, action, prompt.shortened, draw))
        return decisions


@dataclass(frozen=True)
class GeneratePolicy:
    """The model writes its reasoning and its action."""

    model: nn.Module
    prompter: Prompter
    parser: ActionParser
    temperature: float
    batch_size: int
    max_tokens: int

    def __call__(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[Decision]:
        prompt_for = cache(self.prompter)
        prompts = [prompt_for(replace(situation, action_mode="generate")) for situation in situations]
        # This order keeps padding low, and identical prompts in one batch.
        order = sorted(range(len(prompts)), key=lambda i: (len(prompts[i].ids), prompts[i].ids))
        draws: dict[int, Draw] = {}
        for start in range(0, len(order), self.batch_size):
            batch = order[start : start + self.batch_size]
            ids, batch_seeds = [prompts[i].ids for i in batch], [seeds[i] for i in batch]
            replies = sample_replies(
                self.model, ids, batch_seeds, self.temperature, self.max_tokens, self._is_complete
            )
            draws.update(zip(batch, replies, strict=True))
        return [self._decide(situation, prompts[i], draws[i]) for i, situation in enumerate(situations)]

    def _is_complete(self, tokens: Sequence[int]) -> bool:
        chat = self.prompter.chat
        return tokens[-1] in chat.stop_ids or bool(ACTION_END.search(chat.decode_reply(tokens[-_TAG_TOKENS:])))

    def _decide(self, situation: Situation, prompt: Prompt, draw: Draw) -> Decision:
        chat = self.prompter.chat
        completion = chat.decode_reply(draw.query.replies[0])
        parsed = self.parser(chat.reply_opening + completion, situation.actions)
        action, well_formed = parsed if isinstance(parsed, tuple) else ParsedAction(parsed or "")
        return Decision(action, well_formed and bool(action), prompt.text, completion, prompt.shortened, draw)
