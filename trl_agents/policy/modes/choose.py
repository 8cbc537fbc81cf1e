"""The "choose" mode: a softmax over the admissible actions, of each one's summed token log-probabilities."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from trl_agents.episodes import Decision, Query, Response, Situation, TokenIds
from trl_agents.models.sampling import draw_indices, truncated
from trl_agents.models.scoring import Scores, action_table
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.policy.modes.base import Groups, Mode, Units
from trl_agents.policy.parsing import match_action
from trl_agents.policy.prompts import Prompt
from trl_agents.policy.protocol import Policy

# A step's actions are scored in one pass.
_MAX_ACTION_TOKENS = 16_384


class ChooseMode(Mode):
    """Samples one of the admissible actions. Actions with the same label are one choice, which takes the first."""

    by_token = False

    @contextmanager
    def policy(
        self, backend: TransformersBackend, temperature: float, top_p: float = 1.0, top_k: int = 0
    ) -> Iterator[Policy]:
        prompter = cache(self.prompter)

        def decide(situations: Sequence[Situation], seeds: Sequence[int]) -> list[Decision]:
            if not situations:
                return []
            choices = [self._choices(situation) for situation in situations]
            prompts = [prompter(situation) for situation in situations]
            queries = [self._query(prompt.ids, offered) for prompt, offered in zip(prompts, choices, strict=True)]
            totals = [list(map(sum, rows)) for rows in backend.token_logps(queries)]
            width = max(map(len, totals))
            padded = torch.tensor([row + [-math.inf] * (width - len(row)) for row in totals])
            logps = (padded / (temperature or 1.0)).log_softmax(-1)
            generators = [torch.Generator().manual_seed(seed) for seed in seeds]
            drawn = draw_indices(truncated(logps, top_p, top_k), generators, greedy=temperature == 0)
            decisions = []
            for offered, prompt, query, row, chosen in zip(
                choices, prompts, queries, logps.tolist(), drawn.tolist(), strict=True
            ):
                label = list(offered)[chosen]
                response = Response(query, chosen, tuple(row[: len(offered)]))
                decisions.append(
                    Decision(offered[label], True, prompt.text, label, prompt.shortened, response, chat=prompt.chat)
                )
            return decisions

        with backend.active():
            yield decide

    def units(self, groups: Groups, temperature: float) -> Units:
        logps = action_table([scores for _, scores in groups], temperature)
        entropies = -(logps.exp() * logps).sum(-1)
        responses = [response for some, _ in groups for response in some]
        rows = _rows_of(groups)
        old = logps.new_tensor([one.logps[one.chosen] if one.logps else 0.0 for one in responses])
        return Units(logps[rows, [one.chosen for one in responses]], old, entropies[rows], torch.ones_like(old))

    def kl(
        self, units: Units, groups: Groups, references: Sequence[Scores], temperature: float, corrected: bool
    ) -> Tensor:
        """Return the exact KL, summed over the actions."""
        logps = action_table([scores for _, scores in groups], temperature)
        reference_logps = action_table(references, temperature)
        return (logps.exp() * (logps - reference_logps)).sum(-1)[_rows_of(groups)]

    def demonstration(
        self, situation: Situation, prompt: Prompt, shown: Decision, reply_template: str
    ) -> Response | None:
        action = match_action(shown.action, situation.actions)
        if action is None:
            return None
        offered = self._choices(situation)
        label = self.prompter.labels(situation)[situation.actions.index(action)]
        return Response(self._query(prompt.ids, offered), list(offered).index(label), ())

    def _choices(self, situation: Situation) -> dict[str, str]:
        """Return each distinct label's action."""
        if not situation.actions:
            raise ValueError(
                f"The environment lists no actions at {situation.observation!r:.80}, so there is nothing to "
                'choose. Set `actions` in each TimeStep, or use `action_mode="generate"`.'
            )
        actions: dict[str, str] = {}
        for label, action in zip(self.prompter.labels(situation), situation.actions, strict=True):
            actions.setdefault(label, action)
        return actions

    def _query(self, prompt: TokenIds, choices: dict[str, str]) -> Query:
        replies = tuple(map(self.chat.encode_reply, choices))
        size = sum(map(len, replies))
        if size > _MAX_ACTION_TOKENS:
            raise ValueError(
                f'The {len(replies):,} actions of a step take {size:,} tokens, and "choose" scores at most '
                f'{_MAX_ACTION_TOKENS:,}. List fewer, or use `action_mode="generate"`.'
            )
        return Query(prompt, replies)


def _rows_of(groups: Groups) -> list[int]:
    """Return the index of each response's group."""
    return [row for row, (responses, _) in enumerate(groups) for _ in responses]
