"""Runs an evaluation in batches, and saves each batch as it finishes."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from trl_agents._utils.bars import bar
from trl_agents._utils.checks import check_count
from trl_agents._utils.files import local_path
from trl_agents._utils.fingerprints import source_checksum
from trl_agents._utils.hashing import derive_seed
from trl_agents._utils.ranks import (
    join_launched_ranks,
    joined,
    lock_folder,
    on_every_rank,
    on_first_rank,
    own_share,
    rank_and_count,
)
from trl_agents.envs.mix import Factories, Functions, as_source
from trl_agents.episodes import Episode
from trl_agents.evaluation.judging import (
    RewardFuncs,
    check_success_is_measured,
    judges_for,
    limits_of,
    settings_for,
    source_to_play,
    without_unmeasured_rewards,
)
from trl_agents.evaluation.policies import EvaluatedPolicy, check_expert, policy_to_evaluate
from trl_agents.evaluation.prompting import looking_back, note_in, with_note
from trl_agents.evaluation.results import Evaluation, episode_files, note_crashes
from trl_agents.evaluation.setups import begin, describe_setup, note_values, values_in_play
from trl_agents.evaluation.tasks import Tasks, name_tasks
from trl_agents.policy.backends.endpoint import Endpoint
from trl_agents.rollout.drops import MAX_DROPPED_RATE, Dropped, check_drops
from trl_agents.rollout.loop import Assignment, Played, evaluation_assignments, ignore_progress
from trl_agents.rollout.play import play
from trl_agents.rollout.worker_pool import make_pool
from trl_agents.storage.format import EPISODE_FOLDER, write_episodes

if TYPE_CHECKING:
    from trl_agents.agent import Agent

logger = logging.getLogger(__name__)

_REFLEXION_ATTEMPTS = 3


@dataclass(frozen=True)
class _Attempt:
    episode: Episode
    # Reflexion's note, if another attempt followed.
    note: str | None = None


def evaluate(
    policy: "str | Path | Agent | Endpoint",
    environment_factory: Factories | None,
    tasks: Iterable[Mapping[str, Any]],
    output_dir: str | Path,
    *,
    tools: Sequence[Callable] = (),
    reward_funcs: RewardFuncs = None,
    reward_processing_classes: Any = None,
    reward_weights: Sequence[float] | None = None,
    success_reward: float | None = None,
    seeds: Iterable[int] | None = None,
    labels: Mapping[str, Any] | None = None,
    prompting: str = "default",
    attempts: int | None = None,
    batch_size: int = 64,
    environment_workers: int | None = None,
    environment_timeout: float | None = None,
    **settings: Any,
) -> Evaluation:
    """Play each task exactly once for each seed, on all the ranks that a launcher has started, and save the results.

    Called again with the same arguments, it plays only what is missing, and the episodes that crashed.

    Args:
        policy: A model, adapter or checkpoint by its name or path, an `Agent`, an `Endpoint`, "random" or "expert".
        environment_factory: As for the trainers, or a list of tools, or None for one reply to each `prompt`.
        tasks: A Dataset or a list of task rows.
        output_dir: The folder for the results and the episodes.
        tools: As for the trainers.
        reward_funcs, reward_processing_classes, reward_weights, success_reward: As for the trainers. Given the
            functions that a model was trained with, the last two default to its saved ones.
        seeds: The random seeds. The default is the model's training seed, which reproduces the trainer's `evaluate`,
            or else 42.
        labels: Extra values that identify this evaluation, such as its split. They are saved and shown.
        prompting: "default" is the trainers' prompt. The baselines are "plain", "react" and "reflexion".
        attempts: The maximum number of attempts at a task with "reflexion". It defaults to 3.
        batch_size: The number of episodes that each rank plays concurrently. Results are saved after each batch.
        environment_workers, environment_timeout: As in the trainers' configs.
        settings: Any setting of `Agent.from_pretrained`, such as `eval_temperature`, `max_episode_steps`,
            `prompt_builder`, `use_vllm` or `model_init_kwargs`.

    Returns:
        The evaluation, with each task's result and the intervals.
    """
    source = as_source((tools or None) if environment_factory is None else environment_factory)
    further_tools = () if environment_factory is None else Functions(tools).tools
    rows = list(tasks)
    folder = local_path(output_dir)
    names = name_tasks(rows)
    check_count("batch_size", batch_size)
    if attempts is not None and prompting != "reflexion":
        raise ValueError('`attempts` is set, but only `prompting="reflexion"` tries a task again.')
    if attempts is None:
        attempts = _REFLEXION_ATTEMPTS if prompting == "reflexion" else 1
    check_count("attempts", attempts)
    seeds = None if seeds is None else _checked_seeds(seeds)

    join_launched_ranks()
    given = settings_for(source, policy, prompting, settings)
    evaluated = policy_to_evaluate(policy, prompting, given, limits_of(source, rows, reward_funcs), batch_size)
    judges = judges_for(evaluated, reward_funcs, reward_processing_classes, reward_weights, success_reward)
    check_success_is_measured(evaluated.trained_with, reward_funcs, judges)
    pool = make_pool(
        source_to_play(source, evaluated, judges, rows, further_tools), environment_workers, environment_timeout
    )
    facts = {"seeds": seeds or [evaluated.seed], "attempts": attempts, "labels": dict(labels or {})}
    facts["further_tools"] = source_checksum(further_tools) if further_tools else None
    total = len(rows) * len(seeds or [evaluated.seed])

    def play_part(assignments: Sequence[Assignment], on_progress: Callable[[int], object]) -> Played:
        played = play(
            evaluated.acting(),
            pool,
            assignments,
            evaluated.settings,
            at_once=batch_size,
            max_dropped_rate=1.0,
            judges=judges,
            infer_failures=False,
            total_episodes=total,
            on_progress=on_progress,
        )
        return Played(without_unmeasured_rewards(played.episodes, source, judges), played.dropped)

    with lock_folder(folder), closing(pool):
        earlier = on_first_rank(lambda: begin(folder, describe_setup(facts, evaluated, source, judges, rows), source))
        try:
            _play_what_is_missing(earlier, rows, names, evaluated, play_part, batch_size)
        finally:
            if rank_and_count()[0] == 0:
                note_values(folder, values_in_play(evaluated, source, judges))
        return on_first_rank(lambda: _finish(folder))


def _play_what_is_missing(
    earlier: Evaluation,
    rows: Tasks,
    names: Sequence[str],
    evaluated: EvaluatedPolicy,
    play_part: Callable[..., Played],
    batch_size: int,
) -> None:
    folder = earlier.folder
    seeds = earlier.setup["seeds"]
    attempts = earlier.setup["attempts"]
    done = {(result.task_id, result.seed) for result in earlier.results}
    by_seed = [evaluation_assignments(rows, 1, seed) for seed in seeds]
    waiting = [
        replace(assignment, task_id=name, index=place * attempts)
        for name, *of_task in zip(names, *by_seed, strict=True)
        for place, assignment in enumerate(of_task)
        if (name, seeds[place]) not in done
    ]
    rank, ranks = rank_and_count()
    size = batch_size * ranks
    total = len(rows) * len(seeds)
    dropped: list[Dropped] = []

    if done and rank == 0:
        logger.warning(f"{len(done)} of {total} episodes are in {folder} already, and are not played again.")
    with bar("evaluation", total, "episodes", initial=len(done)) as progress:
        # With retries the number of episodes is not known in advance, so progress is counted per batch.
        on_progress = progress.update if attempts == 1 else ignore_progress
        for start in range(0, len(waiting), size):
            part = waiting[start : start + size]
            played, lost = _play_attempts(part, evaluated, partial(play_part, on_progress=on_progress), attempts)
            if played and evaluated.is_expert and not (done or start):
                check_expert([one.episode for one in played])
            if played:
                on_first_rank(partial(_save, folder, played, rows, seeds, attempts))
            if lost:
                crashes = [(one.task_id, _task_type(rows[one.group]), seeds[one.index // attempts]) for one in lost]
                on_first_rank(partial(note_crashes, folder, crashes))
            dropped += lost
            check_drops(dropped, total, MAX_DROPPED_RATE)
            progress.update(len(done) + start + len(part) - progress.n)


def _play_attempts(
    assignments: Sequence[Assignment], evaluated: EvaluatedPolicy, play_part: Callable[..., Played], attempts: int
) -> tuple[list[_Attempt], list[Dropped]]:
    """Play up to `attempts` attempts at each task. If one crashes, none is kept, so a rerun starts the task again."""
    kept: list[_Attempt] = []
    dropped: list[Dropped] = []
    for attempt in range(1, attempts + 1):
        played = play_part(assignments)
        dropped += played.dropped
        failed = [episode for episode in played.episodes if not episode.success and attempt < attempts]
        given: dict[Any, Assignment] = {(one.group, one.index): one for one in assignments}
        retried = [given[episode.group, episode.index] for episode in failed]
        notes = joined(on_every_rank(partial(_write_notes, evaluated, own_share(failed), own_share(retried))))
        kept += [_Attempt(episode) for episode in played.episodes if episode.success or attempt == attempts]
        kept += map(_Attempt, failed, notes)
        assignments = [
            replace(one, index=one.index + 1, seed=derive_seed(one.seed, "again"), advice=with_note(one.advice, note))
            for one, note in zip(retried, notes, strict=True)
        ]
        if not assignments:
            break
    lost = {(drop.group, drop.index // attempts) for drop in dropped}
    return [one for one in kept if (one.episode.group, int(one.episode.index) // attempts) not in lost], dropped


def _write_notes(
    evaluated: EvaluatedPolicy, failed: Sequence[Episode], assignments: Sequence[Assignment]
) -> list[str]:
    if not failed:
        return []
    with evaluated.reflecting() as write:
        replies = write(list(map(looking_back, failed)), [derive_seed(one.seed, "note") for one in assignments])
    return [note_in(reply.completion) for reply in replies]


def _save(folder: Path, played: Sequence[_Attempt], tasks: Tasks, seeds: Sequence[int], attempts: int) -> None:
    played = sorted(played, key=lambda one: (one.episode.group, one.episode.index))
    by_step = [(int(one.episode.group), int(one.episode.index), one.note) for one in played for _ in one.episode.steps]
    columns = {
        "task_type": pa.array([_task_type(tasks[group]) for group, _, _ in by_step], pa.string()),
        "seed": pa.array([seeds[index // attempts] for _, index, _ in by_step], pa.int64()),
        "attempt": pa.array([index % attempts for _, index, _ in by_step], pa.int64()),
        "reflection": pa.array([note for _, _, note in by_step], pa.string()),
    }
    number = max((int(path.stem.removeprefix("part-")) + 1 for path in episode_files(folder)), default=0)
    write_episodes(folder / EPISODE_FOLDER / f"part-{number:06d}.parquet", 0, [one.episode for one in played], columns)


def _task_type(task: Mapping[str, Any]) -> str | None:
    return None if task.get("task_type") is None else str(task["task_type"])


def _finish(folder: Path) -> Evaluation:
    evaluation = Evaluation.load(folder)
    evaluation.save_summary()
    return evaluation


def _checked_seeds(seeds: Iterable[int]) -> list[int]:
    listed = list(seeds) if isinstance(seeds, Iterable) else []
    for seed in listed:
        check_count("seeds", seed, least=0)
    if not listed or len(set(listed)) < len(listed) or max(listed) >= 2**63:
        raise ValueError(f"`seeds` is {seeds!r}. List one or more whole numbers below 2**63, each once.")
    return list(map(int, listed))
