"""Runs a list of objectives: collects their samples from a rollout, and sums their losses in an update."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trl_agents._utils.checks import check_range
from trl_agents._utils.ranks import gather, shared
from trl_agents.episodes import Query, Response
from trl_agents.models.reference import ReferenceModel
from trl_agents.models.scoring import Scores
from trl_agents.models.vision import on_all_ranks
from trl_agents.objectives.base import Objective, Rollout, RolloutData, ScoredBatch
from trl_agents.objectives.batching import MicroBatch, Sample
from trl_agents.policy.modes.base import Mode
from trl_agents.storage.format import COLUMNS

# A dummy sample of no objective. A step without a backward pass would fail in fp16, and desynchronise DeepSpeed.
_FILLER = Sample(Response(Query((0,), ((0,),)), 0, ()), 1, objective=-1)


def check_objectives(objectives: Sequence[Objective]) -> None:
    if not objectives:
        raise ValueError("`objectives` is empty, so there is nothing to learn. Pass a list of `Objective` instances.")
    for objective in objectives:
        if not isinstance(objective, Objective):
            raise TypeError(f"`objectives` holds {objective!r:.80}. Pass instances of subclasses of `Objective`.")
        check_range(f"{objective.name}.weight", objective.weight)
    ((name, count),) = Counter(objective.name for objective in objectives).most_common(1)
    if count > 1:
        raise ValueError(f"{count} objectives have the name {name!r}. Give each class a `name` of its own.")


def prepare_all(objectives: Sequence[Objective], rollout: Rollout) -> RolloutData:
    """Merge the data of all objectives, and tag each sample with its objective's index."""
    samples: list[Sample] = []
    columns: dict[str, Any] = {}
    metrics: dict[str, float] = {}
    credit: Mapping[str, Any] | None = None
    for number, objective in enumerate(objectives):
        data = _checked(objective, objective.prepare(rollout), len(rollout.steps))
        own = [replace(sample, objective=number) for sample in data.samples] if number else list(data.samples)
        if objective.needs_kl and rollout.args.num_iterations > 1:
            # Score with the reference model once per rollout instead of once per iteration.
            with rollout.stopwatch("reference"):
                scores = rollout.score_with_reference(sample.response.query for sample in own)
            own = [replace(one, reference=tuple(map(tuple, scores[one.response.query].logps.tolist()))) for one in own]
        samples += own
        columns |= {f"{objective.name}/{name}" if name in columns else name: v for name, v in data.columns.items()}
        metrics |= {name if "/" in name else f"{objective.name}/{name}": v for name, v in data.metrics.items()}
        if not credit:
            credit = data.credit_settings or None
        if not credit and "advantage" in data.columns:
            credit = {"method": objective.name}
    warning = None if samples else "no objective made a sample, so nothing was learnt."
    rollout.notices.watch("no samples", warning, rollout.episodes)
    return RolloutData(samples or [_FILLER], columns, metrics, credit)


class Update:
    """One optimizer step's loss. Each objective's sum is divided by the number of its own units on all ranks."""

    def __init__(
        self,
        samples: Sequence[Sample],
        objectives: Sequence[Objective],
        mode: Mode,
        temperature: float,
        reference: ReferenceModel,
    ) -> None:
        self._mode = mode
        self._temperature = temperature
        self._reference = reference
        self._objectives = objectives
        self._units = Counter[int]()
        self._computed_units = Counter[int]()
        for sample in samples:
            self._units[sample.objective] += sample.units
        self._present = {number: one for number, one in enumerate(objectives) if self._units[number]}
        # This is decided for the whole update, since under ZeRO-3 all ranks have to run the same forward passes.
        with_kl = {number for number, objective in self._present.items() if objective.needs_kl}
        self._runs_reference = any(sample.objective in with_kl and sample.reference is None for sample in samples)
        self._sums: dict[tuple[int, str], Any] = defaultdict(float)

    def loss(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        """Return a micro-batch's share of the loss, from one forward pass for all objectives."""
        temperature = self._mode.token_temperature(self._temperature)
        references = self._reference.score(batch.queries, temperature) if self._runs_reference else None
        with_entropy = self._mode.by_token and any(one.needs_entropy for one in self._present.values())
        with_states = any(one.needs_states for one in self._present.values())
        runner = self._reference.runner
        with on_all_ranks(model):
            scores = runner.score(model, batch.queries, temperature, with_entropy, with_states=with_states)

        total = 0 * scores[0].logps.sum()
        if not batch.weight:
            return total
        for number, objective in self._present.items():
            scored = self._scored(number, batch, scores, references)
            if scored:
                terms = _terms(objective, objective.loss(scored))
                _check_is_a_sum(objective, scored, terms["loss"])
                total = total + terms["loss"] * (objective.weight * batch.weight / self._units[number])
                self._computed_units[number] += sum(sample.units for sample in scored.samples)
                for name, term in terms.items():
                    self._sums[number, name] += term.detach()
        return total

    def figures(self) -> list[dict[str, float]]:
        """Return each objective's means, over all ranks. Every rank must call this."""
        shares = gather(({key: float(term) for key, term in self._sums.items()}, self._computed_units))
        means: list[dict[str, float]] = [{} for _ in self._objectives]
        for sums, _ in shares:
            for (number, name), term in sums.items():
                # An idle sample adds 0 to a loss, but its entropy is not known.
                units = sum(counts[number] for _, counts in shares) if name == "entropy" else self._units[number]
                means[number][name] = means[number].get(name, 0.0) + term / units
        return means

    def named(self, figures: Sequence[Mapping[str, float]]) -> dict[str, float]:
        """Return the metrics under their logged names.

        Each is prefixed with its objective's name, except for the first objective's metrics other than its loss.
        """
        return {
            f"{objective.name}/{name}" if number or name == "loss" else name: value
            for number, (objective, own) in enumerate(zip(self._objectives, figures, strict=True))
            for name, value in own.items()
            if name != "loss" or len(figures) > 1
        }

    def _scored(
        self, number: int, batch: MicroBatch, scores: Sequence[Scores], references: Sequence[Scores] | None
    ) -> ScoredBatch | None:
        own = ([sample for sample in samples if sample.objective == number] for samples in batch.samples)
        groups = {place: (samples, scores[place]) for place, samples in enumerate(own) if samples}
        known = None
        if self._objectives[number].needs_kl:
            known = [
                references[place] if references else Scores(one.logps.new_tensor(samples[0].reference))
                for place, (samples, one) in groups.items()
            ]
        return ScoredBatch(list(groups.values()), self._mode, self._temperature, known) if groups else None


def _checked(objective: Objective, result: object, steps: int) -> RolloutData:
    who = f"{type(objective).__name__}.prepare"
    data = result if isinstance(result, RolloutData) else RolloutData(result)  # type: ignore[arg-type]
    if not (isinstance(data.samples, Sequence) and all(isinstance(sample, Sample) for sample in data.samples)):
        raise shared(ValueError(f"{who} returned {result!r:.80}. Return a list of `rollout.sample(step)`."))
    for name, values in data.columns.items():
        if name in COLUMNS:
            raise shared(ValueError(f"{who} returned the column `{name}`, which the rollout has already. Rename it."))
        if len(values) != steps:
            raise shared(ValueError(f"{who} returned {len(values)} values for `{name}`, but there are {steps} steps."))
    return data


def _check_is_a_sum(objective: Objective, batch: ScoredBatch, loss: Tensor) -> None:
    """Raise if a user's objective returns a mean instead of a sum. Each objective is checked once.

    Losses are usually written as means, but here a mean would silently depend on the batch size.
    """
    if type(objective).__module__.startswith("trl_agents.") or vars(objective).get("_is_checked") or not loss:
        return
    vars(objective)["_is_checked"] = True
    twice = replace(batch, groups=[*batch.groups] * 2, references=batch.references and [*batch.references] * 2)
    if torch.isclose(_terms(objective, objective.loss(twice))["loss"], loss, rtol=1e-3, atol=0):
        raise ValueError(
            f"{type(objective).__name__}.loss gives the same for a batch and for two copies of it, so it is a mean. "
            "Use `.sum()`: the trainer divides by the units of the whole update."
        )


def _terms(objective: Objective, result: Any) -> Mapping[str, Tensor]:
    terms = result if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in terms or not all(torch.is_tensor(term) and term.ndim == 0 for term in terms.values()):
        raise ValueError(
            f"{type(objective).__name__}.loss returned {result!r:.80}. Return a tensor that is summed over the "
            'units, such as `-batch.logps.sum()`, or a dict of such with "loss" among them.'
        )
    return terms
