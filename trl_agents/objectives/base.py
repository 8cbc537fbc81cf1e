"""An objective, and what it is given."""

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
    """The episodes of one rollout, from all ranks, as `Objective.prepare` gets them.

    Attributes:
        episodes: Group after group.
        number: Which rollout of the run it is, from 0.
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
            idle: Its loss is known to be 0, so it counts in the denominator and is not computed.
            values: Numbers or lists of numbers for the loss, which reads them with `ScoredBatch.per_unit`.
        """
        response = step.decision.response if isinstance(step, Step) else step
        if not isinstance(response, Response):
            raise ValueError(f"`sample` was given {step!r:.60}. It needs a step that the policy has played.")
        numbers = {name: _numbers(name, value) for name, value in values.items()}
        return Sample(response, self.mode.count_units(response), numbers, idle=idle)

    def score(self, queries: Sequence[Query]) -> list[Scores]:
        """Return the present policy's scores of the queries, without gradients, computed on this rank alone."""
        return self.backend.score(queries, self.mode.token_temperature(self.args.temperature))

    def score_with_reference(self, queries: Iterable[Query]) -> dict[Query, Scores]:
        """Return the starting model's scores of the queries. All ranks must call this, and they share the work."""
        samples, own = [Sample(Response(query, 0, ()), 1) for query in queries], dict[Query, Scores]()
        packing = self.reference.runner.packing(self.args.per_device_train_batch_size)
        for batch in micro_batches(samples, packing, *rank_and_count()) if samples else ():
            scores = self.reference.score(batch.queries, self.mode.token_temperature(self.args.temperature))
            own.update(zip(batch.queries, (one.cpu() for one in scores), strict=True))
        return {query: scores for share in gather(own) for query, scores in share.items()}


@dataclass(frozen=True)
class RolloutData:
    """The training samples, stored columns and metrics that an objective computes from one rollout.

    Attributes:
        samples: What to train on.
        columns: Further columns of the saved rollout, each with a value for every step.
        metrics: Figures to log. A name without a "/" gets the objective's name before it.
        credit_settings: The settings that gave a column `advantage`, which are stored with it.
    """

    samples: Sequence[Sample]
    columns: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    credit_settings: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class ScoredBatch:
    """An objective's samples in one forward pass, as `Objective.loss` gets them.

    Its tensors have one number for each unit, sample after sample: a token in "generate", a step in "choose".

    Attributes:
        groups, mode, temperature, references: What the properties are computed from, and not public.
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
        """The same when it was sampled."""
        return self._units.old_logps

    @property
    def entropies(self) -> Tensor:
        """The policy's entropies, with gradients."""
        return self._units.entropies  # type: ignore[return-value]

    @property
    def weights(self) -> Tensor:
        """The importance weights that make up for vLLM's drift. Without vLLM they are 1."""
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
        """Return the KL to the starting model. `corrected` is TRL's `use_bias_correction_kl`."""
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
    """A part of the loss. A subclass writes `prepare` and `loss`.

    Args:
        weight: What its mean loss is multiplied by.

    Attributes:
        needs_kl: Its loss calls `batch.kl()`, so the trainer keeps the starting model and runs it.
        needs_rewards: It learns from rewards, so a run without any brings a warning.
        wants_expert: It reads `expert_action` or `privileged`, so a suite's `with_expert()` is used.
    """

    weight = 1.0
    needs_kl = False
    needs_rewards = False
    wants_expert = False
    # It calls `Rollout.score_with_reference`.
    needs_reference = False
    needs_entropy = True
    # It reads `Scores.state`.
    needs_states = False

    def __init__(self, weight: float = 1.0) -> None:
        self.weight = weight

    @property
    def name(self) -> str:
        """The prefix of its logged figures. By default the class's name, in snake case."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @abstractmethod
    def prepare(self, rollout: Rollout) -> Sequence[Sample] | RolloutData:
        """Return the samples to train on. It is called on every rank, and must return the same on each."""

    @abstractmethod
    def loss(self, batch: ScoredBatch) -> Tensor | Mapping[str, Tensor]:
        """Return the loss, summed over the batch's units, or a dict of "loss" and other such sums to log.

        The trainer divides each sum by the number of this objective's units in the whole update.
        """

    def start(self, model: nn.Module, checkpoint: Path | None) -> None:  # noqa: B027
        """Called when training begins, with the `model` and the `checkpoint` that is resumed, if there is one."""

    def after_update(self, figures: Mapping[str, float]) -> Mapping[str, float]:
        """Called on every rank with the means of an update's sums, as `figures`. Returns further figures to log."""
        return {}

    def save(self, checkpoint: Path) -> None:  # noqa: B027
        """Write any state that `start` needs into the folder `checkpoint`."""


def _numbers(name: str, value: Any) -> float | tuple[float, ...]:
    """Plain numbers can be saved with a checkpoint in the middle of a rollout."""
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    try:
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.ndim > 1 or not np.isfinite(array).all():
        raise ValueError(f"A sample's `{name}` is {value!r:.60}. Use a finite number, or a list of them.")
    return tuple(array.tolist()) if array.ndim else float(array)
