"""The "generate" mode: the model writes its reasoning and its action."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from trl_agents._utils.ranks import shared
from trl_agents.episodes import Decision, ParsedAction, Query, Response, Situation, TokenIds
from trl_agents.models.sampling import ReplyLimits, Sampler
from trl_agents.models.scoring import Scores
from trl_agents.policy.modes.base import Groups, Mode, Units
from trl_agents.policy.outside import end_test, read_response, stop_test
from trl_agents.policy.parsing import ACTION_END, has_acted, is_ours, match_action, read_reply
from trl_agents.policy.prompts import Prompt
from trl_agents.policy.protocol import StreamingPolicy

# No token is shorter than a character, so the closing tag lies within this many.
_TAG_TOKENS = len(ACTION_END.pattern)
_PROMPT_CACHE_SIZE = 1024


class GenerateMode(Mode):
    by_token = True
    # Stop strings that end an action, for engines that stop on text.
    closing_tags: ClassVar[Sequence[str]] = ("</action>", "</Action>", "</ACTION>")

    @contextmanager
    def policy(
        self, backend: Any, temperature: float, top_p: float = 1.0, top_k: int = 0
    ) -> Iterator[StreamingPolicy]:
        limits = replace(self.limits(temperature), top_p=top_p, top_k=top_k)
        with backend.sampler(limits) as sampler:
            if getattr(sampler, "waits_for_device", False):
                with ThreadPoolExecutor(1, "prompts") as thread:
                    yield _OverlappingPolicy(self, sampler, limits, thread)
            else:
                yield _WritingPolicy(self, sampler, limits)

    def limits(self, temperature: float) -> ReplyLimits:
        chat = self.chat
        stops = self.settings.stop_strings or ()
        has_acted = self.has_acted()
        reaches_a_stop = stop_test(chat, stops)

        def is_complete(tokens: Sequence[int]) -> bool:
            return tokens[-1] in chat.stop_ids or has_acted(tokens) or reaches_a_stop(tokens)

        # An engine cannot tell a tag in the middle of a thought from the real one, and reasoning models write such.
        texts = () if chat.reasoning.known else (*self.closing_tags, *stops)
        return ReplyLimits(temperature, self.settings.max_completion_length, is_complete, chat.stop_ids, texts)

    def has_acted(self) -> Callable[[Sequence[int]], bool]:
        """Return the test of whether a reply's last token ends its action."""
        chat = self.chat
        # This test runs on every token of every reply, and few tokens can end a tag.
        may_close = cache(lambda token: ">" in chat.decode_reply([token]))

        def ends_the_action(tokens: Sequence[int]) -> bool:
            closes_a_tag = may_close(tokens[-1]) and ACTION_END.search(chat.decode_reply(tokens[-_TAG_TOKENS:]))
            return bool(closes_a_tag) and has_acted(chat.with_think_tags(chat.decode_reply(tokens)))

        return ends_the_action

    def read(self, situation: Situation, prompt: Prompt, tokens: TokenIds, cut_off: bool) -> Decision:
        """Return the action in a reply, and whether that is well formed."""
        return Decision(*self._parse(self.chat.decode_reply(tokens), situation, cut_off))

    def _parse(self, reply: str, situation: Situation, cut_off: bool = False) -> ParsedAction:
        text = self.chat.with_think_tags(reply) if is_ours(self.parser) else self.chat.reasoning.opening + reply
        return read_reply(self.parser, text, situation, cut_off)

    def units(self, groups: Groups, temperature: float) -> Units:
        logps = torch.cat([scores.logps[0].repeat(len(some)) for some, scores in groups])
        responses = [response for some, _ in groups for response in some]
        old = [logp for one in responses for logp in one.logps or [0.0] * self.count_units(one)]
        weights = [weight for one in responses for weight in one.weights or [1.0] * self.count_units(one)]
        known = [scores.entropies[0].repeat(len(some)) for some, scores in groups if scores.entropies is not None]
        return Units(logps, logps.new_tensor(old), torch.cat(known) if known else None, logps.new_tensor(weights))

    def kl(
        self, units: Units, groups: Groups, references: Sequence[Scores], temperature: float, corrected: bool
    ) -> Tensor:
        """Estimate the KL from the sampled tokens, as TRL's GRPO does."""
        pairs = zip(groups, references, strict=True)
        gaps = torch.cat([reference.logps[0].repeat(len(some)) for (some, _), reference in pairs]) - units.logps
        kls = gaps.exp() - gaps - 1
        return kls * torch.exp(units.logps - units.old_logps) if corrected else kls

    def demonstration(
        self, situation: Situation, prompt: Prompt, shown: Decision, reply_template: str
    ) -> Response | None:
        """Return the demonstrated reply if it is well formed, and otherwise one made from `reply_template`."""
        chat = self.chat
        wanted = match_action(shown.action.strip(), situation.actions) or shown.action.strip()
        from_template = reply_template.replace("{action}", shown.action)
        for reply in map(chat.reasoning.after_opening, filter(None, [shown.completion, from_template])):
            if self._parse(reply, situation) == (wanted, True):
                return Response(Query(prompt.ids, (chat.encode_written(reply),)), 0, ())
        raise shared(
            ValueError(
                f"`reply_template` gives {from_template!r:.200}, which the parser does not read as a well-formed "
                f"reply with the action {shown.action!r:.80}. Write it in the format that the parser expects."
            )
        )


class _WritingPolicy(StreamingPolicy):
    def __init__(self, mode: GenerateMode, sampler: Sampler, limits: ReplyLimits) -> None:
        self._limits = limits
        self._mode = mode
        self._sampler = sampler
        self._prompter = lru_cache(_PROMPT_CACHE_SIZE)(mode.prompter)
        self._asked: dict[Hashable, tuple[Situation, Prompt]] = {}

    def add(self, key: Hashable, situation: Situation, seed: int) -> None:
        self._ask(key, situation, self._prompter(situation), seed)

    def advance(self) -> dict[Any, Decision]:
        return self._decisions(self._sampler.advance())

    def _ask(self, key: Hashable, situation: Situation, prompt: Prompt, seed: int) -> None:
        self._asked[key] = (situation, prompt)
        ends = end_test(self._mode.chat, situation.call) if situation.call else None
        self._sampler.add(key, prompt.ids, seed, ends=ends)

    def _decisions(self, responses: Mapping[Hashable, Response]) -> dict[Any, Decision]:
        decisions = {}
        for key, response in responses.items():
            situation, prompt = self._asked.pop(key)
            decisions[key] = self._decide(situation, prompt, response)
        return decisions

    def _decide(self, situation: Situation, prompt: Prompt, response: Response) -> Decision:
        if situation.call:
            read = read_response(self._mode.chat, situation.call, prompt.text, response, situation.step)
            return replace(read, prompt=prompt.text, chat=prompt.chat)
        (tokens,) = response.query.replies
        read = self._mode.read(situation, prompt, tokens, cut_off=not self._limits.is_complete(tokens))
        text = self._mode.chat.decode_reply(tokens)
        return replace(
            read,
            prompt=prompt.text,
            completion=text,
            prompt_shortened=prompt.shortened,
            response=response,
            chat=prompt.chat,
        )


class _OverlappingPolicy(_WritingPolicy):
    """Another thread applies the chat template and tokenizes, during one step of the sampler.

    A prompt always joins the next step, so batches do not depend on timing. The user's code stays in this thread.
    """

    def __init__(self, mode: GenerateMode, sampler: Sampler, limits: ReplyLimits, thread: Executor) -> None:
        super().__init__(mode, sampler, limits)
        self._thread = thread
        self._waiting: list[tuple[Hashable, Situation, int]] = []

    def add(self, key: Hashable, situation: Situation, seed: int) -> None:
        if situation.call:
            # An outside agent must get the error immediately if its prompt is too long.
            super().add(key, situation, seed)
        else:
            self._waiting.append((key, situation, seed))

    def advance(self) -> dict[Any, Decision]:
        prompter = self._mode.prompter
        likely = [prompter.likely_to_fit(situation) for _, situation, _ in self._waiting]
        chats = list(map(prompter.messages, likely))
        encoding = self._thread.map(prompter.encode, chats, [situation.tools for situation in likely])
        responses = self._sampler.advance()
        # The thread has to finish first, since shortening a prompt uses the tokenizer too.
        prompts = list(encoding)
        for (key, situation, seed), tried, prompt in zip(self._waiting, likely, prompts, strict=True):
            self._ask(key, situation, prompter.fitted(situation, tried, prompt), seed)
        self._waiting.clear()
        return self._decisions(responses)
