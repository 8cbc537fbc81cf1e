"""vLLM as a policy's back end, through TRL's `VLLMGeneration`."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Self

import torch

from trl_agents._utils.errors import CollectiveError, Interrupted
from trl_agents._utils.hardware import has_accelerator
from trl_agents._utils.images import to_pil
from trl_agents._utils.ranks import gather, on_first_rank
from trl_agents.episodes import Query, Response, TokenIds, image_tokens, plain_ids
from trl_agents.models.sampling import BatchSampler, EndTest, ReplyLimits, Sampler
from trl_agents.models.vision import vision_for_images
from trl_agents.policy.settings import ActingSettings

_REQUEST_NUMBERS = count()
_MIXED_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}


class VLLMBackend:
    """Samples replies with vLLM. It cannot score the actions of "choose".

    With a server or tensor parallelism, a reply stops at its first `</action>`, even inside the reasoning. If the chat
    template knows `<think>`, vLLM instead writes to the end of the turn, and the reply is cut afterwards.

    Args:
        generation: TRL's `VLLMGeneration`.
        check_stop: Called between steps, and raises to stop. vLLM must not be left in the middle of a call.
        autocast: "bfloat16" or "float16" if the policy computes in mixed precision. By default, the accelerator's.
    """

    def __init__(
        self, generation: Any, check_stop: Callable[[], None] = lambda: None, autocast: str | None = None
    ) -> None:
        from trl_agents.policy.backends.vllm_weights import weights_for_vllm

        self.generation = generation
        self._check_stop = check_stop
        # Generation is then collective, and the ranks' episodes do not end at the same turn.
        self._is_collective = generation.mode == "server" or generation.tensor_parallel_size > 1
        accelerator = generation.accelerator
        if autocast is None and accelerator.native_amp:
            autocast = _MIXED_PRECISIONS.get(accelerator.mixed_precision)
        # `sync_weights` sends these weights. TRL's own iterator rounds to nearest, which loses small updates.
        generation._iter_named_params = partial(
            weights_for_vllm,
            generation.model,
            accelerator,
            dtype=self._dtype(),
            autocast=getattr(torch, autocast) if autocast else None,
        )

    @classmethod
    def start(
        cls, model: Any, processing_class: Any, settings: ActingSettings, autocast: str | None = None, **options: Any
    ) -> Self:
        """Start vLLM in this process, and give it the weights of `model`. `options` go to `VLLMGeneration`."""
        from accelerate import Accelerator
        from trl.generation.vllm_generation import VLLMGeneration

        length = settings.max_prompt_length + settings.max_completion_length
        length = min(length, getattr(model.config.get_text_config(), "max_position_embeddings", length))
        accelerator = Accelerator(cpu=not has_accelerator())
        generation = VLLMGeneration(model, accelerator, processing_class, max_model_length=length, **options)
        backend = cls(generation, autocast=autocast)
        generation.sync_weights()
        return backend

    @contextmanager
    def loaded(self) -> Iterator[Self]:
        """Sync the weights to vLLM and keep it awake. TRL would put it to sleep and reload it at each turn."""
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
        """Yield a sampler. If generation is collective, finished ranks send empty batches until all have finished."""
        generation = self.generation
        generation.generation_kwargs |= {
            "stop_token_ids": sorted(limits.stop_ids),
            "top_p": limits.top_p,
            "top_k": limits.top_k,
        }
        if not self._is_collective:
            with closing(_EngineSampler(generation, limits, self._check_stop)) as sampler:
                yield sampler
            return

        generation.temperature = limits.temperature
        generation.max_completion_length = limits.max_tokens
        generation.generation_kwargs |= {"stop": list(limits.stop_texts), "include_stop_str_in_output": True}

        def sample(prompts: Sequence[TokenIds], seeds: Sequence[int]) -> list[Response]:
            self._check_stop()
            gather(True)
            return self._generate_collectively(prompts, limits)

        try:
            yield BatchSampler(sample)
        except CollectiveError:
            raise
        except (Exception, Interrupted):
            self._wait_for_other_ranks(limits)
            raise
        self._wait_for_other_ranks(limits)

    def caches_prefixes(self) -> bool:
        generation = self.generation
        if generation.mode == "colocate":
            return generation.llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
        if not generation.accelerator.is_main_process:
            return True
        return generation.vllm_client.get_server_info()["cache_config"]["enable_prefix_caching"]

    def _dtype(self) -> torch.dtype:
        """Return the dtype of vLLM's weights. vLLM serves a float32 model in half precision."""
        generation = self.generation
        if generation.mode == "colocate":
            return generation.llm.llm_engine.vllm_config.model_config.dtype
        config = on_first_rank(lambda: generation.vllm_client.get_server_info()["model_config"])
        name = str(config.get("dtype", generation.model.dtype))
        return getattr(torch, name.removeprefix("torch."))

    def _wait_for_other_ranks(self, limits: ReplyLimits) -> None:
        while any(gather(False)):
            self._generate_collectively([], limits)

    def _generate_collectively(self, prompts: Sequence[TokenIds], limits: ReplyLimits) -> list[Response]:
        inputs = [_inputs(self.generation, prompt) for prompt in prompts]
        images = [pixels or None for _, pixels in inputs]
        try:
            # One reply for each prompt: with more, the server would take the prompts for repeats of each other.
            read, replies, logprobs, *_ = self.generation.generate(
                [ids for ids, _ in inputs], images if any(images) else None, 1
            )
            for prompt, ids in zip(prompts, read, strict=True):
                _check_expansion(prompt, ids)
        except Exception as error:
            raise CollectiveError(f"vLLM failed with {type(error).__name__}: {error}") from error
        return [
            _response(prompt, reply, [math.nan if top[0] is None else top[0] for top in tops], limits)
            for prompt, reply, tops in zip(prompts, replies, logprobs, strict=True)
        ]


@dataclass
class _Request:
    """A running request. `checked` counts the reply tokens that are known not to end the reply."""

    key: Hashable
    prompt: TokenIds
    is_complete: EndTest
    checked: int = 0


class _EngineSampler:
    """Samples from this process's engine with continuous batching.

    The end of an action is found here, from the token ids. With stop strings, vLLM would detokenize every token.
    """

    # `advance` spends much of its time waiting for the device, and another thread can use that time.
    waits_for_device = True

    def __init__(self, generation: Any, limits: ReplyLimits, check_stop: Callable[[], None]) -> None:
        self._generation = generation
        self._engine = generation.llm.llm_engine
        self._options = generation.generation_kwargs
        self._limits = limits
        self._check_stop = check_stop
        self._running: dict[str, _Request] = {}

    def add(self, key: Hashable, prompt: TokenIds, seed: int, ends: EndTest | None = None) -> None:
        from vllm.sampling_params import SamplingParams

        settings = SamplingParams(
            temperature=self._limits.temperature,
            max_tokens=self._limits.max_tokens,
            logprobs=0,
            seed=seed,
            detokenize=False,
            **self._options,
        )
        name = f"agent-{next(_REQUEST_NUMBERS)}"
        ids, images = _inputs(self._generation, prompt)
        further = {"multi_modal_data": {"image": images}} if images else {}
        self._engine.add_request(name, {"prompt_token_ids": ids, **further}, settings)
        self._running[name] = _Request(key, prompt, self._limits.end_test(ends))

    def advance(self) -> dict[Hashable, Response]:
        self._check_stop()
        ended: dict[Hashable, Response] = {}
        unfinished = []
        for output in self._engine.step() if self._running else ():
            request = self._running[output.request_id]
            reply = output.outputs[0]
            end = self._find_end(request, reply.token_ids)
            if end is None and not output.finished:
                continue
            if image_tokens(request.prompt):
                _check_expansion(request.prompt, output.prompt_token_ids)
            tokens = tuple(reply.token_ids[:end])
            logps = tuple(top[token].logprob for token, top in zip(tokens, reply.logprobs, strict=False))
            ended[request.key] = Response(Query(request.prompt, (tokens,)), 0, logps)
            del self._running[output.request_id]
            if not output.finished:
                unfinished.append(output.request_id)
        if unfinished:
            self._engine.abort_request(unfinished)
        return ended

    def close(self) -> None:
        if self._running:
            self._engine.abort_request(list(self._running))

    def _find_end(self, request: _Request, tokens: Sequence[int]) -> int | None:
        """Return the reply's length if a new token completes it, or else None."""
        while request.checked < len(tokens):
            request.checked += 1
            if request.is_complete(tokens[: request.checked]):
                return request.checked
        return None


def _inputs(generation: Any, prompt: TokenIds) -> tuple[list[int], list[Any]]:
    """Return a prompt's ids and images. vLLM expands image tokens itself, but TRL's server client does not."""
    images = [to_pil(token.image) for token in image_tokens(prompt)]
    if not images:
        return list(prompt), []
    if generation.mode == "server":
        return plain_ids(prompt), images
    return vision_for_images(generation.model).processing.unexpanded(prompt), images


def _check_expansion(prompt: TokenIds, read: Sequence[int]) -> None:
    images = image_tokens(prompt)
    if not images:
        return
    ours = sum(token.count for token in images)
    theirs = list(read).count(images[0].placeholder)
    if theirs != ours:
        raise ValueError(
            f"vLLM gives a prompt's images {theirs:,} tokens, and the trainer's processor {ours:,}. vLLM reads its "
            "processor from the model's folder, so save yours there with the model, and train from that folder."
        )


def _response(prompt: TokenIds, reply: Sequence[int], logps: Sequence[float], limits: ReplyLimits) -> Response:
    """Build a response, cut at the end of its action. vLLM stops on exact text and may run some tokens past it."""
    end = next((n for n in range(1, len(reply)) if limits.is_complete(reply[:n])), len(reply))
    return Response(Query(prompt, (tuple(reply[:end]),)), 0, tuple(logps[:end]))
