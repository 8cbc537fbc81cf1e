"""PPO's value model: a linear head on the prompt's last hidden state, in the policy or in a separate model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from trl_agents._utils.ranks import gather, joined, on_every_rank, own_share, rank_and_count
from trl_agents.credit.shadow import Floats
from trl_agents.episodes import Query, Response
from trl_agents.models.freezing import tower_parameters
from trl_agents.models.runner import ModelRunner
from trl_agents.models.scoring import Scores
from trl_agents.models.vision import attach_processor, vision_of
from trl_agents.objectives.base import Rollout, ScoredBatch
from trl_agents.policy.backends.transformers import TransformersBackend

_FILE = "value_function.pt"
# About how far one of Adam's steps can move a value, in units of the largest return.
_HEAD_STEP = 0.2
# In the papers' runs, a separate value model's learning rate is this multiple of the policy's.
_SEPARATE_FACTOR = 10
# Models that share a tokenizer pad their vocabularies differently, so their sizes may differ by this ratio.
_MIN_VOCABULARY_RATIO = 0.99


class ValueFunction:
    """The value model, with its own optimizer and a full copy on every rank.

    The policy is therefore wrapped, sharded, saved and sent to vLLM as if there were no value model.

    Args:
        args: A `PPOConfig`.
        model: The separate model, if there is one.
    """

    def __init__(self, args: Any, model: Any = None) -> None:
        self._args = args
        self._model = model
        self.is_shared = model is None
        self._runner = ModelRunner(args.max_packed_tokens, args.share_prefixes)

    def start(self, policy: Any, checkpoint: Path | None) -> None:
        args = self._args
        body = policy if self.is_shared else self._model.to(self._args.device).eval()
        width = body.get_output_embeddings().in_features
        self._head = nn.utils.skip_init(nn.Linear, width, 1, device=args.device)
        for parameter in self._head.parameters():
            nn.init.zeros_(parameter)
        groups = [{"params": list(self._head.parameters()), "lr": _HEAD_STEP / width}]
        self._modules = nn.ModuleList([self._head])
        if not self.is_shared:
            self._modules.append(body)
            vocabulary = policy.config.get_text_config().vocab_size
            if body.get_input_embeddings().num_embeddings < vocabulary * _MIN_VOCABULARY_RATIO:
                raise ValueError(
                    "`value_model` has a smaller vocabulary than the policy. They must share a tokenizer."
                )
            vision = vision_of(policy)
            if vision:
                attach_processor(body, vision.processing.processor)
            self._runner.examine(body)
            trained = [parameter for parameter in body.parameters() if parameter.requires_grad]
            groups.append({"params": trained, "lr": _SEPARATE_FACTOR * args.learning_rate})
        self._optimizer = torch.optim.Adam(groups)
        rates = [group["lr"] for group in groups]
        rates[-1] = args.value_learning_rate or rates[-1]
        self._scale = 0.0
        self._samples = 0
        self._estimates = (-1, np.empty(0))
        if checkpoint and (checkpoint / _FILE).exists():
            state = torch.load(checkpoint / _FILE, map_location="cpu", weights_only=True)
            if state["weights"].keys() != self._modules.state_dict().keys():
                raise ValueError(
                    f"{checkpoint} has another value model. Resume with its `separate_value_model` and `value_model`."
                )
            self._modules.load_state_dict(state["weights"])
            self._optimizer.load_state_dict(state["optimizer"])
            self._scale = state["scale"]
        elif checkpoint:
            raise ValueError(f"Cannot resume from {checkpoint}: it has no {_FILE}.")
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def save(self, checkpoint: Path) -> None:
        weights = self._modules.state_dict()
        optimizer = self._optimizer.state_dict()
        torch.save({"weights": weights, "optimizer": optimizer, "scale": self._scale}, checkpoint / _FILE)

    def fit_scale(self, returns: Floats) -> float:
        """Update and return the scale of the value targets, which is the largest absolute return so far.

        The head is rescaled with it, so that its predictions do not change.
        """
        largest = float(abs(returns).max())
        if largest > self._scale:
            for parameter in self._head.parameters():
                parameter.data *= self._scale / largest
            self._scale = largest
        return self._scale or 1.0

    def estimate(self, rollout: Rollout) -> Floats:
        """Return each step's value. It is computed once for a rollout, and the ranks share the work."""
        args = self._args

        @torch.no_grad()
        def estimate_share() -> list[float]:
            backend = rollout.backend
            if not self.is_shared:
                backend = TransformersBackend(
                    self._model, self._runner, args.per_device_eval_batch_size, self._autocast
                )
            queries = [_prompt_query(step.decision.response) for step in own_share(rollout.steps)]
            with rollout.interruptible():
                scores = backend.score(queries, with_states=True)
            return self._head(_features(scores).to(args.device))[:, 0].tolist() if scores else []

        if self._estimates[0] != rollout.number:
            with rollout.stopwatch("values"):
                self._estimates = rollout.number, self._scale * np.array(joined(on_every_rank(estimate_share)))
        return self._estimates[1]

    def backward(self, batch: ScoredBatch, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        """Accumulate the batch's gradient in the value model, and return the loss.

        If the head sits on the policy, the returned loss carries the gradient for the policy's weights.
        """
        scores = [one for _, one in batch.groups]
        if not self.is_shared:
            queries = [_prompt_query(samples[0].response) for samples, _ in batch.groups]
            with self._autocast():
                scores = self._runner.score(self._model, queries, with_states=True)
        with torch.autocast(self._args.device.type, enabled=False):
            features = _features([one for one, (same, _) in zip(scores, batch.groups, strict=True) for _ in same])
            self._samples += len(features)
            loss = loss_of(self._head(features.detach() if self.is_shared else features)[:, 0])
            loss.backward()
            if not self.is_shared:
                return loss.detach()
            return loss_of(linear(features, self._head.weight.detach(), self._head.bias.detach())[:, 0])

    def step(self) -> None:
        """Take an optimizer step on the mean gradient of all ranks' samples. Every rank must call this."""
        samples = sum(gather(self._samples))
        self._samples = 0
        if not samples:
            return
        frozen = set() if self.is_shared else set(tower_parameters(self._model))
        parameters = [one for group in self._optimizer.param_groups for one in group["params"] if one not in frozen]
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad / samples
            if rank_and_count()[1] > 1:
                dist.all_reduce(parameter.grad)
        if not nn.utils.clip_grad_norm_(parameters, self._args.max_grad_norm or np.inf).isfinite():
            raise FloatingPointError("The value model's gradient is not finite. Lower `value_learning_rate`.")
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _autocast(self) -> Any:
        """Return the value model's autocast context. It never uses fp16, since it has no loss scaling."""
        device = self._args.device.type
        return torch.autocast(device, torch.bfloat16) if self._args.bf16 else torch.autocast(device, enabled=False)


def _prompt_query(response: Response | None) -> Query:
    """Return the smallest query that yields the prompt's hidden state: the prompt and one token to predict."""
    assert response is not None
    return Query(response.query.prompt, ((0,),))


def _features(scores: Sequence[Scores]) -> Tensor:
    """Return the hidden states, layer-normalised so that one learning rate suits any model."""
    states = torch.stack([one.state for one in scores if one.state is not None]).float()
    return layer_norm(states, states.shape[1:])
