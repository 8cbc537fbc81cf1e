"""The one way in which episodes are played: for training, evaluation, `Agent` and the command line."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from trl_agents._utils.ranks import joined, on_every_rank, own_share
from trl_agents.policy.protocol import Policy
from trl_agents.policy.settings import ActingSettings
from trl_agents.rollout.drops import check_drops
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
    out_of: int | None = None,
    stopwatch: Stopwatch | None = None,
    interruptible: Callable[[], AbstractContextManager] = nullcontext,
) -> Played:
    """Play the assignments. Each rank takes a share, and all ranks get all the episodes.

    Args:
        policy: A context that gives the policy, or None for the environment's expert.
        at_once: Most episodes that a rank plays side by side.
        overlap: As in `EpisodeLoop`.
        alone: Play all of them in this process, without meeting any other rank.
        out_of: The number of episodes that `max_dropped_rate` is a share of, if these are only a part.
        interruptible: Gives the context in which a signal may break play off.
    """
    limits = settings.max_episode_steps, settings.history_length, at_once, max_dropped_rate
    loop, total = EpisodeLoop(pool, *limits, settings.action_mode, overlap), out_of or len(assignments)

    def play_share() -> Played:
        with policy as acting, interruptible():
            return loop.play(assignments if alone else own_share(assignments), acting, stopwatch, total)

    if alone:
        return play_share()
    shares = on_every_rank(play_share)
    dropped = joined(share.dropped for share in shares)
    on_every_rank(lambda: check_drops(dropped, total, max_dropped_rate))
    return Played(joined(share.episodes for share in shares), dropped)
