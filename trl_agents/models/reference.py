"""The reference model, which is the policy at the start of training."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from trl.trainer.utils import use_adapter

from trl_agents.episodes import Query
from trl_agents.models.inputs import attention_for_any_shape
from trl_agents.models.runner import ModelRunner
from trl_agents.models.scoring import Scores
from trl_agents.models.vision import on_all_ranks


@dataclass(frozen=True)
class ReferenceModel:
    """Scores with `frozen`, a copy of the starting model, or else with `policy` and its trained adapter turned off."""

    frozen: Any
    policy: Any
    runner: ModelRunner
    autocast: Callable[[], AbstractContextManager]

    @torch.no_grad()
    def score(self, queries: Sequence[Query], temperature: float) -> list[Scores]:
        """Score the queries in one forward pass. Under ZeRO-3, all ranks have to call this together."""
        if self.frozen is None:
            model = self.policy
            adapter = use_adapter(self.policy, "ref" if "ref" in self.policy.peft_config else None)
        else:
            self.frozen.eval()
            model = self.frozen
            adapter = nullcontext()
        with adapter, self.autocast(), attention_for_any_shape(), on_all_ranks(model):
            return self.runner.score(model, queries, temperature)
