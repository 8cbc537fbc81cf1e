"""The single entry point for playing episodes, used by training, evaluation, `Agent` and the command line."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import filterfalse, groupby
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from trl_agents._utils.ranks import joined, on_every_rank, own_share
from trl_agents.envs.mix import environment_of
from trl_agents.episodes import Episode
from trl_agents.policy.protocol import Policy
from trl_agents.policy.settings import ActingSettings
from trl_agents.rollout.drops import Dropped, check_drops
from trl_agents.rollout.harness.loop import HarnessLoop
from trl_agents.rollout.harness.pool import HarnessPool
from trl_agents.rollout.judges import Judges
from trl_agents.rollout.loop import Assignment, EpisodeLoop, Played, ignore_progress
from trl_agents.rollout.pool import Pool
from trl_agents.rollout.reward_arguments import columns_of
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.rollout.successes import SuccessEvidence

Result = TypeVar("Result")
# A pool lasts as long as its trainer, so one win is remembered for the whole run.
_EVIDENCE: WeakKeyDictionary[Pool, SuccessEvidence] = WeakKeyDictionary()


def play(
    policy: AbstractContextManager[Policy | None],
    pool: Pool,
    assignments: Sequence[Assignment],
    settings: ActingSettings,
    *,
    at_once: int = 128,
    max_dropped_rate: float = 0.0,
    overlap: bool | None = None,
    alone: bool = False,
    judges: Judges | None = None,
    infer_failures: bool = True,
    total_episodes: int | None = None,
    stopwatch: Stopwatch | None = None,
    interruptible: Callable[[], AbstractContextManager] = nullcontext,
    on_progress: Callable[[int], object] = ignore_progress,
) -> Played:
    """Play the assignments. Each rank takes a share, and all ranks get all the episodes.

    Args:
        policy: A context manager that yields the policy, or None for the environment's expert.
        at_once: The maximum number of episodes that a rank plays concurrently.
        overlap: As in `EpisodeLoop`.
        alone: Play all assignments in this process, without any collective operation.
        judges: The reward functions. Each rank scores a share of the groups, but a function that takes `environments`
            scores the episodes that its own rank played.
        infer_failures: Apply `SuccessEvidence` to episodes whose environment did not report success. An evaluation
            does that itself, over all of its batches.
        total_episodes: The number of episodes that `max_dropped_rate` is a share of, if these are only a part.
        interruptible: Returns the context in which a signal may interrupt play.
        on_progress: A progress callback that gets the number of ended episodes. Each rank multiplies its count by
            the number of ranks.
    """
    share = assignments if alone else own_share(assignments)
    total = total_episodes or len(assignments)
    ranks = len(assignments) // max(len(share), 1)
    loop = EpisodeLoop(
        pool,
        max_episode_steps=settings.max_episode_steps,
        history_length=settings.history_length,
        max_environments=at_once,
        max_dropped_rate=max_dropped_rate,
        action_mode=settings.action_mode,
        overlap=overlap,
        history=settings.history,
        retry_malformed=settings.retry_malformed,
        on_progress=lambda count: on_progress(count * ranks),
    )

    def is_stepped(assignment: Assignment) -> bool:
        return not (isinstance(pool, HarnessPool) and pool.has_agent_for(assignment.task))

    def play_some(some: Sequence[Assignment], acting: Policy | None) -> Played:
        played = loop.play(list(filter(is_stepped, some)), acting, stopwatch, total)
        of_agents = list(filterfalse(is_stepped, some))
        if not of_agents:
            return played
        if acting is None:
            raise ValueError("A Harness has no expert. Have a model or an `Endpoint` answer its agent.")
        assert isinstance(pool, HarnessPool)
        agents = HarnessLoop(pool.route, settings.max_episode_steps, at_once, max_dropped_rate, loop.on_progress)
        more = agents.play(of_agents, acting, stopwatch or Stopwatch(), total)
        places: dict[Any, int] = {(one.group, one.index): place for place, one in enumerate(some)}
        episodes = sorted([*played.episodes, *more.episodes], key=lambda one: places[one.group, one.index])
        return Played(episodes, played.dropped + more.dropped)

    def on_all_ranks(work: Callable[[], Result]) -> list[Result]:
        return [work()] if alone else on_every_rank(work)

    def gathered(work: Callable[[], Played], earlier: Sequence[Dropped] = ()) -> Played:
        shares = on_all_ranks(work)
        dropped = joined([earlier, *(share.dropped for share in shares)])
        on_all_ranks(lambda: check_drops(dropped, total, max_dropped_rate))
        return Played(joined(share.episodes for share in shares), dropped)

    def judged(episodes: Sequence[Episode], names: Sequence[str], environments: Sequence[Any] | None = None) -> Played:
        assert judges is not None
        with (stopwatch or Stopwatch())("judging"), interruptible():
            return judges.score(episodes, names, environments)

    def judged_in_place(wave: Sequence[Assignment], played: Played) -> Played:
        slots: dict[Any, int] = {(one.group, one.index): slot for slot, one in enumerate(filter(is_stepped, wave))}
        own_slots = [slots.get((one.group, one.index)) for one in played.episodes]
        environments = pool.instances([slot for slot in own_slots if slot is not None])
        if environments is not None:
            # An outside agent has no environment.
            instances = iter(environments)
            environments = [None if slot is None else next(instances) for slot in own_slots]
        scored = judged(played.episodes, in_place, environments)
        return Played(scored.episodes, played.dropped + scored.dropped)

    def play_share() -> Played:
        if not in_place:
            with policy as acting, interruptible():
                return play_some(share, acting)
        # An environment is scored before the next wave resets it. The last wave is scored after leaving the policy's
        # context, since other ranks may be waiting for this one there.
        waves = [share[start : start + at_once] for start in range(0, max(len(share), 1), at_once)]
        parts = []
        with policy as acting:
            for wave in waves:
                with interruptible():
                    played = play_some(wave, acting)
                if wave is not waves[-1]:
                    parts.append(judged_in_place(wave, played))
        parts.append(judged_in_place(waves[-1], played))
        return Played(joined(part.episodes for part in parts), joined(part.dropped for part in parts))

    def judge_share() -> Played:
        assert judges is not None
        groups = [list(some) for _, some in groupby(episodes, lambda episode: episode.group)]
        names = [name for name in judges.names if name not in in_place]
        return judged(joined(groups if alone else own_share(groups)), names)

    in_place = judges.reading_environments(columns_of(one.task for one in assignments)) if judges else []
    played = gathered(play_share)
    episodes = played.episodes
    if infer_failures:
        evidence = _EVIDENCE.setdefault(pool, SuccessEvidence())
        episodes = _with_failures(episodes, evidence, is_judged=judges is not None)
    if judges is None:
        return Played(episodes, played.dropped)
    scored = gathered(judge_share, played.dropped)
    return Played(judges.conclude(scored.episodes), scored.dropped)


def _with_failures(episodes: Sequence[Episode], evidence: SuccessEvidence, is_judged: bool) -> list[Episode]:
    for episode in episodes:
        is_rewarded = is_judged or not episode.reward_known or any(step.reward for step in episode.steps)
        evidence.note(environment_of(episode.task), episode.success, is_rewarded)
    settled = []
    for episode in episodes:
        has_failed = episode.success is None and evidence.silence_is_failure(environment_of(episode.task))
        settled.append(episode.with_success(False) if has_failed else episode)
    return settled
