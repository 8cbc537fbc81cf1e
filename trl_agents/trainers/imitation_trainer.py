"""Imitation: a warm start from logged episodes, or from an expert's labels on the policy's own states."""

from collections.abc import Iterable, Mapping
from typing import Any

from datasets import Dataset

from trl_agents.envs.mix import Factories
from trl_agents.envs.protocol import ContractError
from trl_agents.objectives.base import Objective
from trl_agents.objectives.imitation import Imitation
from trl_agents.storage.rows import Row
from trl_agents.trainers.agent_trainer import AgentTrainer
from trl_agents.trainers.imitation_config import ImitationConfig
from trl_agents.trainers.run.record import Method
from trl_agents.trainers.sources import Demonstrations, EpisodeSource
from trl_agents.trainers.task_sampling import TaskSampler


class ImitationTrainer(AgentTrainer):
    """Trains an agent to imitate demonstrations or an expert. Its model can be passed directly to another trainer.

    It takes the arguments of `AgentTrainer`, with an `ImitationConfig` as `args`, and:

    Args:
        demonstrations: Episodes in the rollout format, as from `collect_episodes` or `load_rollouts`.
        environment_factory, train_dataset: Without `demonstrations`, the policy plays these tasks, and learns the
            environment's `expert_action` in each state that it visits (DAgger). With `demonstrations`, omit
            `train_dataset`; the factory is then needed only for evaluation.
    """

    config_class = ImitationConfig
    method = Method("Imitation")
    supervised = True

    def __init__(
        self,
        model: Any,
        args: ImitationConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
        *,
        demonstrations: Dataset | Iterable[Row] | None = None,
        environment_factory: Factories | None = None,
        **kwargs: Any,
    ) -> None:
        if (demonstrations is None) == (train_dataset is None):
            raise ValueError(
                "Pass either `demonstrations`, or a `train_dataset` of tasks for the environment's expert to label."
            )
        if environment_factory is None:
            environment_factory = kwargs.pop("tools", None)
        if environment_factory is None and (demonstrations is None or eval_dataset is not None):
            name = "train_dataset" if demonstrations is None else "eval_dataset"
            raise ValueError(f"`{name}` has tasks to play, so pass an `environment_factory` too.")
        self._demonstrations = None
        if demonstrations is not None:
            self._demonstrations = Demonstrations(demonstrations, has_environment=environment_factory is not None)
            train_dataset = self._demonstrations.as_tasks()
        if environment_factory is None:
            environment_factory = _NoEnvironment()
        super().__init__(model, args, train_dataset, eval_dataset, environment_factory=environment_factory, **kwargs)
        teacher = "the environment's expert"
        if self._demonstrations:
            self._demonstrations.keep_usable(self.args.action_mode, self.notices)
            self.train_dataset = self._demonstrations.as_tasks()
            self.run.record.tasks = self.train_dataset
            teacher = f"{len(self.train_dataset):,} demonstrations"
        self.run.record.warm_start = f"imitation of {teacher}"

    def episode_source(self, task_sampler: TaskSampler | None) -> EpisodeSource:
        if self._demonstrations and task_sampler:
            raise ValueError("`task_sampler` picks tasks to play, but with `demonstrations` none are played.")
        return self._demonstrations or super().episode_source(task_sampler)

    def own_objectives(self, args: ImitationConfig) -> list[Objective]:
        if self._demonstrations and args.num_generations != 1:
            raise ValueError("`num_generations` is set, but with `demonstrations` no episodes are played. Unset it.")
        return [Imitation(from_expert=not self._demonstrations)]


class _NoEnvironment:
    def __call__(self) -> None:
        raise ContractError("This trainer has only demonstrations. To evaluate, give it an `environment_factory`.")
