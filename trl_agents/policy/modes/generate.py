"""The "generate" mode: the model writes its reasoning and its action."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from trl_agents._utils.ranks import shared
from trl_agents.episodes import Decision, Query, Response, Situation
from trl_agents.models.sampling import ReplyLimits, Sampler
from trl_agents.models.scoring import Scores
from trl_agents.policy.modes.base import Mode, Units
from trl_agents.policy.parsing import ACTION_END, apply_parser, has_acted, match_action
from trl_agents.policy.prompts import Prompt
from trl_agents.policy.protocol import StreamingPolicy

# No token is shorter than a character, so the closing tag lies within this many.
_TAG_TOKENS = len(ACTION_END.pattern)
_REMEMBERED_PROMPTS = 1024


class GenerateMode(Mode):
    by_token = True

    @contextmanager
    def policy(self, backend: Any, temperature: float) -> Iterator[StreamingPolicy]:
        with backend.sampler(self.limits(temperature)) as sampler:
            yield _WritingPolicy(self, sampler)

    def limits(self, temperature: float) -> ReplyLimits:
        chat = self.chat
        # This is asked of every token of every reply, and few tokens can end a tag.
        may_close = cache(lambda token: ">" in chat.decode_reply([token]))

        def is_complete(tokens: Sequence[int]) -> bool:
            """Whether the last token ends the turn or the action."""
            if tokens[-1] in chat.stop_ids:
                return True
            closes_a_tag = may_close(tokens[-1]) and ACTION_END.search(chat.decode_reply(tokens[-_TAG_TOKENS:]))
            return bool(closes_a_tag) and has_acted(chat.reply_opening + chat.decode_reply(tokens))

        return ReplyLimits(temperature, self.settings.max_completion_length, is_complete)

    def units(self, responses: Sequence[Response], scores: Scores, temperature: float) -> Units:
        logps, count = scores.logps[0], len(responses)
        old = logps.new_tensor([logp for one in responses for logp in one.logps or [0.0] * len(logps)])
        weights = logps.new_tensor([weight for one in responses for weight in one.weights or [1.0] * len(logps)])
        entropies = None if scores.entropies is None else scores.entropies[0].repeat(count)
        return Units(logps.repeat(count), old, entropies, weights)

    def kl(self, units: Units, scores: Scores, reference: Scores, temperature: float, corrected: bool) -> Tensor:
        """As in TRL's GRPO, an estimate from the sampled tokens."""
        gaps = reference.logps[0].repeat(len(units.logps) // scores.logps.shape[1]) - units.logps
        kls = gaps.exp() - gaps - 1
        return kls * torch.exp(units.logps - units.old_logps) if corrected else kls

    def demonstration(self, situation: Situation, shown: Decision, reply_template: str) -> Response | None:
        """The reply is the shown one if that keeps to the format, and otherwise the template's."""
        chat, wanted = self.chat, match_action(shown.action.strip(), situation.actions) or shown.action.strip()
        from_template = reply_template.replace("{action}", shown.action)
        for reply in map(chat.after_opening, filter(None, [shown.completion, from_template])):
            if apply_parser(self.parser, chat.reply_opening + reply, situation.actions) == (wanted, True):
                return Response(Query(self.prompter(situation).ids, (chat.encode_reply(reply),)), 0, ())
        raise shared(
            ValueError(
                f"`reply_template` gives {from_template!r:.200}, which the parser does not read as a well-formed "
                f"reply with the action {shown.action!r:.80}. Write it in the format that the parser expects."
            )
        )


class _WritingPolicy(StreamingPolicy):
    def __init__(self, mode: GenerateMode, sampler: Sampler) -> None:
        self._mode, self._sampler, self._prompter = mode, sampler, lru_cache(_REMEMBERED_PROMPTS)(mode.prompter)
        self._asked: dict[Hashable, tuple[Situation, Prompt]] = {}

    def add(self, key: Hashable, situation: Situation, seed: int) -> None:
        self._asked[key] = situation, (prompt := self._prompter(situation))
        self._sampler.add(key, prompt.ids, seed)

    def advance(self) -> dict[Any, Decision]:
        return {key: self._decide(*self._asked.pop(key), one) for key, one in self._sampler.advance().items()}

    def _decide(self, situation: Situation, prompt: Prompt, response: Response) -> Decision:
        chat = self._mode.chat
        completion = chat.decode_reply(response.query.replies[0])
        action, well_formed = apply_parser(self._mode.parser, chat.reply_opening + completion, situation.actions)
        return Decision(action, well_formed, prompt.text, completion, prompt.shortened, response)
