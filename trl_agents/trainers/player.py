"""How a trainer plays: each rank takes its share of the episodes, and all ranks get all of them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor, nn

from trl_agents._utils.ranks import joined, on_every_rank, own_share
from trl_agents.episodes import Episode, Query
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.policy.actor import Actor
from trl_agents.policy.backends.vllm import VLLMSampler
from trl_agents.policy.model_policies import ActionScorer
from trl_agents.policy.protocol import Policy
from trl_agents.rollout.drops import check_drops
from trl_agents.rollout.loop import Assignment, EpisodeLoop, Played
from trl_agents.rollout.metrics import episode_metrics
from trl_agents.rollout.pool import Pool
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.trainers.run.stopping import StopSignals
from trl_agents.trainers.run.warning_signs import Warnings
from trl_agents.trainers.trl_seam import GRPOSeam


class Player:
    def __init__(self, trainer: GRPOSeam, actor: Actor, pool: Pool, signals: StopSignals, warnings: Warnings) -> None:
        self._trainer, self._actor, self._signals = trainer, actor, signals
        self._args = args = trainer.args
        limits = args.max_episode_steps, args.history_length, args.episodes_at_once, args.max_dropped_rate
        self._loop = EpisodeLoop(pool, *limits, args.action_mode, args.overlap_environments)
        self._vllm = VLLMSampler(trainer.vllm_generation, actor.chat, args, warnings) if args.use_vllm else None
        self._cache: PrefixCache | None = None

    @contextmanager
    def rollout(
        self, assignments: Sequence[Assignment], stopwatch: Stopwatch
    ) -> Iterator[tuple[list[Episode], dict[str, float]]]:
        """Episodes to train on, and their metrics. The weights stay gathered for whatever is made of them."""
        temperature, vllm = self._args.temperature, self._vllm
        # Loading vLLM gathers and releases the weights by itself, so it has to come first.
        episodes = self._play_with_vllm(vllm, assignments, temperature, stopwatch) if vllm else []
        with self._trainer.gathered_model(), self._keeping_prefixes():
            if vllm:
                with stopwatch("rescoring"):
                    episodes = joined(on_every_rank(lambda: self._rescore(vllm, own_share(episodes))))
            else:
                episodes = self._play_with_model(assignments, temperature, stopwatch)
            yield (
                episodes,
                episode_metrics(episodes, len(assignments)) | (vllm.drift_metrics(episodes) if vllm else {}),
            )

    def evaluate(self, assignments: Sequence[Assignment]) -> list[Episode]:
        if self._vllm:
            return self._play_with_vllm(self._vllm, assignments, self._args.eval_temperature, Stopwatch())
        return self._play_with_model(assignments, self._args.eval_temperature, Stopwatch())

    def play(
        self, assignments: Sequence[Assignment], acting: AbstractContextManager[Policy], stopwatch: Stopwatch
    ) -> list[Episode]:
        """The episodes that were not dropped, in the order of `assignments`."""

        def play_share() -> Played:
            # vLLM is not left in the middle of a call. Its policy looks for a signal between turns.
            with acting as policy, nullcontext() if self._vllm else self._signals.breakable():
                return self._loop.play(own_share(assignments), policy, stopwatch, out_of=len(assignments))

        shares = on_every_rank(play_share)
        dropped = joined(share.dropped for share in shares)
        on_every_rank(lambda: check_drops(dropped, len(assignments), self._args.max_dropped_rate))
        return joined(share.episodes for share in shares)

    def scorer(self, model: nn.Module) -> ActionScorer:
        """Within a `rollout`, it starts from the prefixes of the prompts that were played."""
        return self._actor.scorer(model, self._cache_for(model))

    def close(self) -> None:
        self._loop.pool.close()

    def _cache_for(self, model: nn.Module) -> PrefixCache | None:
        return self._cache or self._actor.new_cache(model)

    @contextmanager
    def _keeping_prefixes(self) -> Iterator[None]:
        with self._trainer.acting_model() as model:
            self._cache = self._actor.new_cache(model)
        try:
            yield
        finally:
            self._cache = None

    def _play_with_model(
        self, assignments: Sequence[Assignment], temperature: float, stopwatch: Stopwatch
    ) -> list[Episode]:
        with self._trainer.acting_model() as model:
            policy = self._actor.policy(model, temperature, self._cache_for(model))
            return self.play(assignments, nullcontext(policy), stopwatch)

    def _play_with_vllm(
        self, vllm: VLLMSampler, assignments: Sequence[Assignment], temperature: float, stopwatch: Stopwatch
    ) -> list[Episode]:
        @contextmanager
        def acting() -> Iterator[Policy]:
            with vllm.sampling(temperature, self._signals.check) as sampler:
                yield self._actor.sampling_with(sampler)

        with vllm.loaded():
            return self.play(assignments, acting(), stopwatch)

    def _rescore(self, vllm: VLLMSampler, episodes: Sequence[Episode]) -> list[Episode]:
        """The old log-probabilities must be the trainer's own, or its ratios would start out away from 1."""
        actor, args = self._actor, self._args
        queries = [
            step.decision.response.query for episode in episodes for step in episode.steps if step.decision.response
        ]
        logps: dict[Query, Tensor] = {}
        with self._trainer.acting_model() as model:
            for batch in actor.packing(args.per_device_train_batch_size).cut(queries):
                scores = actor.score(model, batch, args.temperature, cache=self._cache)
                logps |= {query: result.logps[0].cpu() for query, result in zip(batch, scores, strict=True)}
        return vllm.corrected(episodes, logps)
