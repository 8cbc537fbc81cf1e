"""The cross-entropy of demonstrated actions, or of an expert's."""

from dataclasses import replace

from torch import Tensor

from trl_agents._utils.ranks import shared
from trl_agents.episodes import Decision, Turn
from trl_agents.objectives.base import Objective, Rollout, RolloutData, ScoredBatch


class Imitation(Objective):
    """With `from_expert` the labels are the environment's `expert_action`, and otherwise the episodes' own actions."""

    needs_entropy = False

    def __init__(self, from_expert: bool) -> None:
        self.wants_expert = from_expert

    def prepare(self, rollout: Rollout) -> RolloutData:
        args, mode, samples = rollout.args, rollout.mode, []
        for episode in rollout.episodes:
            situations = episode.situations(args.history_length, args.action_mode, args.history)
            # A log has no tokens, so a chat's earlier turns are the replies that are learnt.
            turns: list[Turn] = []
            for situation, step in zip(situations, episode.steps, strict=True):
                shown = Decision(step.expert_action or "") if self.wants_expert else step.decision
                situation = replace(situation, turns=tuple(turns[len(turns) - len(situation.turns) :]))
                response = mode.demonstration(situation, shown, args.reply_template) if shown.action else None
                if response:
                    samples.append(rollout.sample(response, idle=mode.is_forced(response)))
                turns.append(Turn.of(step, replace(step.decision, response=step.decision.response or response)))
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
