"""RICOL's objective, which distils the policy with a critic's feedback in its prompt into the policy without it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trl_agents._utils.ranks import gather, joined, on_every_rank, own_share, shared
from trl_agents.episodes import Query, Response, Step
from trl_agents.models.scoring import Scores
from trl_agents.objectives.base import Objective, Rollout, RolloutData, ScoredBatch
from trl_agents.objectives.policy_gradient import clipped_terms
from trl_agents.reflection.premise import Uptake, measure_uptake
from trl_agents.reflection.records import Reflection, reflection_columns, reflection_metrics
from trl_agents.reflection.requests import Critic, ask, requests_for, steps_to_ask_about
from trl_agents.reflection.target import kl_divergence, ricol_target

# The warning threshold is a guess. It has not been calibrated against runs that learn and runs that do not.
_LEAST_UPTAKE = 0.25


class Hindsight(Objective):
    """Trains the policy on a critic's feedback.

    In "choose" the loss is the KL to RICOL's target. In "generate" it is a clipped policy gradient, where a token's
    advantage is the change that the feedback makes to its log-probability.

    Args:
        args: A `HindsightConfig`.
        alone: Whether this is the only objective. If so, a rollout without any feedback stops the run.
    """

    name = "hindsight"
    wants_expert = True

    def __init__(self, args: Any, critic: Critic, alone: bool = True) -> None:
        self.args = args
        self.critic = critic
        self._alone = alone
        self.uses_expert = bool(getattr(critic, "uses_expert", False))
        self.needs_rewards = not self.uses_expert

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.args.teacher == "start"

    @property
    def weight(self) -> float:  # type: ignore[override]
        return 1.0 if self._alone else self.args.weight_of_hindsight

    def try_critic(self) -> None:
        """Call the critic's `try_out` method, if it has one, on every rank."""
        on_every_rank(getattr(self.critic, "try_out", lambda: None))

    def prepare(self, rollout: Rollout) -> RolloutData:
        args = self.args
        requests = requests_for(rollout.episodes, self.args.seed)
        places = steps_to_ask_about(rollout.episodes, requests, args.critic_scope, args.max_critic_steps)
        steps = [rollout.steps[place] for place in places]

        def ask_about_share() -> list[str | None]:
            with rollout.stopwatch("critic"), rollout.interruptible():
                return ask(self.critic, [requests[place] for place in own_share(places)])

        def reflect_on_share() -> list[Reflection | None]:
            with rollout.interruptible():
                return self.reflect(rollout, own_share(steps), own_share(feedback))

        feedback = joined(on_every_rank(ask_about_share))
        with rollout.stopwatch("targets"):
            if args.teacher == "start":
                # The reference model may be sharded, so all ranks have to run its forward passes together.
                found = self.reflect(rollout, steps, feedback)
            else:
                found = joined(on_every_rank(reflect_on_share))

        samples = []
        for step, reflection in zip(steps, found, strict=True):
            response = step.decision.response
            if reflection and response:
                idle = rollout.mode.is_forced(response)
                samples.append(rollout.sample(response, idle=idle, **reflection.for_the_loss()))
        self._check_coverage(rollout, len(samples), len(steps))
        metrics = reflection_metrics(steps, found) | {"feedback/requests": float(len(steps))}
        uptake = None if rollout.mode.by_token else measure_uptake(steps, found)
        if uptake:
            metrics["feedback/uptake"] = uptake.gain
            self._check_premise(rollout, uptake)
        ignored = (
            "the feedback hardly moved the policy. Unless the tasks are learnt, have the critic name the better "
            "action, or use a stronger policy."
        )
        shift = metrics.get("feedback/policy_shift", metrics.get("feedback/token_shift", 1))
        rollout.notices.watch("ignored", ignored if shift < 1e-3 else None, rollout.episodes)
        by_place = dict(zip(places, found, strict=True))
        reflections = [by_place.get(place) for place in range(len(rollout.steps))]
        columns = reflection_columns(rollout.steps, reflections, self.uses_expert, rollout.mode.by_token)
        return RolloutData(samples, columns, metrics)

    def reflect(
        self, rollout: Rollout, steps: Sequence[Step], feedback: Sequence[str | None]
    ) -> list[Reflection | None]:
        """Score each step's replies with its feedback in the prompt (pi'), and compare that with pi_k."""
        usable = []
        for i, text in enumerate(feedback):
            if text:
                played = steps[i].decision.response
                if played:
                    usable.append((i, text, played))
        queries = [self._with_feedback(rollout, steps[i], text) for i, text, _ in usable]
        plain: Sequence[Scores | None] = [None] * len(usable)
        if self.args.teacher == "start":
            scores = rollout.score_with_reference([*queries, *(one.query for _, _, one in usable)])
            informed = [scores[query] for query in queries]
            plain = [scores[one.query] for _, _, one in usable]
        else:
            informed = rollout.score(queries)

        compare = _token_advantages if rollout.mode.by_token else self._target
        reflections: list[Reflection | None] = [None] * len(steps)
        for (i, text, response), read, without in zip(usable, informed, plain, strict=True):
            reflections[i] = compare(text, response, read, without)
        return reflections

    def loss(self, batch: ScoredBatch) -> dict[str, Tensor]:
        if batch.mode.by_token:
            terms = clipped_terms(batch, batch.per_unit("advantage"), self.args)
            return {"loss": terms.pop("policy_loss"), **terms}
        losses = []
        for samples, scores in batch.groups:
            logps = scores.action_logps(batch.temperature)
            losses.append(kl_divergence(logps.new_tensor([one.values["target"] for one in samples]), logps).sum())
        return {"loss": torch.stack(losses).sum(), "entropy": batch.entropies.sum()}

    def _target(self, feedback: str, response: Response, informed: Scores, plain: Scores | None) -> Reflection:
        args = self.args
        own = torch.tensor(response.logps)
        read = informed.action_logps(args.temperature)
        without = plain.action_logps(args.temperature) if plain else own
        # "ratio" applies to the policy the shift that the feedback caused in the teacher.
        moved = read + (own - without) if args.target == "ratio" and plain else read
        target = ricol_target(own, moved, args.trust_region, args.target)
        return Reflection(
            feedback,
            feedback_probs=tuple(read.exp().tolist()),
            target=tuple(target.tolist()),
            reader_probs=tuple(without.exp().tolist()),
        )

    def _with_feedback(self, rollout: Rollout, step: Step, feedback: str) -> Query:
        assert step.situation is not None and step.decision.response is not None
        ending = rollout.mode.chat.last_tokens(feedback, self.args.max_feedback_length)
        prompt = rollout.mode.prompter.with_feedback(step.situation, ending)
        return replace(step.decision.response.query, prompt=prompt.ids)

    def _check_premise(self, rollout: Rollout, uptake: Uptake) -> None:
        """Warn if the model barely follows the feedback. Only the first rollout is checked, before any update."""
        if rollout.number or uptake.gain >= _LEAST_UPTAKE:
            return
        hint = ' `teacher="start"` keeps training from making this worse.' if self.args.teacher == "policy" else ""
        rollout.notices.give(
            "premise",
            f"The model hardly follows the feedback, and RICOL learns only from that. At {uptake.steps} steps where "
            f"it leaned another way, the advised action had a probability of {uptake.without:.2f} without the "
            f"feedback and {uptake.with_feedback:.2f} with it. Have the critic name the better action, or use a "
            f"larger model.{hint}",
        )

    def _check_coverage(self, rollout: Rollout, usable: int, total: int) -> None:
        if usable >= total / 2:
            return
        problems = gather(getattr(self.critic, "last_problem", None))
        cause = next(filter(None, problems), "it returned None or blank text")
        if self._alone and not usable and total == len(rollout.steps):
            raise shared(
                ValueError(f"The critic had no usable feedback on any of the rollout's {total} steps: {cause}.")
            )
        rollout.notices.give(
            "gaps", f"The critic had usable feedback on only {usable} of {total} steps. Last time, {cause}."
        )


def _token_advantages(feedback: str, response: Response, informed: Scores, plain: Scores | None) -> Reflection:
    without = plain.logps[0] if plain else torch.tensor(response.logps)
    return Reflection(feedback, token_advantages=tuple((informed.logps[0] - without).tolist()))


def hindsight_among(objectives: Sequence[Objective]) -> Hindsight | None:
    return next((objective for objective in objectives if isinstance(objective, Hindsight)), None)


def check_critic(critic: Any, model: Any, prompt_builder: Any) -> None:
    if isinstance(critic, type) or not callable(critic):
        raise TypeError(f"`critic` is {critic!r:.60}. Pass a critic such as `ScriptedCritic()`, or a function.")
    if _parameter_ids(model) & _parameter_ids(getattr(critic, "model", None)):
        raise ValueError("`critic` uses the model that is being trained. Give it a copy of its own.")
    if hasattr(prompt_builder, "label_actions"):
        raise ValueError("`prompt_builder` has `label_actions`, but a critic's feedback names the actions themselves.")


def _parameter_ids(model: Any) -> set[int]:
    return set(map(id, model.parameters())) if isinstance(model, torch.nn.Module) else set()
