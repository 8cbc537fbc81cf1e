"""Imitation: a warm start from logged episodes, or from an expert's labels on the policy's own states."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from datasets import Dataset
from torch import Tensor, nn

from trl_agents._utils.hashing import checksum
from trl_agents._utils.ranks import shared
from trl_agents.envs.mix import Factories, as_source
from trl_agents.envs.protocol import ContractError
from trl_agents.envs.suite import with_expert
from trl_agents.episodes import Decision, Episode, Query, Response, Situation, Step
from trl_agents.objectives.batching import MicroBatch, Sample
from trl_agents.policy.parsing import apply_parser, match_action
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.storage.rows import Row
from trl_agents.storage.tables import episodes_from_rollouts
from trl_agents.trainers.agent_trainer import AgentTrainer, Lesson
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
    paper: ClassVar[dict[str, str]] = {}
    needs_rewards = False
    supervised = True

    args: ImitationConfig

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
        if environment_factory is None and (demonstrations is None or eval_dataset is not None):
            name = "train_dataset" if demonstrations is None else "eval_dataset"
            raise ValueError(f"`{name}` has tasks to play, so pass an `environment_factory` too.")
        source = _NoEnvironment() if environment_factory is None else as_source(environment_factory)
        self._demonstrations: list[Episode] = []
        if demonstrations is None:
            source = with_expert(source)
        else:
            self._demonstrations = episodes_from_rollouts(demonstrations)
            self.longest_episode = max(len(episode.steps) for episode in self._demonstrations)
            self.plays = False
            # Rollouts are planned, and a resumed run is recognised, by these rows.
            train_dataset = Dataset.from_dict({"demonstration": list(map(_fingerprint, self._demonstrations))})
        super().__init__(model, args, train_dataset, eval_dataset, environment_factory=source, **kwargs)
        if self._demonstrations:
            self._check_demonstrations()

    @property
    def warm_start(self) -> str:
        if self._demonstrations:
            return f"imitation of {len(self._demonstrations):,} demonstrations"
        return "imitation of the environment's expert"

    def sample_episodes(self) -> Sequence[Episode]:
        return self._demonstrations[:64] or super().sample_episodes()

    @contextmanager
    def next_episodes(self, stopwatch: Stopwatch) -> Iterator[tuple[Sequence[Episode], Mapping[str, float]]]:
        if self._demonstrations:
            yield [self._demonstrations[row] for row in self.progress.plan.task_rows(self.progress.rollouts)], {}
        else:
            with super().next_episodes(stopwatch) as played:
                yield played

    def learn_from(self, episodes: Sequence[Episode], stopwatch: Stopwatch) -> Lesson:
        steps = [step for episode in episodes for step in episode.steps]
        samples = self._samples(episodes)
        if not samples and not self._demonstrations:
            raise shared(
                ValueError(
                    f"None of a rollout's {len(steps)} steps had an `expert_action` that the policy could take. Set "
                    "it in each TimeStep, or pass `demonstrations`."
                )
            )
        metrics = {"imitation/skipped_rate": 1 - len(samples) / len(steps)}
        return Lesson(samples, {}, metrics)

    def loss_terms(self, model: nn.Module, batch: MicroBatch) -> dict[str, Tensor]:
        args, losses = self.args, []
        for samples, scores in zip(
            batch.samples, self.actor.score(model, batch.queries, args.token_temperature), strict=True
        ):
            if args.action_mode == "generate":
                losses.append(-scores.logps.sum() * len(samples))
            else:
                losses.append(-scores.action_logps(args.temperature)[[one.response.chosen for one in samples]].sum())
        return {"loss": torch.stack(losses).sum()}

    def _samples(self, episodes: Iterable[Episode]) -> list[Sample]:
        args = self.args
        found = (
            self._sample(situation, self._label(step))
            for episode in episodes
            for situation, step in zip(
                episode.situations(args.history_length, args.action_mode), episode.steps, strict=True
            )
        )
        return list(filter(None, found))

    def _label(self, step: Step) -> Decision:
        return step.decision if self._demonstrations else Decision(step.expert_action or "")

    def _sample(self, situation: Situation, label: Decision) -> Sample | None:
        """None for a step without an action, or in "choose" with one that is not listed."""
        prompter, encode = self.actor.prompter, self.actor.chat.encode_reply
        if not label.action:
            return None
        if situation.action_mode == "generate":
            reply = encode(self._reply(situation, label))
            return Sample(Response(Query(prompter(situation).ids, (reply,)), 0, ()), len(reply))
        if (action := match_action(label.action, situation.actions)) is None:
            return None
        labels = prompter.labels(situation)
        offered = list(dict.fromkeys(labels))
        query = Query(prompter(situation).ids, tuple(map(encode, offered)))
        chosen = offered.index(labels[situation.actions.index(action)])
        return Sample(Response(query, chosen, ()), 1, idle=len(offered) == 1)

    def _reply(self, situation: Situation, label: Decision) -> str:
        """The step's own reply if it keeps to the format, and otherwise the template's."""
        chat, wanted = self.actor.chat, match_action(label.action.strip(), situation.actions) or label.action.strip()
        from_template = self.args.reply_template.replace("{action}", label.action)
        for reply in map(chat.after_opening, filter(None, [label.completion, from_template])):
            if apply_parser(self.actor.parser, chat.reply_opening + reply, situation.actions) == (wanted, True):
                return reply
        raise shared(
            ValueError(
                f"`reply_template` gives {from_template!r:.200}, which the parser does not read as a well-formed "
                f"reply with the action {label.action!r:.80}. Write it in the format that the parser expects."
            )
        )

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
            self.warnings.give(
                "skipped",
                f"{steps - sum(usable):,} of the demonstrations' {steps:,} steps are skipped: they have {lack}.",
            )
        # A batch of episodes that have nothing to learn from would make no update.
        kept = [row for row, count in enumerate(usable) if count]
        self._demonstrations = [self._demonstrations[row] for row in kept]
        self.train_dataset: Dataset = self.train_dataset.select(kept)


class _NoEnvironment:
    def __call__(self) -> None:
        raise ContractError("This trainer has only demonstrations. To evaluate, give it an `environment_factory`.")


def _fingerprint(episode: Episode) -> str:
    return checksum([episode.goal, *(text for step in episode.steps for text in (step.observation, step.action))])
