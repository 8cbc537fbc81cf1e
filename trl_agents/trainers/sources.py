"""Where a rollout's episodes come from: the policy plays them, or they are demonstrations."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from trl_agents._utils.hashing import checksum, derive_seed, task_key
from trl_agents._utils.messages import is_masked
from trl_agents._utils.notices import Notices
from trl_agents.episodes import Decision, Episode, Situation, Step
from trl_agents.objectives.imitation import has_malformed_call
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.policy.conversation import calls_in
from trl_agents.policy.parsing import match_action
from trl_agents.policy.protocol import random_policy
from trl_agents.rollout.loop import Assignment, assign_tasks
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.storage.chats.steps import marked_action
from trl_agents.storage.rows import Row
from trl_agents.storage.tables import episodes_from_rollouts
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.player import Player
from trl_agents.trainers.run.plan import RunPlan
from trl_agents.trainers.task_sampling import TaskPicker, TaskSampler
from trl_agents.trainers.vllm_correction import correct_for_drift

_TRIAL_TASKS = 8
_TRIAL_STEPS = 8
_TRIAL_DEMONSTRATIONS = 64


@dataclass(frozen=True)
class Batch:
    """One rollout's episodes, from all ranks.

    Attributes:
        backend: The backend of the current weights, which stay gathered while the episodes are processed.
        metrics: The episodes' metrics if the policy played them, and otherwise empty.
    """

    episodes: Sequence[Episode]
    backend: TransformersBackend
    metrics: Mapping[str, float]


class EpisodeSource(ABC):
    """Gives a trainer the episodes of each rollout.

    Attributes:
        suggested: Defaults for unset settings, inferred from the episodes.
        longest_episode: The number of steps in the longest episode, if that can be more than `max_episode_steps`.
        task_keys: The `task_key` of each task that is trained on and is not in `train_dataset`.
    """

    suggested: Mapping[str, Any] = {}
    longest_episode = 0
    task_keys: frozenset[str] = frozenset()

    @abstractmethod
    def trial_episodes(self, player: Player, tasks: Dataset, args: AgentConfig) -> Sequence[Episode]:
        """Return a few episodes, in whose states the model is tried before training."""

    @abstractmethod
    def start(self, tasks: Dataset, args: AgentConfig, plan: RunPlan, checkpoint: Path | None) -> None:
        """Prepare for training. `checkpoint` is the checkpoint that is resumed, if any."""

    @abstractmethod
    def next(self, number: int, player: Player, stopwatch: Stopwatch) -> AbstractContextManager[Batch]:
        """Return a context that gives the episodes of rollout `number`. All ranks must enter it together."""

    def save(self, checkpoint: Path, rollouts: int) -> None:  # noqa: B027
        """Save any state that `start` needs, as it was after this number of `rollouts`."""


class PlayedEpisodes(EpisodeSource):
    """The policy plays the tasks of `train_dataset`."""

    def __init__(self, task_sampler: TaskSampler | None, notices: Notices) -> None:
        self._task_sampler = task_sampler
        self._notices = notices

    def trial_episodes(self, player: Player, tasks: Dataset, args: AgentConfig) -> Sequence[Episode]:
        rows = [place * len(tasks) // _TRIAL_TASKS for place in range(_TRIAL_TASKS)]
        assignments = assign_tasks(tasks, rows, 1, derive_seed(args.seed, "trial"))
        # A one-step task needs no action to show its only state.
        policy = random_policy if args.max_episode_steps > 1 else _do_nothing
        with closing(player):
            return player.play(nullcontext(policy), assignments, trial_steps=_TRIAL_STEPS)

    def start(self, tasks: Dataset, args: AgentConfig, plan: RunPlan, checkpoint: Path | None) -> None:
        self._args = args
        self._picker = TaskPicker(args, tasks, plan, self._task_sampler)
        if checkpoint:
            self._picker.load(checkpoint)

    @contextmanager
    def next(self, number: int, player: Player, stopwatch: Stopwatch) -> Iterator[Batch]:
        if not player.vllm:
            with player.model_backend() as backend:
                episodes, metrics = self._play(number, player, backend, stopwatch)
                yield Batch(episodes, backend, metrics)
            return
        # Loading vLLM gathers and releases the weights by itself, so it has to come first.
        with player.vllm.loaded():
            episodes, metrics = self._play(number, player, player.vllm, stopwatch)
        with player.model_backend() as backend:
            with stopwatch("rescoring"):
                episodes, drift = correct_for_drift(episodes, backend, self._args, self._notices, player.rescores_all)
            yield Batch(episodes, backend, metrics | drift)

    def save(self, checkpoint: Path, rollouts: int) -> None:
        self._picker.save(checkpoint, rollouts)

    def _play(
        self, number: int, player: Player, backend: object, stopwatch: Stopwatch
    ) -> tuple[list[Episode], dict[str, float]]:
        args = self._args

        def play(assignments: Sequence[Assignment]) -> list[Episode]:
            policy = player.mode.policy(backend, args.temperature)
            total = args.tasks_per_rollout * args.num_generations
            return player.play(policy, assignments, stopwatch, total_episodes=total, label=f"rollout {number + 1}")

        return self._picker.roll_out(number, play)


class Demonstrations(EpisodeSource):
    """Logged episodes, taken `tasks_per_rollout` at a time."""

    def __init__(self, demonstrations: Dataset | Iterable[Row], has_environment: bool) -> None:
        self.episodes = episodes_from_rollouts(demonstrations)
        self.task_keys = frozenset(task_key(episode.task) for episode in self.episodes if episode.task)
        steps = [step for episode in self.episodes for step in episode.steps]
        logged = [step for step in steps if step.decision.is_from_outside]
        # "tool" shows a chat as it is. Replies that name an action were written for an environment, as in "generate".
        acting = sum(marked_action(step.decision.completion) is not None for step in logged)
        is_plain_chat = 2 * acting < len(logged) and not has_environment
        if is_plain_chat or any(map(_uses_tools, steps)):
            self.suggested = {"action_mode": "tool", "history": "transcript"}
        elif logged:
            self.suggested = {"history": "transcript"}

    @property
    def longest_episode(self) -> int:  # type: ignore[override]
        return max(len(episode.steps) for episode in self.episodes)

    def as_tasks(self) -> Dataset:
        """Return a dataset with one row per episode, used to plan rollouts and to recognise a resumed run."""
        return Dataset.from_dict({"demonstration": [_checksum_of(episode) for episode in self.episodes]})

    def keep_usable(self, action_mode: str, notices: Notices) -> None:
        """Drop the episodes that have no step to learn from, since a batch of those would make no update."""
        choosing = action_mode == "choose"

        def is_usable(step: Step) -> bool:
            has_action = match_action(step.action, step.actions) if choosing else step.action
            return bool(has_action) and not has_malformed_call(step)

        unmasked = [[step for step in one.steps if not is_masked(step.decision.message)] for one in self.episodes]
        usable = [sum(map(is_usable, some)) for some in unmasked]
        steps = sum(map(len, unmasked))
        if not steps:
            raise ValueError("Every reply of `demonstrations` is masked, as by `weight: 0`, so none can be learnt.")
        lack = 'no action that is among their `actions`, as "choose" needs' if choosing else "no action"
        if any(has_malformed_call(step) for some in unmasked for step in some):
            lack += ", or have or follow a call whose `arguments` are no JSON object"
        if not any(usable):
            raise ValueError(f"The {steps:,} steps of `demonstrations` have {lack}.")
        skipped = steps - sum(usable)
        if skipped:
            notices.give(
                "skipped", f"{skipped:,} of the demonstrations' {steps:,} steps are skipped: they have {lack}."
            )
        self.episodes = [episode for episode, count in zip(self.episodes, usable, strict=True) if count]

    def trial_episodes(self, player: Player, tasks: Dataset, args: AgentConfig) -> Sequence[Episode]:
        return self.episodes[:_TRIAL_DEMONSTRATIONS]

    def start(self, tasks: Dataset, args: AgentConfig, plan: RunPlan, checkpoint: Path | None) -> None:
        self._plan = plan

    @contextmanager
    def next(self, number: int, player: Player, stopwatch: Stopwatch) -> Iterator[Batch]:
        with player.model_backend() as backend:
            yield Batch([self.episodes[row] for row in self._plan.task_rows(number)], backend, metrics={})


def _do_nothing(situations: Sequence[Situation], seeds: Sequence[int]) -> list[Decision]:
    return [Decision("")] * len(situations)


def _uses_tools(step: Step) -> bool:
    """Whether a step was written for "tool" mode.

    Older rollouts have no messages, so their text decides: in the other modes, a call is one of the listed
    actions or is inside the reply's action tags.
    """
    decision = step.decision
    if decision.chat:
        is_played = decision.message is not None and not decision.is_from_outside
        return bool(is_played or decision.chat.tools or decision.completion_message.get("tool_calls"))
    reply = step.decision.completion.lower()
    return bool(reply and calls_in(step.action, ())) and not step.actions and "<action>" not in reply


def _checksum_of(episode: Episode) -> str:
    return checksum([episode.goal, *(text for step in episode.steps for text in (step.turn.observation, step.action))])
