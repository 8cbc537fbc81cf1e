"""A run in its output folder: where training starts, and what is written during it."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset

from trl_agents._utils.files import write_text
from trl_agents._utils.hashing import task_key
from trl_agents._utils.notices import Notices
from trl_agents._utils.ranks import on_first_rank
from trl_agents.objectives.base import Objective, RolloutData
from trl_agents.policy.origin import Origin, read_trained_tasks
from trl_agents.policy.settings import AGENT_FILE, read_agent_file, write_agent_file
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.storage.format import TRAINED_TASKS_FILE, rollout_path, write_episodes
from trl_agents.storage.progress import PROGRESS_FILE, ProgressLog, read_progress
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run import files, restarts, warning_signs
from trl_agents.trainers.run.files import Position, on_saving_ranks
from trl_agents.trainers.run.plan import RunPlan
from trl_agents.trainers.run.progress import RolloutProgress
from trl_agents.trainers.run.record import RunRecord
from trl_agents.trainers.sources import Batch, EpisodeSource

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """The checkpoint that training starts from, if any, and its position in the run.

    Attributes:
        is_newest: Whether it was requested as the folder's newest checkpoint, and not by its path.
    """

    checkpoint: Path | None = None
    position: Position = Position()
    is_newest: bool = False


class Run:
    """Keeps the run's folder in step with its progress.

    Attributes:
        has_ended: Whether the last call of `train` finished normally.
    """

    def __init__(
        self,
        args: AgentConfig,
        record: RunRecord,
        progress: RolloutProgress,
        *,
        source: EpisodeSource,
        objectives: Sequence[Objective],
        origin: Origin,
        notices: Notices,
    ) -> None:
        self._args = args
        self.record = record
        self._progress = progress
        self._source = source
        self._objectives = objectives
        self._notices = notices
        self.has_ended = False
        self._only_loads = False
        self._first_length: restarts.Length | None = None
        self._log: ProgressLog | None = None
        self._evaluations_before_training: list[tuple[Mapping[str, float], str]] = []
        # None once a checkpoint without such a list has been resumed, since ours would then be incomplete.
        self._trained_tasks: set[str] | None = set(origin.trained_tasks)
        progress.plan = self._plan()

    @property
    def folder(self) -> Path:
        return Path(self._args.output_dir)

    def find_start(self, resume: str | Path | bool | None) -> Start:
        """Return where the run starts, or raise if it cannot. Unset settings take the checkpoint's values."""
        checkpoint = on_first_rank(lambda: files.starting_checkpoint(self.folder, resume))
        if checkpoint is None:
            if files.wants_to_resume(resume):
                self._notices.give(f"{self.folder} has no checkpoint, so the run starts from the beginning.")
            return Start()
        saved = read_agent_file(checkpoint / AGENT_FILE)
        self.record.adopt_checkpoint(saved)
        changes = self.record.changes_since(checkpoint, saved)
        if changes:
            self._notices.give(f"The run goes on from {checkpoint}, but {'; '.join(changes)}.")
        return Start(checkpoint, files.read_position(checkpoint), files.wants_the_newest(resume))

    def extend_if_over(self, steps: int) -> None:
        """Extend a run that has reached its end by its original length."""
        assert self._first_length is not None
        plan = self._plan()
        position = self._progress.position(steps)
        if restarts.is_over(plan, position):
            self._notices.give(restarts.lengthen(self._args, self._first_length, position, plan.rollouts))

    def begin(self, start: Start, model: Any, eval_dataset: Dataset | Mapping[str, Dataset] | None) -> None:
        """Bring every part, and the folder, to the state in which training starts."""
        checkpoint = start.checkpoint
        plan = self._plan()
        self.has_ended = False
        self._first_length = self._first_length or restarts.Length(
            plan.rollouts, self._args.max_steps, self._args.max_minutes
        )
        self._progress.plan = plan
        self._progress.restart(start.position, self._args.max_minutes)
        self._source.start(self.record.tasks, self._args, plan, checkpoint)
        for objective in self._objectives:
            objective.start(model, checkpoint)
        if checkpoint:
            path = checkpoint / TRAINED_TASKS_FILE
            self._trained_tasks = set(read_trained_tasks(path)) if path.exists() else None

        # Where only the best checkpoint was kept, the run may have gone further than that.
        finished = on_first_rank(lambda: restarts.finished_at(self.folder)) if start.is_newest else None
        end = finished or start.position
        is_over = restarts.is_over(plan, end) or restarts.is_over(plan, start.position)
        self._only_loads = checkpoint is not None and is_over
        keeps_its_end = self._only_loads and end.steps > start.position.steps
        description = self.record.description(eval_dataset)
        rollouts = end.rollouts if keeps_its_end else start.position.rollouts
        self._log = on_first_rank(lambda: self._open_log(description, checkpoint, rollouts))
        if not keeps_its_end:
            on_saving_ranks(self._args, restarts.unmark_finished, self.folder)
            on_saving_ranks(self._args, files.rewind, self.folder, start.position)
            on_saving_ranks(self._args, self._log.save if checkpoint else self._log.remove, self.folder)
        warning_signs.warn_about_setup(self._notices, model, self._args, plan.most_steps)
        if self._only_loads:
            logger.warning(
                f"The run has had {end.rollouts} rollouts and {end.steps} steps, which is the whole run, so "
                f"{checkpoint} is only loaded. Raise `max_rollouts`, `max_steps` or `max_minutes` to train on."
            )
            plan.most_steps = start.position.steps

    def add_rollout(self, number: int, batch: Batch, data: RolloutData, stopwatch: Stopwatch) -> None:
        """Record the tasks as trained on, and save the episodes if the policy played them."""
        if self._trained_tasks is not None:
            self._trained_tasks.update(task_key(episode.task) for episode in batch.episodes if episode.task)
        if not batch.metrics:
            return
        self._add_line(number + 1, batch.metrics)
        if self._args.save_rollouts:
            path = rollout_path(self.folder, number)
            with stopwatch("saving"):
                on_first_rank(lambda: write_episodes(path, number, batch.episodes, data.columns, data.credit_settings))

    def add_evaluation(self, metrics: Mapping[str, float], name: str) -> None:
        if self._log is None:
            # Write nothing yet, since the folder may turn out to belong to another run.
            self._evaluations_before_training.append((metrics, name))
        elif self.folder.is_dir():
            self._add_line(self._progress.rollouts, metrics, name)

    def end(self, state: Any, model: Any, agent_file: Mapping[str, Any]) -> None:
        """Finish the run, and attach its origin to the model for any later trainer."""
        if state.best_model_checkpoint and not self._only_loads:
            on_saving_ranks(
                self._args, restarts.mark_finished, self.folder, self._progress.position(state.global_step)
            )
        self._notices.conclude(self._progress.rollouts)
        Origin(agent_file, frozenset(self._trained_tasks or ())).attach_to(model)
        self.has_ended = True

    def save_state(self, checkpoint: Path) -> None:
        """Write what resuming needs beside `Trainer`'s own files."""
        assert self._log is not None
        self._log.save(checkpoint)
        self._source.save(checkpoint, self._progress.rollouts)
        for objective in self._objectives:
            objective.save(checkpoint)

    def save_with_model(self, folder: Path, agent_file: Mapping[str, Any]) -> None:
        write_agent_file(folder, agent_file)
        if self._trained_tasks is None:
            (folder / TRAINED_TASKS_FILE).unlink(missing_ok=True)
        else:
            write_text(folder / TRAINED_TASKS_FILE, json.dumps(sorted(self._trained_tasks)))

    def _plan(self) -> RunPlan:
        return RunPlan(self._args, len(self.record.tasks), self._source.longest_episode)

    def _open_log(self, description: Mapping[str, Any], checkpoint: Path | None, rollouts: int) -> ProgressLog:
        if checkpoint is None:
            log = ProgressLog(description)
            for metrics, name in self._evaluations_before_training:
                log.add(0, metrics, name)
            return log
        # The folder's own file also has the evaluations that followed its last checkpoint.
        is_ours = checkpoint.resolve().parent == self.folder.resolve()
        with suppress(FileNotFoundError, ValueError):
            if is_ours and _last_rollout(read_progress(self.folder / PROGRESS_FILE)[1]) == rollouts:
                return ProgressLog(description, self.folder)
        return ProgressLog(description, checkpoint)

    def _add_line(self, rollouts: int, metrics: Mapping[str, float], evaluation: str | None = None) -> None:
        assert self._log is not None
        self._log.add(rollouts, metrics, evaluation)
        on_saving_ranks(self._args, self._log.append_last, self.folder)


def _last_rollout(lines: Iterable[Mapping[str, Any]]) -> int:
    return max((line["rollouts"] for line in lines), default=0)
