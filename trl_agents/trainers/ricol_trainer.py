"""RICOL: what the policy would do with a critic's hindsight becomes the target for what it does without."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trl_agents._utils.ranks import gather, joined, on_every_rank, own_share, shared
from trl_agents.envs.mix import Factories, as_source
from trl_agents.envs.suite import with_expert
from trl_agents.episodes import Episode, Query, Step
from trl_agents.models.scoring import Scores
from trl_agents.objectives.batching import MicroBatch, Sample
from trl_agents.policy.prompts import labels_actions
from trl_agents.reflection.premise import Uptake, measure_uptake
from trl_agents.reflection.records import Reflection, reflection_columns, reflection_metrics
from trl_agents.reflection.requests import Critic, ask, requests_for
from trl_agents.reflection.target import kl_divergence, ricol_target
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.trainers.agent_trainer import AgentTrainer, Lesson
from trl_agents.trainers.ricol_config import RICOLConfig

# A judgement: it has not been calibrated against runs that learn and runs that do not.
_LEAST_UPTAKE = 0.25

_TITLE = "Fine-tuning LLM Agents with Retrospective In-Context Online Learning"
_CITATION = f"""@misc{{chen_ricol,
    title        = {{{{{_TITLE}}}}},
    author       = {{Wen-Tse Chen and Jiayu Chen and Fahim Tajwar and Hao Zhu and Xintong Duan and
                    Ruslan Salakhutdinov and Jeff Schneider}},
}}"""


@dataclass(frozen=True)
class TargetSample(Sample):
    target: tuple[float, ...]


class RICOLTrainer(AgentTrainer):
    """Trains an agent with RICOL, on any environment that lists its actions.

    It takes the arguments of `AgentTrainer`, with a `RICOLConfig` as `args`, and:

    Args:
        critic: From a list of `CriticRequest` to a list of feedback strings, with None where it has none.
        environment_factory: If it has a `with_expert()` method, as the suites do, what that returns is used.
    """

    config_class = RICOLConfig
    sample_class = TargetSample
    method_name = "RICOL"
    paper: ClassVar[dict[str, str]] = {"title": _TITLE, "citation": _CITATION}

    args: RICOLConfig

    def __init__(self, model: Any, *args: Any, critic: Critic, environment_factory: Factories, **kwargs: Any) -> None:
        if isinstance(critic, type) or not callable(critic):
            raise TypeError(f"`critic` is {critic!r:.60}. Pass a critic such as `ScriptedCritic()`, or a function.")
        if _parameter_ids(model) & _parameter_ids(getattr(critic, "model", None)):
            raise ValueError("`critic` uses the model that is being trained. Give it a copy of its own.")
        if labels_actions(kwargs.get("prompt_builder")):
            raise ValueError(
                "`prompt_builder` has `label_actions`, but RICOL's feedback names the actions themselves."
            )
        source = with_expert(as_source(environment_factory))
        super().__init__(model, *args, environment_factory=source, **kwargs)
        self.critic = critic
        self.uses_expert = bool(getattr(critic, "uses_expert", False))
        self.needs_rewards = not self.uses_expert
        if self.uses_expert:
            self.tag_model("trained-with-expert-feedback")

    def learn_from(self, episodes: Sequence[Episode], stopwatch: Stopwatch) -> Lesson:
        def ask_about_share() -> list[str | None]:
            with stopwatch("critic"), self.signals.breakable():
                return ask(self.critic, own_share(requests_for(episodes, self.args.seed)))

        def reflect_on_share() -> list[Reflection | None]:
            with self.signals.breakable():
                return self.reflect(own_share(steps), own_share(feedback))

        steps = [step for episode in episodes for step in episode.steps]
        feedback = joined(on_every_rank(ask_about_share))
        with stopwatch("targets"):
            # The starting model may be sharded, and then all ranks have to go through its passes together.
            together = self.args.teacher == "start"
            reflections = self.reflect(steps, feedback) if together else joined(on_every_rank(reflect_on_share))

        samples = [
            TargetSample(step.decision.response, 1, reflection.target, idle=len(reflection.target) == 1)
            for step, reflection in zip(steps, reflections, strict=True)
            if reflection and step.decision.response
        ]
        self._check_coverage(len(samples), len(steps))
        metrics = reflection_metrics(steps, reflections)
        if uptake := measure_uptake(steps, reflections):
            metrics["feedback/uptake"] = uptake.gain
            self._check_premise(uptake)
        ignored = (
            "the feedback hardly moved the policy. Unless the tasks are learnt, have the critic name the better "
            "action, or use a stronger policy."
        )
        self.warnings.watch("ignored", ignored if metrics["feedback/policy_shift"] < 1e-3 else None, episodes)
        return Lesson(samples, reflection_columns(steps, reflections, self.uses_expert), metrics)

    def reflect(self, steps: Sequence[Step], feedback: Sequence[str | None]) -> list[Reflection | None]:
        """Score each step's actions with its feedback in the prompt (pi'), and make its target from that and pi_k."""
        args = self.args
        usable = [(i, steps[i], text) for i, text in enumerate(feedback) if text]
        queries = [self._with_feedback(step, text) for _, step, text in usable]
        draws = [step.decision.response for _, step, _ in usable if step.decision.response]
        played = plain = [torch.tensor(draw.logps) for draw in draws]
        if args.teacher == "start":
            logps = self.reference_logps([*queries, *(draw.query for draw in draws)])
            informed = [Scores(logps[query]).action_logps(args.temperature) for query in queries]
            plain = [Scores(logps[draw.query]).action_logps(args.temperature) for draw in draws]
        else:
            with self.acting_model() as model:
                informed = self.player.scorer(model)(queries, args.temperature)

        reflections: list[Reflection | None] = [None] * len(steps)
        for (i, _, text), own, without, read in zip(usable, played, plain, informed, strict=True):
            # "ratio" moves the policy by what the feedback did to its reader.
            moved = read + (own - without) if args.target == "ratio" and args.teacher == "start" else read
            target = ricol_target(own, moved, args.trust_region, args.target)
            reflections[i] = Reflection(
                text, *(tuple(probs.tolist()) for probs in (read.exp(), target, without.exp()))
            )
        return reflections

    def loss_terms(self, model: nn.Module, batch: MicroBatch) -> dict[str, Tensor]:
        losses, entropies = [], []
        for samples, scores in zip(batch.samples, self.actor.score(model, batch.queries), strict=True):
            logps = scores.action_logps(self.args.temperature)
            targets = logps.new_tensor([sample.target for sample in samples if isinstance(sample, TargetSample)])
            losses.append(kl_divergence(targets, logps).sum())
            entropies.append(-(logps.exp() * logps).sum() * len(samples))
        return {"loss": torch.stack(losses).sum(), "entropy": torch.stack(entropies).sum()}

    def _with_feedback(self, step: Step, feedback: str) -> Query:
        assert step.situation is not None and step.decision.response is not None
        ending = self.actor.chat.last_tokens(feedback, self.args.max_feedback_length)
        return replace(
            step.decision.response.query, prompt=self.actor.prompter.with_feedback(step.situation, ending).ids
        )

    def _check_premise(self, uptake: Uptake) -> None:
        """On the first rollout, so that the warning comes before any update."""
        if self.progress.rollouts or uptake.gain >= _LEAST_UPTAKE:
            return
        policy_reads = self.args.teacher == "policy"
        self.warnings.give(
            "premise",
            f"The model hardly follows the feedback, and RICOL learns only from that. At {uptake.steps} steps where "
            f"it leaned another way, the advised action had a probability of {uptake.without:.2f} without the "
            f"feedback and {uptake.with_feedback:.2f} with it. Have the critic name the better action, or use a "
            "larger model." + ' `teacher="start"` keeps training from making this worse.' * policy_reads,
        )

    def _check_coverage(self, usable: int, total: int) -> None:
        if usable >= total / 2:
            return
        problems = gather(getattr(self.critic, "last_problem", None))
        cause = next(filter(None, problems), "it returned None or blank text")
        if not usable:
            raise shared(
                ValueError(f"The critic had no usable feedback on any of the rollout's {total} steps: {cause}.")
            )
        self.warnings.give(
            "gaps", f"The critic had usable feedback on only {usable} of {total} steps. Last time, {cause}."
        )


def _parameter_ids(model: object) -> set[int]:
    return set(map(id, model.parameters())) if isinstance(model, nn.Module) else set()
