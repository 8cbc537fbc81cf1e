"""PPO: a clipped policy gradient with advantages from a learned value function."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel
from transformers.utils import find_adapter_config_file

from trl_agents._utils.files import hub_options
from trl_agents._utils.hardware import is_sharded
from trl_agents.models.adapters import load_adapter
from trl_agents.models.loading import load_model, unsharded
from trl_agents.objectives.base import Objective
from trl_agents.objectives.value import ValueLoss, ValuePolicyGradient
from trl_agents.objectives.value_function import ValueFunction
from trl_agents.policy.settings import find_agent_file
from trl_agents.trainers.agent_trainer import AgentTrainer
from trl_agents.trainers.ppo_config import PPOConfig
from trl_agents.trainers.run.record import Method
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
        value_model: A language model or a reward model to use as the value model, or its name or path. It must have
            the policy's tokenizer.
    """

    config_class = PPOConfig
    method = Method("PPO", {"title": _TITLE, "citation": _CITATION})

    def __init__(
        self, model: Any, *args: Any, value_model: str | Path | PreTrainedModel | None = None, **kwargs: Any
    ) -> None:
        if isinstance(value_model, nn.Module) and (value_model is model or is_sharded(value_model)):
            raise ValueError("`value_model` is the policy itself, or is sharded by ZeRO-3. Pass its name or path.")
        self._value_model = value_model
        self._start = model
        super().__init__(model, *args, **kwargs)
        if value_model is not None:
            self.run.record.record_callable("value_model", str(getattr(value_model, "name_or_path", value_model)))

    def own_objectives(self, args: PPOConfig) -> list[Objective]:
        value_function = ValueFunction(args, self._separate_model(args))
        return [ValuePolicyGradient(args, value_function), ValueLoss(args, value_function)]

    def _separate_model(self, args: PPOConfig) -> nn.Module | None:
        model = self._value_model
        options = {"dtype": "float32", "trust_remote_code": args.trust_remote_code}
        if model is None and args.separate_value_model:
            model = self._start
            options |= hub_options(args.loading_options)
            if isinstance(model, nn.Module):
                if is_sharded(model):
                    raise ValueError("`model` is sharded by ZeRO-3, so it cannot be copied. Pass its name or path.")
                model = frozen_copy(model).requires_grad_(True)
        if model is None:
            return None
        with unsharded():
            if isinstance(model, str | Path):
                model = _load_whole(str(model), options).requires_grad_(True)
            return _as_language_model(model).float()


def _load_whole(name: str, options: Mapping[str, Any]) -> nn.Module:
    """Load a language model, a reward model, or an adapter merged into its base."""
    agent_file = find_agent_file(name, options)
    if find_adapter_config_file(name, **hub_options(options)):
        return load_adapter(name, agent_file, options).merge_and_unload()
    config = AutoConfig.from_pretrained(name, trust_remote_code=options["trust_remote_code"], **hub_options(options))
    if any(one.endswith("ForSequenceClassification") for one in config.architectures or ()):
        return AutoModelForSequenceClassification.from_pretrained(name, **options)
    return load_model(name, options)


def _as_language_model(model: Any) -> Any:
    """Return `model` as a language model, whose hidden states give the values. A reward model loses its head."""
    if model.get_output_embeddings() is not None:
        return model
    language_model = AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
    if not language_model.can_generate() or type(language_model.base_model) is not type(model.base_model):
        raise ValueError(
            f"`value_model` is a {type(model).__name__}. Pass a language model, or a reward model of one."
        )
    setattr(language_model, language_model.base_model_prefix, model.base_model)
    # This layer only marks where the states are read, and is never trained.
    language_model.get_output_embeddings().requires_grad_(False)
    return language_model
