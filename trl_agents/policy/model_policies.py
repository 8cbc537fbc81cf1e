"""A language model as a policy, in each of the two action modes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from trl_agents.episodes import Decision, Query, Response, Situation
from trl_agents.models.prefix_tree import Packing
from trl_agents.models.sampling import Sampler, draw_indices
from trl_agents.models.scoring import Scores
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.parsing import ACTION_END, ActionParser, apply_parser, has_acted
from trl_agents.policy.prompts import Prompt, Prompter

# No token is shorter than a character, so the closing tag lies within this many.
_TAG_TOKENS = len(ACTION_END.pattern)
# A step's actions are scored in one pass, whose mask grows with the square of this.
_MOST_ACTION_TOKENS = 16_384


class ActionScorer:
    """The "choose" distribution of queries. It remembers what it has computed, so make a new one after an update."""

    def __init__(self, score: Callable[[Sequence[Query]], list[Scores]], packing: Packing) -> None:
        self._score, self._packing = score, packing
        self._known: dict[Query, Scores] = {}

    @torch.no_grad()
    def __call__(self, queries: Sequence[Query], temperature: float) -> list[Tensor]:
        """For each query, the log-probabilities of its actions."""
        needed = [query for query in queries if query not in self._known] if self._packing.merge_equal else queries
        for batch in self._packing.cut(needed):
            self._known.update(zip(batch, (Scores(scores.logps.cpu()) for scores in self._score(batch)), strict=True))
        return [self._known[query].action_logps(temperature) for query in queries]


class ChoosePolicy:
    """A softmax over the admissible actions. Those with the same label are one choice, which takes the first."""

    def __init__(self, scorer: ActionScorer, prompter: Prompter, temperature: float) -> None:
        self._scorer = scorer
        self._temperature = temperature
        self._prompt = cache(prompter)
        self._labels, self._reply = prompter.labels, prompter.chat.encode_reply

    def __call__(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[Decision]:
        for situation in situations:
            if not situation.actions:
                raise ValueError(
                    f"The environment lists no actions at {situation.observation!r:.80}, so there is nothing to "
                    'choose. Set `actions` in each TimeStep, or use `action_mode="generate"`.'
                )
        prompts = [self._prompt(situation) for situation in situations]
        choices = list(map(self._choices, situations))
        queries = [
            Query(prompt.ids, tuple(self._reply(label) for label, _ in offered))
            for prompt, offered in zip(prompts, choices, strict=True)
        ]
        for query in queries:
            if (size := sum(map(len, query.replies))) > _MOST_ACTION_TOKENS:
                raise ValueError(
                    f'The {len(query.replies):,} actions of a step take {size:,} tokens, and "choose" scores at most '
                    f'{_MOST_ACTION_TOKENS:,}. List fewer, or use `action_mode="generate"`.'
                )
        distributions = self._scorer(queries, self._temperature or 1.0)

        decisions = []
        for offered, prompt, query, logps, seed in zip(choices, prompts, queries, distributions, seeds, strict=True):
            chosen = int(draw_indices(logps[None], [torch.Generator().manual_seed(seed)], self._temperature == 0))
            (label, action), draw = offered[chosen], Response(query, chosen, tuple(logps.tolist()))
            decisions.append(Decision(action, True, prompt.text, label, prompt.shortened, draw))
        return decisions

    def _choices(self, situation: Situation) -> list[tuple[str, str]]:
        """Each distinct label, and its action."""
        actions: dict[str, str] = {}
        for label, action in zip(self._labels(situation), situation.actions, strict=True):
            actions.setdefault(label, action)
        return list(actions.items())


def is_whole_reply(chat: ChatFormat, tokens: Sequence[int]) -> bool:
    """Whether the last token ends the turn or the action."""
    if tokens[-1] in chat.stop_ids:
        return True
    closes_a_tag = ACTION_END.search(chat.decode_reply(tokens[-_TAG_TOKENS:]))
    return bool(closes_a_tag) and has_acted(chat.reply_opening + chat.decode_reply(tokens))


@dataclass(frozen=True)
class GeneratePolicy:
    """The model writes its reasoning and its action."""

    sampler: Sampler
    prompter: Prompter
    parser: ActionParser

    def __call__(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[Decision]:
        prompts = list(map(cache(self.prompter), situations))
        draws = self.sampler([prompt.ids for prompt in prompts], seeds)
        return [self._decide(*parts) for parts in zip(situations, prompts, draws, strict=True)]

    def _decide(self, situation: Situation, prompt: Prompt, draw: Response) -> Decision:
        chat = self.prompter.chat
        completion = chat.decode_reply(draw.query.replies[0])
        action, well_formed = apply_parser(self.parser, chat.reply_opening + completion, situation.actions)
        return Decision(action, well_formed, prompt.text, completion, prompt.shortened, draw)
