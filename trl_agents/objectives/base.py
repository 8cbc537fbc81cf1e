"""The `Objective` base class, and the rollouts and batches that it receives."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from trl_agents._utils.notices import Notices
from trl_agents._utils.ranks import gather, rank_and_count
from trl_agents.episodes import Episode, Query, Response, Step
from trl_agents.models.reference import ReferenceModel
from trl_agents.models.scoring import Scores
from trl_agents.objectives.batching import Sample, micro_batches
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.policy.modes.base import Groups, Mode, Units
from trl_agents.rollout.stopwatch import Stopwatch


@dataclass(frozen=True)
class Rollout:
    """The episodes of one rollout, gathered from all ranks and passed to `Objective.prepare`.

    Attributes:
        episodes: The episodes, ordered by group.
        number: The rollout's index in the run, from 0.
        args: The trainer's config.
        mode, backend, reference, notices, stopwatch, interruptible: For the built-in objectives, and not public.
    """

    episodes: Sequence[Episode]
    number: int
    args: Any
    mode: Mode
    backend: TransformersBackend
    reference: ReferenceModel
    notices: Notices = field(default_factory=Notices)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    interruptible: Callable[[], AbstractContextManager] = nullcontext

    @cached_property
    def steps(self) -> list[Step]:
        """All steps, episode after episode."""
        return [step for episode in self.episodes for step in episode.steps]

    def sample(self, step: Step | Response, *, idle: bool = False, **values: Any) -> Sample:
        """Return the sample that trains on a step's prompt and reply.

        Args:
            step: One of this rollout's steps.
            idle: Whether the loss is known to be 0. An idle sample counts in the denominator but is not computed.
            values: Numbers or lists of numbers for the loss, which reads them with `ScoredBatch.per_unit`.
        """
        response = step.decision.response if isinstance(step, Step) else step
        if not isinstance(response, Response):
            raise ValueError(f"`sample` was given {step!r:.60}. It needs a step that the policy has played.")
        numbers = {name: _numbers(name, value) for name, value in values.items()}
        return Sample(response, self.mode.count_units(response), numbers, idle=idle)

    def score(self, queries: Sequence[Query]) -> list[Scores]:
        """Score the queries with the current policy, without gradients and on this rank only."""
        return self.backend.score(queries, self.mode.token_temperature(self.args.temperature))

    def score_with_reference(self, queries: Iterable[Query]) -> dict[Query, Scores]:
        """Score the queries with the reference model. All ranks must call this, and they share the work."""
        samples = [Sample(Response(query, 0, ()), 1) for query in queries]
        own = dict[Query, Scores]()
        packing = self.reference.runner.packing(self.args.per_device_train_batch_size)
        rank, ranks = rank_and_count()
        batches = micro_batches(samples, packing, rank=rank, ranks=ranks) if samples else []
        for batch in batches:
            scores = self.reference.score(batch.queries, self.mode.token_temperature(self.args.temperature))
            own.update(zip(batch.queries, (one.cpu() for one in scores), strict=True))
        return {query: scores for share in gather(own) for query, scores in share.items()}


@dataclass(frozen=True)
class RolloutData:
    """The training samples, stored columns and metrics that an objective computes from one rollout.

    Attributes:
        samples: The samples to train on.
        columns: Extra columns of the saved rollout, each with a value for every step.
        metrics: Metrics to log. A name without a "/" is prefixed with the objective's name.
        credit_settings: The settings that produced the `advantage` column. They are stored with the rollout.
    """

    samples: Sequence[Sample]
    columns: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    credit_settings: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class ScoredBatch:
    """An objective's samples from one forward pass, as passed to `Objective.loss`.

    Its tensors have one entry per unit, ordered by sample. A unit is a token in "generate" and a step in "choose".

    Attributes:
        groups, mode, temperature, references: The inputs of the properties. They are not public.
    """

    groups: Sequence[tuple[Sequence[Sample], Scores]]
    mode: Mode
    temperature: float
    references: Sequence[Scores] | None = None

    @property
    def samples(self) -> list[Sample]:
        """The samples, in the order of the tensors."""
        return [sample for samples, _ in self.groups for sample in samples]

    @property
    def logps(self) -> Tensor:
        """The policy's log-probabilities of what was sampled, with gradients."""
        return self._units.logps

    @property
    def old_logps(self) -> Tensor:
        """The log-probabilities that were recorded at sampling time."""
        return self._units.old_logps

    @property
    def entropies(self) -> Tensor:
        """The policy's entropies, with gradients."""
        return self._units.entropies  # type: ignore[return-value]

    @property
    def weights(self) -> Tensor:
        """The importance weights that correct for vLLM's mismatch with the policy. They are 1 without vLLM."""
        return self._units.weights

    def per_unit(self, name: str) -> Tensor:
        """Return a value that was given to `Rollout.sample`. A single number is repeated for each of its units."""
        numbers: list[float] = []
        for sample in self.samples:
            if name not in sample.values:
                raise ValueError(f"A sample has no value `{name}`. Pass it as `rollout.sample(step, {name}=...)`.")
            value = sample.values[name]
            if isinstance(value, tuple) and len(value) != sample.units:
                raise ValueError(f"A sample's `{name}` has {len(value)} numbers, but it has {sample.units} units.")
            numbers += value if isinstance(value, tuple) else [value] * sample.units
        return self.groups[0][1].logps.new_tensor(numbers)

    def kl(self, corrected: bool = False) -> Tensor:
        """Return the KL to the reference model. `corrected` is TRL's `use_bias_correction_kl`."""
        if self.references is None:
            raise ValueError("`kl` needs the starting model. Set `needs_kl = True` in the objective's class.")
        return self.mode.kl(self._units, self._responses, self.references, self.temperature, corrected)

    @property
    def _responses(self) -> Groups:
        return [([sample.response for sample in samples], scores) for samples, scores in self.groups]

    @cached_property
    def _units(self) -> Units:
        return self.mode.units(self._responses, self.temperature)


class Objective(ABC):
    """One term of the training loss. A subclass implements `prepare` and `loss`.

    Args:
        weight: The coefficient of the objective's mean loss.

    Attributes:
        needs_kl: Whether `loss` calls `batch.kl()`. If so, the trainer keeps a reference model and runs it.
        needs_rewards: Whether the objective learns from rewards. If so, a run without any logs a warning.
        wants_expert: Whether it reads `expert_action` or `privileged`. If so, a suite's `with_expert()` is used.
    """

    weight = 1.0
    needs_kl = False
    needs_rewards = False
    wants_expert = False
    # Whether the objective calls `Rollout.score_with_reference`.
    needs_reference = False
    needs_entropy = True
    # Whether the objective reads `Scores.state`.
    needs_states = False

    def __init__(self, weight: float = 1.0) -> None:
        self.weight = weight

    @property
    def name(self) -> str:
        """The prefix of the objective's logged metrics. It defaults to the class name in snake case."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @abstractmethod
    def prepare(self, rollout: Rollout) -> Sequence[Sample] | RolloutData:
        """Return the samples to train on, as a list or a `RolloutData`. There may be none.

        It is called on every rank, and must return the same result on each.
        """

    @abstractmethod
    def loss(self, batch: ScoredBatch) -> Tensor | Mapping[str, Tensor]:
        """Return the loss, summed over the batch's units, or a dict of "loss" and other such sums to log.

        The trainer divides each sum by the number of this objective's units in the whole update.
        """

    def start(self, model: nn.Module, checkpoint: Path | None) -> None:  # noqa: B027
        """Set up when training begins. `checkpoint` is the folder that the run resumes from, or None.

        It is called before the checkpoint's weights are loaded into `model`.
        """

    def after_update(self, figures: Mapping[str, float]) -> Mapping[str, float]:
        """Return extra metrics to log for an update.

        It is called on every rank. `figures` holds the per-unit means of the sums that `loss` returned.
        """
        return {}

    def save(self, checkpoint: Path) -> None:  # noqa: B027
        """Write any state that `start` needs into the folder `checkpoint`. Only the process that saves calls it."""


def _numbers(name: str, value: Any) -> float | tuple[float, ...]:
    """Validate a sample's value and convert it to plain floats, which a mid-rollout checkpoint can store."""
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    try:
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.ndim > 1 or not np.isfinite(array).all():
        raise ValueError(f"A sample's `{name}` is {value!r:.60}. Use a finite number, or a list of them.")
    return tuple(array.tolist()) if array.ndim else float(array)
