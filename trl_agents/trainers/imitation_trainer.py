"""Imitation: a warm start from logged episodes, or from an expert's labels on the policy's own states."""

from collections.abc import Iterable, Mapping
from typing import Any

from datasets import Dataset

from trl_agents._utils.hashing import checksum
from trl_agents.envs.mix import Factories
from trl_agents.envs.protocol import ContractError
from trl_agents.episodes import Episode, Step
from trl_agents.objectives.base import Objective
from trl_agents.objectives.imitation import Imitation
from trl_agents.policy.conversation import calls_in
from trl_agents.policy.parsing import match_action
from trl_agents.storage.rows import Row
from trl_agents.storage.tables import episodes_from_rollouts, listed_rows
from trl_agents.storage.transcripts import CHAT_COLUMNS, chat_in
from trl_agents.trainers.agent_trainer import AgentTrainer
from trl_agents.trainers.imitation_config import ImitationConfig


class ImitationTrainer(AgentTrainer):
    """Trains an agent to do as demonstrations or an expert do. Its model can go straight into another trainer.

    It takes the arguments of `AgentTrainer`, with an `ImitationConfig` as `args`, and:

    Args:
        demonstrations: Episodes in the rollout format, as from `collect_episodes` or `load_rollouts`.
        environment_factory, train_dataset: Without `demonstrations`, the policy plays these tasks, and learns the
            environment's `expert_action` in each state that it comes to (DAgger). With them, there is no
            `train_dataset`, and the factory is needed only to evaluate.
    """

    config_class = ImitationConfig
    method_name = "Imitation"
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
        if demonstrations is not None:
            if kwargs.get("task_sampler"):
                raise ValueError("`task_sampler` picks tasks to play, but with `demonstrations` none are played.")
            self._demonstrations = episodes_from_rollouts(rows := listed_rows(demonstrations))
            if any(_has_tool_call(step) for episode in self._demonstrations for step in episode.steps):
                self._suggested = {"action_mode": "tool", "history": "transcript"}
            elif "action" not in rows[0] and any(chat_in(rows[0].get(name)) for name in CHAT_COLUMNS):
                self._suggested = {"history": "transcript"}
            # Rollouts are planned, and a resumed run is recognised, by these rows.
            train_dataset = Dataset.from_dict({"demonstration": list(map(_fingerprint, self._demonstrations))})
        source = _NoEnvironment() if environment_factory is None else environment_factory
        super().__init__(model, args, train_dataset, eval_dataset, environment_factory=source, **kwargs)
        teacher = "the environment's expert"
        if self._demonstrations:
            self._check_demonstrations()
            teacher = f"{len(self._demonstrations):,} demonstrations"
        self._run.warm_start = f"imitation of {teacher}"

    def own_objectives(self, args: ImitationConfig) -> list[Objective]:
        return [Imitation(from_expert=not self._demonstrations)]

    def _check_demonstrations(self) -> None:
        if self.args.num_generations != 1:
            raise ValueError("`num_generations` is set, but with `demonstrations` no episodes are played. Unset it.")
        choosing, steps = self.args.action_mode == "choose", 0
        usable = []
        for episode in self._demonstrations:
            steps += len(episode.steps)
            usable.append(
                sum(bool(match_action(s.action, s.actions) if choosing else s.action) for s in episode.steps)
            )
        lack = 'no action that is among their `actions`, as "choose" needs' if choosing else "no action"
        if not any(usable):
            raise ValueError(f"The {steps:,} steps of `demonstrations` have {lack}.")
        if sum(usable) < steps:
            self.notices.give(
                "skipped",
                f"{steps - sum(usable):,} of the demonstrations' {steps:,} steps are skipped: they have {lack}.",
            )
        # A batch of episodes that have nothing to learn from would make no update.
        kept = [row for row, count in enumerate(usable) if count]
        self._demonstrations = [self._demonstrations[row] for row in kept]
        self.train_dataset = self._run.tasks = self._run.tasks.select(kept)


class _NoEnvironment:
    def __call__(self) -> None:
        raise ContractError("This trainer has only demonstrations. To evaluate, give it an `environment_factory`.")


def _has_tool_call(step: Step) -> bool:
    """In the other modes, a call is one of a list, or stands inside the reply's tags."""
    reply = step.decision.completion.lower()
    return bool(reply and calls_in(step.action, ())) and not step.actions and "<action>" not in reply


def _fingerprint(episode: Episode) -> str:
    return checksum([episode.goal, *(text for step in episode.steps for text in (step.observation, step.action))])
