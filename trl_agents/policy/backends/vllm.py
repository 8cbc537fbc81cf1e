"""Sampling with vLLM, through TRL's `VLLMGeneration`, and making up for the difference from the trained policy."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trl_agents._utils.errors import BrokenMeeting, Interrupted
from trl_agents._utils.ranks import gather
from trl_agents.episodes import Episode, Query, Response, TokenIds
from trl_agents.models.sampling import Sampler
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.model_policies import is_whole_reply
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.warning_signs import Warnings

# The mean gap between the two log-probabilities of a token. Rounding in bf16 explains a few hundredths.
_DRIFT_LIMIT = 0.1
_CLOSING_TAGS = ["</action>", "</Action>", "</ACTION>"]


class VLLMSampler:
    def __init__(self, generation: Any, chat: ChatFormat, args: AgentConfig, warnings: Warnings) -> None:
        self._generation, self._chat, self._args, self._warnings = generation, chat, args, warnings
        generation.generation_kwargs |= {
            # vLLM cannot tell a tag in the middle of a thought from the real one, and reasoning models write such.
            "stop": [] if chat.knows_thinking else _CLOSING_TAGS,
            "include_stop_str_in_output": True,
            "stop_token_ids": sorted(chat.stop_ids),
        }
        # Then each call is a meeting of several ranks, whose episodes do not end at the same turn.
        self._in_step = args.vllm_mode == "server" or args.vllm_tensor_parallel_size > 1
        if not self._caches_prefixes():
            warnings.give(
                "caching", "vLLM runs without prefix caching, so each prompt is computed in full. Turn it on."
            )

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Give vLLM the present weights, and keep it awake: TRL would put it to sleep and reload it at each turn."""
        generation = self._generation
        sleeps = generation.mode == "colocate" and generation.enable_sleep_mode
        generation.sync_weights()
        if sleeps:
            generation.llm.wake_up(tags=["kv_cache"])
            generation.enable_sleep_mode = False
        try:
            yield
        finally:
            if sleeps:
                generation.enable_sleep_mode = True
                generation.llm.sleep(level=2)

    @contextmanager
    def sampling(self, temperature: float, before_each_turn: Callable[[], None]) -> Iterator[Sampler]:
        """On leaving, a rank goes on turning up with no prompts for as long as another has some."""
        self._generation.temperature = temperature

        def sample(prompts: Sequence[TokenIds], seeds: Sequence[int]) -> list[Response]:
            before_each_turn()
            if self._in_step:
                gather(True)
            return self._ask(prompts)

        try:
            yield sample
        except BrokenMeeting:
            raise
        except (Exception, Interrupted):
            self._see_the_others_out()
            raise
        self._see_the_others_out()

    def corrected(self, episodes: Sequence[Episode], own_logps: dict[Query, Tensor]) -> list[Episode]:
        """The episodes with the trainer's log-probabilities as the old ones, and each token's importance weight."""

        def correct(draw: Response | None) -> Response:
            assert draw is not None
            logps = own_logps[draw.query]
            # vLLM has no figure for a token now and then.
            gaps = (logps - torch.tensor(draw.logps)).nan_to_num(0.0)
            weights = tuple(self._weights(gaps).tolist())
            return replace(draw, logps=tuple(logps.tolist()), sampler_gaps=tuple(gaps.tolist()), weights=weights)

        return [
            replace(
                episode,
                steps=tuple(
                    replace(step, decision=replace(step.decision, response=correct(step.decision.response)))
                    for step in episode.steps
                ),
            )
            for episode in episodes
        ]

    def drift_metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        draws = [step.decision.response for episode in episodes for step in episode.steps if step.decision.response]
        gaps = torch.tensor([gap for draw in draws for gap in draw.sampler_gaps]).abs()
        weights = torch.tensor([weight for draw in draws for weight in draw.weights])
        if gaps.mean() > _DRIFT_LIMIT:
            self._warnings.give(
                "drift",
                f"vLLM's log-probabilities differ from the trainer's by {gaps.mean():.2f} a token, so the replies "
                "are not those of the policy that is trained. Check that both have the same model and precision, and "
                "that a server runs with `--logprobs-mode processed_logprobs`.",
            )
        return {
            "sampling/logp_gap/mean": float(gaps.mean()),
            "sampling/logp_gap/max": float(gaps.max()),
            "sampling/importance_weight/mean": float(weights.mean()),
            "sampling/masked_rate": float((weights == 0).float().mean()),
        }

    def _see_the_others_out(self) -> None:
        while self._in_step and any(gather(False)):
            self._ask([])

    def _weights(self, gaps: Tensor) -> Tensor:
        """TRL's four modes."""
        args = self._args
        if not args.vllm_importance_sampling_correction:
            return torch.ones_like(gaps)
        level, _, treatment = args.vllm_importance_sampling_mode.partition("_")
        ratios = (gaps if level == "token" else gaps.sum().expand_as(gaps)).exp()
        bounded = ratios.clamp(args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max)
        return bounded if treatment == "truncate" else ratios.where(bounded == ratios, 0.0)

    def _ask(self, prompts: Sequence[TokenIds]) -> list[Response]:
        try:
            # One reply for each prompt: with more, the server would take the prompts for repeats of each other.
            _, replies, logprobs, *_ = self._generation.generate([list(prompt) for prompt in prompts], None, 1)
        except Exception as error:
            if self._in_step:
                raise BrokenMeeting(f"vLLM failed with {type(error).__name__}: {error}") from error
            raise
        draws = []
        for prompt, reply, tops in zip(prompts, replies, logprobs, strict=True):
            # vLLM stops on exact text, and may be some tokens past it.
            end = next((n for n in range(1, len(reply)) if is_whole_reply(self._chat, reply[:n])), len(reply))
            logps = tuple(math.nan if top[0] is None else top[0] for top in tops[:end])
            draws.append(Response(Query(prompt, (tuple(reply[:end]),)), 0, logps))
        return draws

    def _caches_prefixes(self) -> bool:
        generation = self._generation
        if generation.mode == "colocate":
            return generation.llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
        if not generation.accelerator.is_main_process:
            return True
        return generation.vllm_client.get_server_info()["cache_config"]["enable_prefix_caching"]
