"""A trained model, ready to act."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from trl_agents._utils.hardware import own_device
from trl_agents._utils.hashing import derive_seed
from trl_agents.envs.mix import Factories, as_source
from trl_agents.envs.protocol import checked
from trl_agents.episodes import Decision, Episode, Situation, TimeStep
from trl_agents.models.inputs import attention_for_any_shape, end_ids
from trl_agents.models.loading import load_tokenizer, load_unsharded
from trl_agents.policy.actor import Actor
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.parsing import ActionParser
from trl_agents.policy.prompts import PromptBuilder
from trl_agents.policy.protocol import Policy
from trl_agents.policy.settings import CUSTOM_PARTS, DEFAULT_SEED, ActingSettings, find_agent_file, hub_options
from trl_agents.rollout.loop import EpisodeLoop, evaluation_assignments
from trl_agents.rollout.worker_pool import make_pool


class Agent:
    """A model with the prompt and action settings that it was trained under. Make one with `from_pretrained`.

    Attributes:
        settings: Those in force.
        seed: Decides every draw. By default, the seed of the run that trained it.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        prompt_builder: PromptBuilder | None = None,
        action_parser: ActionParser | None = None,
        seed: int = DEFAULT_SEED,
        autocast: str | None = None,
        **settings: Any,
    ) -> None:
        self.model, self.tokenizer, self.seed = model.eval(), tokenizer, seed
        self.settings = ActingSettings(**settings)
        self.actor = Actor(tokenizer, end_ids(model), self.settings, prompt_builder, action_parser)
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
            prompt_builder, action_parser: Code is not saved, so pass again any that the trainer was given.
            model_init_kwargs: For transformers' `from_pretrained`, such as `revision`, `dtype` or `device_map`.
            settings: `seed`, or any field of `agent.settings`, in place of the saved value.
        """
        options = dict(model_init_kwargs or {})
        saved, where = find_agent_file(path, options), hub_options(options)
        parts: dict[str, Any] = dict(zip(CUSTOM_PARTS, (prompt_builder, action_parser), strict=True))
        for name, given in parts.items():
            if saved.get(name) and given is None:
                raise ValueError(f"{path} was trained with its own `{name}`, {saved[name]}. Pass that as `{name}`.")

        tokenizer, device = load_tokenizer(path, options), own_device()
        # Refuses a tokenizer without a template before the weights are read.
        ChatFormat(tokenizer)
        # A model that no trainer of ours has saved runs in fp32 on a CPU, where half precision is slow.
        dtype = saved.get("dtype") or ("float32" if device.type == "cpu" else "auto")
        # PEFT's own loader keeps an adapter in the precision that it was trained in, and transformers' does not.
        is_adapter = find_adapter_config_file(str(path), **where) is not None
        model = load_unsharded(
            AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM,
            str(path),
            **{"dtype": dtype, "device_map": device, **options},
        )
        if saved.get("eos_token_ids"):
            model.generation_config.eos_token_id = saved["eos_token_ids"]
        kept = {name: saved[name] for name in ("seed", "autocast") if name in saved}
        return cls(model, tokenizer, **parts, **vars(ActingSettings().updated(saved)) | kept | settings)

    def play(self, environment_factory: Factories, tasks: Iterable[Mapping[str, Any]] = ({},)) -> list[Episode]:
        """Play each task once, with the draws that the trainer's `evaluate` would make on these tasks."""
        settings, rows = self.settings, list(tasks)
        if not rows:
            raise ValueError("`tasks` is empty.")
        with closing(make_pool(as_source(environment_factory))) as pool, self.acting() as policy:
            loop = EpisodeLoop(
                pool, settings.max_episode_steps, settings.history_length, action_mode=settings.action_mode
            )
            return loop.play(evaluation_assignments(rows, 1, self.seed), policy).episodes

    def reset(self) -> None:
        """Forget the episode so far. The next `act` must be given what the environment's `reset` returned."""
        self._first: TimeStep | None = None
        self._history: list[tuple[str, Decision]] = []
        self._episodes += 1

    def act(self, time_step: TimeStep) -> str:
        """The next action, for a loop of your own. It is "" if the reply had none: then ask again."""
        now = checked(time_step, "The environment")
        self._first = self._first or now
        settings = self.settings
        situation = Situation.of(self._first, now, self._history, settings.history_length, settings.action_mode)
        with self.acting() as policy:
            (decision,) = policy([situation], [derive_seed(self.seed, "act", self._episodes, len(self._history))])
        self._history.append((now.observation, decision))
        return decision.action

    @contextmanager
    def acting(self, actor: Actor | None = None) -> Iterator[Policy]:
        """The policy, at the temperature of evaluation. Another `actor` brings other prompts or settings."""
        actor = actor or self.actor
        dtype = getattr(torch, self._autocast or "bfloat16")
        autocast = torch.autocast(self.model.device.type, dtype, enabled=self._autocast is not None)
        with torch.no_grad(), autocast, attention_for_any_shape():
            yield actor.policy(self.model, actor.settings.eval_temperature, actor.new_cache(self.model))
