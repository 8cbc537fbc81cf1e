"""The one way in which episodes are played: for training, evaluation, `Agent` and the command line."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby

from trl_agents._utils.ranks import joined, on_every_rank, own_share
from trl_agents.policy.protocol import Policy
from trl_agents.policy.settings import ActingSettings
from trl_agents.rollout.drops import Dropped, check_drops
from trl_agents.rollout.judges import Judges
from trl_agents.rollout.loop import Assignment, EpisodeLoop, Played
from trl_agents.rollout.pool import Pool
from trl_agents.rollout.stopwatch import Stopwatch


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
    out_of: int | None = None,
    stopwatch: Stopwatch | None = None,
    interruptible: Callable[[], AbstractContextManager] = nullcontext,
    tick: Callable[[float], object] = bool,
) -> Played:
    """Play the assignments. Each rank takes a share, and all ranks get all the episodes.

    Args:
        policy: A context that gives the policy, or None for the environment's expert.
        at_once: Most episodes that a rank plays side by side.
        overlap: As in `EpisodeLoop`.
        alone: Play all of them in this process, without meeting any other rank.
        judges: They add to the rewards of the finished episodes. Each rank has them judge a share of the groups.
        out_of: The number of episodes that `max_dropped_rate` is a share of, if these are only a part.
        interruptible: Gives the context in which a signal may break play off.
        tick: As in `EpisodeLoop`. A rank's own share stands for all the assignments.
    """
    limits = settings.max_episode_steps, settings.history_length, at_once, max_dropped_rate
    share, total = assignments if alone else own_share(assignments), out_of or len(assignments)
    scale = len(assignments) / max(len(share), 1)
    loop = EpisodeLoop(pool, *limits, settings.action_mode, overlap, settings.history, lambda part: tick(part * scale))

    def play_share() -> Played:
        with policy as acting, interruptible():
            return loop.play(share, acting, stopwatch, total)

    def judge_share() -> Played:
        assert judges is not None
        groups = [list(some) for _, some in groupby(played.episodes, lambda episode: episode.group)]
        with (stopwatch or Stopwatch())("judging"), interruptible():
            return judges(joined(groups if alone else own_share(groups)))

    def on_all_ranks(work: Callable[[], Played], earlier: Sequence[Dropped] = ()) -> Played:
        shares, check = [work()] if alone else on_every_rank(work), (lambda call: call()) if alone else on_every_rank
        dropped = joined([earlier, *(share.dropped for share in shares)])
        check(lambda: check_drops(dropped, total, max_dropped_rate))
        return Played(joined(share.episodes for share in shares), dropped)

    played = on_all_ranks(play_share)
    return on_all_ranks(judge_share, played.dropped) if judges else played
