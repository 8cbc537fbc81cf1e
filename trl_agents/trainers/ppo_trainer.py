"""PPO: a clipped policy gradient on advantages from a learnt value of each step."""

from pathlib import Path
from typing import Any, ClassVar

from torch import nn
from transformers import PreTrainedModel

from trl_agents._utils.files import hub_options
from trl_agents._utils.hardware import is_sharded
from trl_agents.models.loading import load_model, unsharded
from trl_agents.objectives.base import Objective
from trl_agents.objectives.value import ValueLoss, ValuePolicyGradient
from trl_agents.objectives.value_function import ValueFunction
from trl_agents.policy.settings import find_agent_file
from trl_agents.trainers.agent_trainer import AgentTrainer
from trl_agents.trainers.ppo_config import PPOConfig
from trl_agents.trainers.trl_seam.weights import frozen_copy

_TITLE = "Proximal Policy Optimization Algorithms"
_CITATION = f"""@article{{schulman2017ppo,
    title        = {{{{{_TITLE}}}}},
    author       = {{John Schulman and Filip Wolski and Prafulla Dhariwal and Alec Radford and Oleg Klimov}},
    journal      = {{arXiv:1707.06347}},
    year         = 2017,
}}"""


class PPOTrainer(AgentTrainer):
    """Trains an agent with PPO. It takes the arguments of `AgentTrainer`, with a `PPOConfig` as `args`, and:

    Args:
        value_model: Another model for the values, or its name or path. It must have the policy's tokenizer.
    """

    config_class = PPOConfig
    method_name = "PPO"
    paper: ClassVar[dict[str, str]] = {"title": _TITLE, "citation": _CITATION}

    def __init__(
        self, model: Any, *args: Any, value_model: str | Path | PreTrainedModel | None = None, **kwargs: Any
    ) -> None:
        if isinstance(value_model, nn.Module) and (value_model is model or is_sharded(value_model)):
            raise ValueError("`value_model` is the policy itself, or is sharded by ZeRO-3. Pass its name or path.")
        self._value_model, self._start = value_model, model
        super().__init__(model, *args, **kwargs)

    def own_objectives(self, args: PPOConfig) -> list[Objective]:
        model, options = self._value_model, {"dtype": "float32", "trust_remote_code": args.trust_remote_code}
        if model is None and args.separate_value_model:
            model, options = self._start, hub_options(args.loading_options) | options
            if isinstance(model, nn.Module):
                if is_sharded(model):
                    raise ValueError("`model` is sharded by ZeRO-3, so it cannot be copied. Pass its name or path.")
                model = frozen_copy(model).float().requires_grad_(True)
        if isinstance(model, str | Path):
            find_agent_file(model, options)
            with unsharded():
                model = load_model(str(model), options).requires_grad_(True)
        value_function = ValueFunction(args, None if model is None else model.float())
        return [ValuePolicyGradient(args, value_function), ValueLoss(args, value_function)]
