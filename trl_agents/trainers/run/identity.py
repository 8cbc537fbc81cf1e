"""What a checkpoint records of its run, so that no other run goes on from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from peft import PeftModel
from trl import GRPOConfig

from trl_agents._utils.references import name_of, unwrapped
from trl_agents.envs.mix import Source, suite_code
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.hindsight_config import HINDSIGHT_OPTIONS
from trl_agents.trainers.tasks import describe_tasks

# These decide which tasks are played and what is learnt from them, or are part of the optimizer's state.
_FIXED = (
    *("credit_method", "action_mode", "seed", "data_seed", "shuffle_dataset", "tasks_per_rollout", "trainable_layers"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
)
_INHERITED = (
    *("learning_rate", "num_generations", "num_iterations", "temperature", "beta", "entropy_coef", "seed"),
    *("use_adaptive_entropy", "entropy_target", "scale_rewards"),
)
# A change in these is routine, and changes nothing that has been learnt.
_INCIDENTAL = (
    *("max_rollouts", "max_packed_tokens", "share_prefixes"),
    *("environment_workers", "environment_timeout", "overlap_environments"),
)


def main_settings(args: AgentConfig) -> dict[str, Any]:
    """Ours, and the inherited ones that matter most. None of ours holds a path."""
    others = {field.name for field in fields(GRPOConfig)} - set(_INHERITED)
    return {f.name: getattr(args, f.name) for f in fields(args) if f.name not in others and f.name[0] != "_"}


@dataclass(frozen=True)
class Identity:
    """A resumed run must share `run` with its checkpoint. It may have other `settings`."""

    run: Mapping[str, Any]
    settings: Mapping[str, Any]

    @classmethod
    def of(
        cls, method: str, model: Any, args: AgentConfig, source: Source, tasks: Any, objectives: Sequence[str]
    ) -> "Identity":
        run = {
            "method": method,
            "objectives": ", ".join(objectives),
            "environment": suite_code(source),
            "train_dataset": describe_tasks(tasks),
            "peft_config": _describe_adapter(model) if isinstance(model, PeftModel) else None,
            # Which of the two is the default depends on the versions and the hardware.
            "optim": args.optim.removesuffix("_fused"),
            **{name: getattr(args, name) for name in _FIXED if hasattr(args, name)},
        }
        unused = () if "hindsight" in objectives else HINDSIGHT_OPTIONS
        settings = {name: value for name, value in main_settings(args).items() if name not in unused}
        return cls(run, settings | {"environment_factory": name_of(unwrapped(source))})

    def changes_since(self, checkpoint: Path, saved: Mapping[str, Any]) -> list[str]:
        """The settings that differ from the saved ones. Raise if the checkpoint is another run's."""
        for name, value in self.run.items():
            if (old := saved.get("run", {}).get(name, value)) != value:
                raise ValueError(
                    f"`{name}` is {value!r}, but {checkpoint} was trained with {old!r}, so it is another run's. Keep "
                    "it, or choose another `output_dir`. A new run can start from the checkpoint as its `model`."
                )
        return [
            f"`{name}` was {old!r} and is now {self.settings[name]!r}"
            for name, old in saved.get("settings", {}).items()
            if name not in _INCIDENTAL and self.settings.get(name, old) != old
        ]


def _describe_adapter(model: PeftModel) -> str:
    """An adapter's checkpoint does not hold its base model. That is known by its name, wherever it lies."""
    config = model.active_peft_config
    sizes = "".join(f", {name}={getattr(config, name)}" for name in ("r", "lora_alpha") if hasattr(config, name))
    return f"{type(config).__name__}(base={Path(model.config.name_or_path).name}{sizes})"
