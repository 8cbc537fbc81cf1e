"""SHADOW: a clipped policy gradient on credit from states that look alike and behave alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from trl_agents.credit.assign import CreditTable, credit_episodes
from trl_agents.episodes import Episode
from trl_agents.models.scoring import Scores
from trl_agents.objectives.batching import MicroBatch, Sample
from trl_agents.objectives.clipped_loss import action_units, clipped_loss, probability_shortfall, token_units
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.trainers.agent_trainer import AgentTrainer, Lesson
from trl_agents.trainers.run.warning_signs import is_rewarded
from trl_agents.trainers.shadow_config import ShadowConfig

# For returns that differ by 1, this is about the most that rewards can pull on a state's logits.
_SHORTFALL_WEIGHT = 0.5

_TITLE = "SHADOW: Dynamic-Aware Credit Assignment Against Long-Horizon Tasks"
_CITATION = f"""@inproceedings{{liu2026shadow,
    title        = {{{{{_TITLE}}}}},
    author       = {{Yuze Liu and Chaochao Lu and Chao Yang}},
    booktitle    = {{Proceedings of the AAAI Conference on Artificial Intelligence}},
    year         = 2026,
}}"""


@dataclass(frozen=True)
class CreditedSample(Sample):
    advantage: float
    # The reference model's token log-probabilities of each reply, where they are worked out ahead.
    reference: tuple[tuple[float, ...], ...] | None = None


class ShadowTrainer(AgentTrainer):
    """Trains an agent with SHADOW, or with GiGPO, GRPO or RLOO as `credit_method` says.

    It takes the arguments of `AgentTrainer`, with a `ShadowConfig` as `args`.
    """

    config_class = ShadowConfig
    sample_class = CreditedSample
    method_name = "SHADOW"
    paper: ClassVar[dict[str, str]] = {"title": _TITLE, "citation": _CITATION}

    args: ShadowConfig

    def learn_from(self, episodes: Sequence[Episode], stopwatch: Stopwatch) -> Lesson:
        with stopwatch("credit"):
            credit = credit_episodes(episodes, self.args.credit_settings())
        advantages = credit.columns["advantage"]
        draws = [step.decision.response for episode in episodes for step in episode.steps if step.decision.response]
        by_token = self.args.action_mode == "generate"
        regularised = (
            self.args.beta or self.args.entropy_coef or self.use_adaptive_entropy or self.args.probability_floor
        )
        samples = [
            CreditedSample(
                draw,
                len(draw.logps) if by_token else 1,
                advantage,
                idle=not (advantage or regularised) or (not by_token and len(draw.logps) == 1),
            )
            for draw, advantage in zip(draws, advantages.tolist(), strict=True)
        ]

        if self.args.beta and self.args.num_iterations > 1:
            with stopwatch("reference"):
                samples = self._with_references(samples)

        self._look_for_trouble(episodes, credit)
        self._scale_entropy_control(episodes)
        metrics = {f"credit/{name}": float(count) for name, count in credit.counts.items()}
        metrics["credit/advantage_std"] = float(advantages.std())
        metrics["credit/zero_advantage_rate"] = float(np.isclose(advantages, 0).mean())
        return Lesson(samples, credit.columns, metrics, self.args.credit_settings().to_dict())

    def loss_terms(self, model: nn.Module, batch: MicroBatch) -> dict[str, Tensor]:
        args, by_token = self.args, self.args.action_mode == "generate"
        temperature = args.token_temperature
        known = [getattr(samples[0], "reference", None) for samples in batch.samples]
        references: Sequence[Scores | None] = [None] * len(known)
        if all(known):
            references = [Scores(torch.tensor(logps, device=self.accelerator.device)) for logps in known]
        elif args.beta:
            references = self._reference_scores(batch)
        scores = self.actor.score(model, batch.queries, temperature=temperature, with_entropy=by_token)

        units, advantages = [], []
        for samples, current, reference in zip(batch.samples, scores, references, strict=True):
            draws = [sample.response for sample in samples]
            if by_token:
                units += [token_units(draw, current, reference, args) for draw in draws]
            else:
                units.append(action_units(draws, current, reference, args))
            for sample in samples:
                assert isinstance(sample, CreditedSample)
                advantages += [sample.advantage] * sample.units
        terms = clipped_loss(units, advantages, args, self.entropy_weight)
        if args.probability_floor:
            pairs = zip(batch.samples, scores, strict=True)
            shortfall = sum(
                len(samples) * probability_shortfall(one, args.temperature, args.probability_floor)
                for samples, one in pairs
            )
            terms["loss"] = terms["loss"] + _SHORTFALL_WEIGHT * args.entropy_coef_max * shortfall
        return terms

    def _scale_entropy_control(self, episodes: Sequence[Episode]) -> None:
        """The bonus competes with advantages, so the controller's unset figures grow with the range of the returns."""
        args, spread = self.args, float(np.ptp([episode.total_reward for episode in episodes]))
        scaled = self.use_adaptive_entropy and args.scale_rewards == "none" and args.left_unset("entropy_coef_max")
        if scaled and (factor := spread / args.entropy_coef_max) > 1:
            args.choose(entropy_coef_max=spread, entropy_coef_delta=args.entropy_coef_delta * factor)
            self.entropy_coef *= factor if args.left_unset("entropy_coef") else 1

    def _look_for_trouble(self, episodes: Sequence[Episode], credit: CreditTable) -> None:
        if credit.counts.get("stochastic_transitions"):
            self.warnings.give(
                "stochastic",
                "The same history and action led to different outcomes. SHADOW assumes a deterministic environment, "
                "and takes chance for a difference between states. Seed the environment from its task, or set "
                "`state_key` if only the text is noisy. `credit/stochastic_transitions` counts these cases.",
            )
        terms = credit.columns["episode_advantage"], credit.columns["step_advantage"] * self.args.step_advantage_weight
        sign = (
            "every advantage from rewards was zero, since the episodes of each task did equally well. Unless the "
            "tasks are learnt, raise `temperature` or `num_generations`, or make the reward depend on the actions."
        )
        # A lack of any reward has a warning of its own.
        self.warnings.watch("flat", sign if np.allclose(terms, 0) and is_rewarded(episodes) else None, episodes)

    def _reference_scores(self, batch: MicroBatch) -> list[Scores]:
        with self.reference_model() as model:
            return self.actor.score(model, batch.queries, self.args.token_temperature)

    def _with_references(self, samples: list[CreditedSample]) -> list[CreditedSample]:
        """Score the rollout once, in place of once in each pass over it."""
        logps = self.reference_logps(sample.response.query for sample in samples)
        return [replace(one, reference=tuple(map(tuple, logps[one.response.query].tolist()))) for one in samples]
