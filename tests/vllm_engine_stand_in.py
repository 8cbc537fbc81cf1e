"""A stand-in for a colocated vLLM, so that TRL's real `VLLMGeneration` runs where vLLM is not installed."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

from tokenizers.decoders import DecodeStream

GENERATION = "trl.generation.vllm_generation"


@dataclass
class SamplingParams:
    """Those of vLLM's that the stand-in honours or can ignore. Any other is an error."""

    temperature: float
    max_tokens: int
    seed: int
    logprobs: int
    top_p: float
    top_k: int
    stop_token_ids: list
    stop: list = field(default_factory=list)
    include_stop_str_in_output: bool = False
    logit_bias: dict | None = None
    detokenize: bool = True
    output_kind: str = "cumulative"


class Request:
    """A reply that is known ahead, given out a token at a time under vLLM's rules for stopping."""

    def __init__(self, name, tokens, logps, settings, tokenizer):
        assert settings.detokenize or not settings.stop, "stop strings are only supported when detokenize is True"
        self.request_id = name
        self.settings = settings
        self.finished = False
        self.outputs = [SimpleNamespace(token_ids=[], logprobs=[])]
        self._to_come = zip(tokens, logps, strict=True)
        self._tokenizer = tokenizer.backend_tokenizer
        self._stream = DecodeStream()
        self._text = ""

    def advance(self):
        token, logp = next(self._to_come)
        reply = self.outputs[0]
        reply.token_ids.append(token)
        reply.logprobs.append({token: SimpleNamespace(logprob=logp)})
        self.finished = token in self.settings.stop_token_ids or len(reply.token_ids) == self.settings.max_tokens
        if self.settings.detokenize:
            self._text += self._stream.step(self._tokenizer, token) or ""
            self.finished |= any(stop in self._text for stop in self.settings.stop)


class LLM:
    """It is its own `llm_engine`.

    Args:
        write: From a prompt and `SamplingParams` to the tokens and log-probabilities of a reply that does not stop.
        weights: The tensors that it holds, by name, into which `load_weights` copies.
    """

    def __init__(self, write, weights, tokenizer, dtype):
        self.write = write
        self.weights = weights
        self.tokenizer = tokenizer
        self.running = {}
        self.asleep = set()
        self.tokens_written = 0
        self.llm_engine = self
        self.vllm_config = SimpleNamespace(
            model_config=SimpleNamespace(dtype=dtype), cache_config=SimpleNamespace(enable_prefix_caching=True)
        )
        self.model_executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=SimpleNamespace(model=self)))

    def load_weights(self, named):
        assert "weights" not in self.asleep
        for name, weight in named:
            self.weights[name].data.copy_(weight)

    def reset_prefix_cache(self):
        assert not self.running

    def sleep(self, level):
        """Level 2 discards the weights."""
        assert level == 2 and not self.running
        self.asleep = {"weights", "kv_cache"}
        for weight in self.weights.values():
            weight.data.zero_()

    def wake_up(self, tags):
        self.asleep -= set(tags)

    def add_request(self, name, prompt, settings):
        assert not self.asleep and name not in self.running
        tokens, logps = self.write(tuple(prompt["prompt_token_ids"]), settings)
        self.running[name] = Request(name, tokens, logps, settings, self.tokenizer)

    def abort_request(self, names):
        for name in names:
            self.running.pop(name, None)

    def step(self):
        requests = list(self.running.values())
        for request in requests:
            request.advance()
        self.tokens_written += len(requests)
        self.abort_request([request.request_id for request in requests if request.finished])
        return [request for request in requests if request.finished or request.settings.output_kind != "final"]


@contextmanager
def colocated(llm):
    """While this lasts, a trainer or an agent with `use_vllm` gets `llm`."""
    kinds = SimpleNamespace(FINAL_ONLY="final")
    sys.modules["vllm.sampling_params"] = SimpleNamespace(SamplingParams=SamplingParams, RequestOutputKind=kinds)
    try:
        with (
            # TRL sets the variables of a distributed run.
            patch.dict("os.environ"),
            patch(f"{GENERATION}.LLM", lambda **_: llm, create=True),
            patch(f"{GENERATION}.is_vllm_available", lambda **_: True),
            patch("trl_agents.trainers.preflight.require"),
            patch("trl_agents.agent.require"),
        ):
            yield llm
    finally:
        del sys.modules["vllm.sampling_params"]
