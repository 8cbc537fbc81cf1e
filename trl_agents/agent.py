"""A trained model, ready to act."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from trl_agents._utils.checks import check_range
from trl_agents._utils.extras import require
from trl_agents._utils.files import hub_options
from trl_agents._utils.hardware import own_device
from trl_agents._utils.hashing import derive_seed
from trl_agents.envs.mix import Factories, Functions, as_source, equipped, has_harness, has_only_prompts
from trl_agents.envs.protocol import checked
from trl_agents.episodes import Episode, Situation, TimeStep, Turn
from trl_agents.models.adapters import load_adapter
from trl_agents.models.inputs import end_ids
from trl_agents.models.loading import load_model, load_processing_class, tokenizer_in, unsharded
from trl_agents.models.runner import ModelRunner
from trl_agents.models.vision import attach_processor
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.policy.backends.vllm import VLLMBackend
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.modes import make_mode
from trl_agents.policy.modes.base import Mode
from trl_agents.policy.origin import Origin
from trl_agents.policy.parsing import ActionParser
from trl_agents.policy.prompts import PromptBuilder
from trl_agents.policy.protocol import Policy
from trl_agents.policy.settings import (
    AGENT_FILE,
    CUSTOM_PARTS,
    DEFAULT_SEED,
    ActingSettings,
    check_vllm_mode,
    find_agent_file,
)
from trl_agents.rollout.loop import evaluation_assignments
from trl_agents.rollout.play import play
from trl_agents.rollout.worker_pool import make_pool

logger = logging.getLogger(__name__)


class Agent:
    """A model with the prompt and action settings that it was trained under. Make one with `from_pretrained`.

    Args:
        model, tokenizer: A causal language model, and its tokenizer with a chat template. For images, its processor.
        prompt_builder, action_parser: The same as the trainers' arguments.
        seed: The sampling seed. By default, the seed of the run that trained the model.
        autocast: "bfloat16" or "float16" for mixed precision.
        use_vllm: Generate with vLLM, which starts in this process when the agent first acts.
        vllm_gpu_memory_utilization: The share of the GPU's memory that vLLM takes.
        settings: `action_mode`, `max_episode_steps`, `eval_temperature` and the other settings of acting.

    Attributes:
        settings: The acting settings in use.
        loaded_from: The name and the options given to `from_pretrained`, or None if it was not used.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any,
        *,
        prompt_builder: PromptBuilder | None = None,
        action_parser: ActionParser | None = None,
        seed: int = DEFAULT_SEED,
        autocast: str | None = None,
        use_vllm: bool = False,
        vllm_gpu_memory_utilization: float = 0.8,
        **settings: Any,
    ) -> None:
        self.model = model.eval()
        self.processing_class = tokenizer
        self.tokenizer = tokenizer_in(tokenizer)
        self.seed = seed
        attach_processor(model, tokenizer)
        self.settings = ActingSettings(**settings)
        self.settings = replace(self.settings, history=ActingSettings().updated(settings).history)
        self.mode = make_mode(tokenizer, end_ids(model), self.settings, prompt_builder, action_parser)
        check_range("vllm_gpu_memory_utilization", vllm_gpu_memory_utilization, 0.01, 1)
        if use_vllm:
            require("`use_vllm`", "vllm", "vllm")
        self.use_vllm = use_vllm
        self._vllm_share = vllm_gpu_memory_utilization
        self._vllm: VLLMBackend | None = None
        self.loaded_from: tuple[str, Mapping[str, Any]] | None = None
        self._runner = ModelRunner()
        self._autocast = autocast
        self._episodes = -1
        self.reset()

    @classmethod
    def from_pretrained(
        cls,
        path: str | Path,
        *,
        prompt_builder: PromptBuilder | None = None,
        action_parser: ActionParser | None = None,
        model_init_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Self:
        """Load a model, an adapter or a checkpoint, from a folder or from the Hub.

        Args:
            path: A folder, or a name on the Hub.
            prompt_builder, action_parser: Code is not saved, so pass again any that the trainer was given.
            model_init_kwargs: For transformers' `from_pretrained`, such as `revision`, `dtype` or `device_map`.
            settings: `seed`, `use_vllm` or any other keyword of `Agent`. Each overrides the saved value.

        Returns:
            The agent.
        """
        options = dict(model_init_kwargs or {})
        saved = find_agent_file(path, options)
        where = hub_options(options)
        parts: dict[str, Any] = dict(zip(CUSTOM_PARTS, (prompt_builder, action_parser), strict=True))
        for name, given in parts.items():
            if saved.get(name) and given is None:
                raise ValueError(f"{path} was trained with its own `{name}`, {saved[name]}. Pass that as `{name}`.")

        if not saved and "action_mode" not in settings:
            logger.warning(
                f'{path} has no {AGENT_FILE}, so it acts under the default settings, with `action_mode="generate"`. '
                'A small model needs "choose". If it is a trained agent that was merged or converted, copy that file '
                "from its run."
            )
        if settings.get("use_vllm"):
            require("`use_vllm`", "vllm", "vllm")
            if "subfolder" in options:
                raise ValueError("`use_vllm` cannot read a `subfolder`. Download that folder, and pass its path.")
        device = own_device()
        disable_cpu_tiling = device.type == "cpu" and not (saved or settings.get("use_vllm"))
        tokenizer = load_processing_class(path, options, disable_cpu_tiling)
        # Refuses a tokenizer without a template before the weights are read.
        ChatFormat(tokenizer, settings=ActingSettings().updated(saved).updated(settings))
        # Without a saved dtype, use fp32 on a CPU, where half precision is slow.
        dtype = saved.get("dtype") or ("float32" if device.type == "cpu" else "auto")
        # PEFT's own loader keeps an adapter in the precision that it was trained in, and transformers' does not.
        is_adapter = find_adapter_config_file(str(path), **where) is not None
        # With vLLM, these weights are only copied into the engine, so they stay out of its GPU memory.
        options = {"dtype": dtype, "device_map": "cpu" if settings.get("use_vllm") else device, **options}
        with unsharded():
            model = load_adapter(str(path), saved, options) if is_adapter else load_model(path, options)
        if saved.get("eos_token_ids"):
            model.generation_config.eos_token_id = saved["eos_token_ids"]
        Origin.of(str(path), options).attach_to(model)
        kept = {name: saved[name] for name in ("seed", "autocast") if name in saved}
        acting_settings = ActingSettings().updated(saved).updated(settings)
        keywords = vars(acting_settings) | kept | settings
        agent = cls(model, tokenizer, **parts, **keywords)
        agent.loaded_from = (str(path), options)
        return agent

    def play(self, environment_factory: Factories | None, tasks: Iterable[Mapping[str, Any]] = ({},)) -> list[Episode]:
        """Play each task once, with the seeds that the trainer's `evaluate` would use on these tasks.

        Args:
            environment_factory: As for the trainers, or a list of tools, or None for one reply to each `prompt`.
            tasks: A Dataset or a list of task rows. By default, one empty task.

        Returns:
            The episodes, in the order of the tasks.
        """
        rows = list(tasks)
        if not rows:
            raise ValueError("`tasks` is empty.")
        assignments = evaluation_assignments(rows, 1, self.seed)
        source = as_source(environment_factory)
        # Without the training run's reward functions, a missing reward does not imply failure.
        trained_with = Origin.of(self.model, {}).agent_file.get("settings", {})
        needs_judges = bool(trained_with.get("reward_funcs")) or isinstance(source, Functions)
        mode = self.mode
        if self.settings.action_mode != "tool" and (has_harness(source) or has_only_prompts(source)):
            mode = make_mode(self.processing_class, end_ids(self.model), replace(self.settings, action_mode="tool"))
        with closing(make_pool(equipped(source, (), needs_judges, in_trls_style=False))) as pool:
            played = play(
                self.acting(mode), pool, assignments, mode.settings, alone=True, infer_failures=not needs_judges
            )
        return played.episodes

    def reset(self) -> None:
        """Forget the episode so far. The next `act` must be given what the environment's `reset` returned."""
        self._first: TimeStep | None = None
        self._history: list[Turn] = []
        self._episodes += 1

    def act(self, time_step: TimeStep) -> str:
        """Return the action for `time_step`, for use in your own loop. If it is "", the reply had none: ask again."""
        now = checked(time_step, "The environment")
        self._first = (self._first or now).updated_by(now)
        settings = self.settings
        situation = Situation.of(
            self._first, now, self._history, settings.history_length, settings.action_mode, settings.history
        )
        with self.acting() as policy:
            (decision,) = policy([situation], [derive_seed(self.seed, "act", self._episodes, len(self._history))])
        self._history.append(Turn.of(now, decision))
        return decision.action

    def acting(self, mode: Mode | None = None, batch_size: int = 64) -> AbstractContextManager[Policy]:
        """Return a context manager that yields the policy at the evaluation temperature.

        Args:
            mode: An action mode with other prompts or settings than the agent's own.
            batch_size: The maximum number of prompts in one forward pass.
        """
        mode = mode or self.mode
        return mode.evaluation_policy(self._backend(mode, batch_size))

    def _backend(self, mode: Mode, batch_size: int) -> TransformersBackend | VLLMBackend:
        if not self.use_vllm:
            dtype = getattr(torch, self._autocast or "bfloat16")
            autocast = partial(torch.autocast, self.model.device.type, dtype, enabled=self._autocast is not None)
            return TransformersBackend(self.model, self._runner, batch_size, autocast)
        check_vllm_mode(mode.settings.action_mode)
        if self._vllm is None:
            options = {"gpu_memory_utilization": self._vllm_share, "max_num_seqs": batch_size}
            options["trust_remote_code"] = bool(self.loaded_from and self.loaded_from[1].get("trust_remote_code"))
            self._vllm = VLLMBackend.start(self.model, self.processing_class, mode.settings, self._autocast, **options)
        return self._vllm
