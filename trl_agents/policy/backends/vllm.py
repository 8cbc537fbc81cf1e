"""vLLM as a policy's back end, through TRL's `VLLMGeneration`."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count
from typing import Any, Self

from trl_agents._utils.errors import BrokenMeeting, Interrupted
from trl_agents._utils.hardware import has_accelerator
from trl_agents._utils.ranks import gather
from trl_agents.episodes import Query, Response, TokenIds
from trl_agents.models.sampling import BatchSampler, ReplyLimits, Sampler
from trl_agents.policy.settings import ActingSettings

_REQUEST_NUMBERS = count()


class VLLMBackend:
    """Samples replies. It cannot score the actions of "choose".

    Args:
        generation: TRL's `VLLMGeneration`.
        check_stop: Called between steps, and raises to stop. vLLM must not be left in the middle of a call.
    """

    def __init__(self, generation: Any, check_stop: Callable[[], None] = lambda: None) -> None:
        self.generation, self._check_stop = generation, check_stop
        # Then each call is a meeting of several ranks, whose episodes do not end at the same turn.
        self._ranks_meet = generation.mode == "server" or generation.tensor_parallel_size > 1

    @classmethod
    def start(cls, model: Any, tokenizer: Any, settings: ActingSettings, **options: Any) -> Self:
        """Start vLLM in this process, on the files that `model` was loaded from. `options` go to `VLLMGeneration`."""
        from accelerate import Accelerator
        from trl.generation.vllm_generation import VLLMGeneration

        length = settings.max_prompt_length + settings.max_completion_length
        length = min(length, getattr(model.config.get_text_config(), "max_position_embeddings", length))
        accelerator = Accelerator(cpu=not has_accelerator())
        return cls(VLLMGeneration(model, accelerator, tokenizer, max_model_length=length, **options))

    @contextmanager
    def loaded(self) -> Iterator[Self]:
        """Give vLLM the present weights, and keep it awake: TRL would put it to sleep and reload it at each turn."""
        generation = self.generation
        sleeps = generation.mode == "colocate" and generation.enable_sleep_mode
        generation.sync_weights()
        if sleeps:
            generation.llm.wake_up(tags=["kv_cache"])
            generation.enable_sleep_mode = False
        try:
            yield self
        finally:
            if sleeps:
                generation.enable_sleep_mode = True
                generation.llm.sleep(level=2)

    @contextmanager
    def sampler(self, limits: ReplyLimits) -> Iterator[Sampler]:
        """Where ranks meet, one that has finished goes on turning up with no prompts while another has some."""
        generation = self.generation
        generation.temperature, generation.max_completion_length = limits.temperature, limits.max_tokens
        generation.generation_kwargs |= {
            "stop": list(limits.stop_texts),
            "include_stop_str_in_output": True,
            "stop_token_ids": sorted(limits.stop_ids),
            "top_p": limits.top_p,
            "top_k": limits.top_k,
        }
        if not self._ranks_meet:
            with closing(_EngineSampler(generation, limits, self._check_stop)) as sampler:
                yield sampler
            return

        def sample(prompts: Sequence[TokenIds], seeds: Sequence[int]) -> list[Response]:
            self._check_stop()
            gather(True)
            return self._ask_together(prompts, limits)

        try:
            yield BatchSampler(sample)
        except BrokenMeeting:
            raise
        except (Exception, Interrupted):
            self._see_the_others_out(limits)
            raise
        self._see_the_others_out(limits)

    def caches_prefixes(self) -> bool:
        generation = self.generation
        if generation.mode == "colocate":
            return generation.llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
        if not generation.accelerator.is_main_process:
            return True
        return generation.vllm_client.get_server_info()["cache_config"]["enable_prefix_caching"]

    def _see_the_others_out(self, limits: ReplyLimits) -> None:
        while any(gather(False)):
            self._ask_together([], limits)

    def _ask_together(self, prompts: Sequence[TokenIds], limits: ReplyLimits) -> list[Response]:
        try:
            # One reply for each prompt: with more, the server would take the prompts for repeats of each other.
            _, replies, logprobs, *_ = self.generation.generate([list(prompt) for prompt in prompts], None, 1)
        except Exception as error:
            raise BrokenMeeting(f"vLLM failed with {type(error).__name__}: {error}") from error
        return [
            _response(prompt, reply, [math.nan if top[0] is None else top[0] for top in tops], limits)
            for prompt, reply, tops in zip(prompts, replies, logprobs, strict=True)
        ]


class _EngineSampler:
    """Requests join the running batch of this process's engine as they come, and leave it as they end."""

    def __init__(self, generation: Any, limits: ReplyLimits, check_stop: Callable[[], None]) -> None:
        self._engine, self._options = generation.llm.llm_engine, generation.generation_kwargs
        self._limits, self._check_stop = limits, check_stop
        self._running: dict[str, tuple[Hashable, TokenIds]] = {}

    def add(self, key: Hashable, prompt: TokenIds, seed: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        settings = SamplingParams(
            temperature=self._limits.temperature,
            max_tokens=self._limits.max_tokens,
            logprobs=0,
            seed=seed,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **self._options,
        )
        name = f"agent-{next(_REQUEST_NUMBERS)}"
        self._engine.add_request(name, {"prompt_token_ids": list(prompt)}, settings)
        self._running[name] = key, prompt

    def advance(self) -> dict[Hashable, Response]:
        self._check_stop()
        ended = {}
        for output in self._engine.step():
            if output.finished and output.request_id in self._running:
                (key, prompt), (reply,) = self._running.pop(output.request_id), output.outputs
                logps = [top[token].logprob for token, top in zip(reply.token_ids, reply.logprobs, strict=True)]
                ended[key] = _response(prompt, reply.token_ids, logps, self._limits)
        return ended

    def close(self) -> None:
        if self._running:
            self._engine.abort_request(list(self._running))


def _response(prompt: TokenIds, reply: Sequence[int], logps: Sequence[float], limits: ReplyLimits) -> Response:
    """vLLM stops on exact text, and may be some tokens past the end of the action."""
    end = next((n for n in range(1, len(reply)) if limits.is_complete(reply[:n])), len(reply))
    return Response(Query(prompt, (tuple(reply[:end]),)), 0, tuple(logps[:end]))
