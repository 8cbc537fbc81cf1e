"""The cross-entropy loss on demonstrated or expert actions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from trl_agents._utils.messages import has_broken_call, is_masked
from trl_agents._utils.ranks import shared
from trl_agents.episodes import Decision, Episode, Response, Step, TokenIds, Turn
from trl_agents.objectives.base import Objective, Rollout, RolloutData, ScoredBatch


class Imitation(Objective):
    """Behaviour cloning on the environment's `expert_action` if `from_expert`, or else on the episodes' actions."""

    needs_entropy = False

    def __init__(self, from_expert: bool) -> None:
        self.wants_expert = from_expert

    def prepare(self, rollout: Rollout) -> RolloutData:
        responses = [response for episode in rollout.episodes for response in self._responses(episode, rollout)]
        samples = [rollout.sample(response, idle=rollout.mode.is_forced(response)) for response in responses]
        if self.wants_expert and not samples:
            raise shared(
                ValueError(
                    f"None of a rollout's {len(rollout.steps)} steps had an `expert_action` that the policy could "
                    "take. Set it in each TimeStep, or pass `demonstrations`."
                )
            )
        return RolloutData(samples, metrics={"imitation/skipped_rate": 1 - len(samples) / len(rollout.steps)})

    def loss(self, batch: ScoredBatch) -> Tensor:
        return -batch.logps.sum()

    def _responses(self, episode: Episode, rollout: Rollout) -> Iterator[Response]:
        args = rollout.args
        situations = episode.situations(args.history_length, args.action_mode, args.history)
        # Logged episodes have no token ids, so earlier turns reuse the tokens of the replies that are trained on.
        turns: list[Turn] = []
        tokens: TokenIds | None = None
        for situation, step in zip(situations, episode.steps, strict=True):
            if situation.turns:
                latest = situation.turns[-1]
                turns.append(latest if latest.tokens else latest._replace(tokens=tokens))
                situation = replace(situation, turns=tuple(turns[-len(situation.turns) :]))
            tokens = None
            shown = Decision(step.expert_action or "") if self.wants_expert else step.decision
            if not shown.action or is_masked(shown.message) or has_malformed_call(step):
                continue
            prompt = rollout.mode.prompter(situation)
            response = rollout.mode.demonstration(situation, prompt, shown, args.reply_template)
            if response:
                tokens = response.query.replies[response.chosen]
                if not self.wants_expert:
                    _check_lengths(response, prompt.shortened, rollout)
                yield response


def has_malformed_call(step: Step) -> bool:
    """Return whether a logged step has a tool call whose arguments are not a JSON object.

    Chat templates cannot render such a call, either as a reply or in a later prompt.
    """
    decision = step.decision
    if not (decision.chat and decision.is_from_outside):
        return False
    return any(map(has_broken_call, [*decision.chat.messages, decision.completion_message]))


def _check_lengths(response: Response, is_shortened: bool, rollout: Rollout) -> None:
    args = rollout.args
    if is_shortened:
        rollout.notices.give(
            "shortened",
            f"A demonstration's prompt is longer than `max_prompt_length` ({args.max_prompt_length}), so its reply is "
            "learnt without the oldest turns or the middle of a message. Raise it.",
        )
    length = len(response.query.replies[response.chosen])
    if rollout.mode.by_token and length > args.max_completion_length:
        rollout.notices.give(
            "long demonstration",
            f"A demonstration's reply takes {length:,} tokens. It is learnt whole, but the agent may write only "
            f"{args.max_completion_length:,}. Raise `max_completion_length`.",
        )
    total = len(response.query.prompt) + length
    model: Any = rollout.backend.model
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context and total > context:
        rollout.notices.give(
            "context",
            f"A demonstration's prompt and reply take {total:,} tokens, but the model knows {context:,}. Lower "
            "`max_prompt_length`, or leave that demonstration out.",
        )
