"""A `GRPOConfig` whose settings can stay unset, and which keeps secrets out of what a trainer saves or prints."""

import copy
from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

from trl import GRPOConfig

from trl_agents._utils.hardware import has_accelerator, has_bf16
from trl_agents.trainers.options import declared_fallbacks
from trl_agents.trainers.safe_settings import refuse_placeholder, safe_setting

# transformers 5.23 renamed this option.
CHECKPOINTING_OPTIONS = ("activation_checkpointing", "gradient_checkpointing")
# TRL requires groups of two or more that divide its batches. Neither applies here, so TRL validates these stand-ins.
_SIZES_FOR_TRL = {
    "num_generations": 2,
    "num_generations_eval": 1,
    "steps_per_generation": 2,
    "gradient_accumulation_steps": 1,
}
# Here None means "no limit", and not the default.
_NONE_IS_A_VALUE = ("vllm_importance_sampling_clip_max",)
# TRL and transformers derive these while they check a config.
_DERIVED = ("pad_to_multiple_of", "greater_is_better", "metric_for_best_model")
_SAMPLES_ON_A_CPU = 256
SAMPLES_ON_A_GPU = 8
_SAFE_ATTRIBUTES = ("chosen", "_belongs_to_a_trainer", "mixed_precision")


@dataclass
class BaseConfig(GRPOConfig):
    """The base class of all configs. Unset settings stay None in a user's config, so every copy means the same.

    Attributes:
        chosen: In a trainer's copy, the values that the trainer gave to the unset settings.
    """

    _belongs_to_a_trainer = False

    def __init_subclass__(cls) -> None:
        # Otherwise `dataclass` generates a `__repr__` that shows every value, including secrets.
        cls.__repr__ = BaseConfig.__repr__  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        self.chosen: dict[str, Any] = {}
        for setting in fields(self):
            if getattr(self, setting.name) is None and setting.name not in _NONE_IS_A_VALUE:
                factory = setting.default_factory
                default = setting.default if factory is MISSING else factory()
                setattr(self, setting.name, default)
        # TRL takes booleans for these two as well.
        self.scale_rewards: Any = {"True": "group", "False": "none"}.get(str(self.scale_rewards), self.scale_rewards)
        self.check()

        # The parent's validation needs values. What it derives would tie the config to this machine, so it is undone.
        fallbacks = {name: value for name, value in self.fallbacks().items() if getattr(self, name) is None}
        stand_ins = fallbacks | self.hardware_defaults() | _SIZES_FOR_TRL | {"generation_batch_size": None}
        given = {name: getattr(self, name) for name in (*stand_ins, *_DERIVED)}
        self.__dict__.update(stand_ins)
        super().__post_init__()
        self.__dict__.update(given, pad_to_multiple_of=None)

    def check(self) -> None:
        """Validate the settings. The trainer calls this again, since a config can be changed after it is made."""
        for setting in fields(self):
            value = getattr(self, setting.name)
            refuse_placeholder(setting.name, value)
            # The text "false" would count as true.
            if setting.type in (bool, bool | None) and value in ("false", "False"):
                raise ValueError(f"`{setting.name}` is {value!r}, which is text. Use False.")

    def fallbacks(self) -> dict[str, Any]:
        """Return the default of each setting that may be unset, used when the trainer has no rule to choose one."""
        return declared_fallbacks(self)

    def hardware_defaults(self) -> dict[str, Any]:
        """Return defaults for unset settings that depend on the hardware. bf16 and checkpointing slow most CPUs."""
        on_cpu = self.use_cpu or not has_accelerator()
        defaults: dict[str, Any] = {"use_cpu": on_cpu}
        if self.per_device_train_batch_size is None:
            defaults["per_device_train_batch_size"] = _SAMPLES_ON_A_CPU if on_cpu else SAMPLES_ON_A_GPU
        if self.bf16 is None:
            defaults["bf16"] = not (on_cpu or self.fp16) and has_bf16()
        names = [name for name in CHECKPOINTING_OPTIONS if hasattr(self, name)]
        if all(getattr(self, name) is None for name in names):
            defaults |= dict.fromkeys(names, not on_cpu)
        return defaults

    def value_of(self, name: str) -> Any:
        """Return a setting's value, or its fallback if it is unset."""
        value = getattr(self, name)
        return self.fallbacks().get(name) if value is None else value

    def is_given(self, name: str) -> bool:
        """Whether the user has set a setting, in their config or later on `trainer.args`."""
        value = getattr(self, name)
        return value is not None and value != self.chosen.get(name)

    def departs_from_default(self, name: str) -> bool:
        """Whether the user has set a setting to a value other than its default."""
        default = self.fallbacks().get(name, getattr(type(self), name))
        return self.is_given(name) and getattr(self, name) != default

    def copy_for_a_trainer(self) -> Self:
        """Return a copy that shares no dict or list with this config, and unset an earlier trainer's choices in it."""
        args = copy.copy(self)
        for setting in fields(self):
            is_chosen = setting.name in self.chosen and not self.is_given(setting.name)
            setattr(args, setting.name, None if is_chosen else _copied(getattr(self, setting.name)))
        args.chosen = {}
        args._belongs_to_a_trainer = True
        return args

    def fill_unset(self, **values: Any) -> None:
        """In a trainer's copy, assign `values` to the settings that the user has not set."""
        for name, value in values.items():
            if not self.is_given(name):
                self.chosen[name] = value
                setattr(self, name, value)

    def safe_settings(self) -> dict[str, Any]:
        """Return all settings, with placeholders for strings that could be secret."""
        settings = self.exported_settings()
        for setting in fields(self):
            if settings[setting.name] != setting.default:
                settings[setting.name] = safe_setting(setting.name, settings[setting.name])
        return settings

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as a dict. A user's config round-trips; a trainer's copy is redacted for trackers."""
        shown = copy.copy(self)
        settings = self.safe_settings() if self._belongs_to_a_trainer else self.exported_settings()
        shown.__dict__.update(_copied(settings))
        return GRPOConfig.to_dict(shown) | {"hub_token": None}

    def __getstate__(self) -> dict[str, Any]:
        """Redact a trainer's copy, because `Trainer` pickles its arguments into every saved model and uploads them."""
        if not self._belongs_to_a_trainer:
            return self.__dict__
        # The other attributes are dropped. DeepSpeed's, for one, hold its whole config.
        derived = {name: vars(self)[name] for name in _SAFE_ATTRIBUTES if name in vars(self)}
        return (
            self.safe_settings()
            | derived
            | dict.fromkeys(["deepspeed_plugin", "fsdp_plugin_args", "distributed_state"])
        )

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        clone.__dict__.update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = copy.copy(self)
        clone.__dict__.update(copy.deepcopy(vars(self), memo))
        return clone

    def __repr__(self) -> str:
        lines = [f"    {name}={value!r},\n" for name, value in sorted(self.safe_settings().items())]
        return f"{type(self).__name__}(\n{''.join(lines)})"

    __str__ = __repr__

    def exported_settings(self) -> dict[str, Any]:
        """Return all settings except the Hub tokens. Without a token, the Hub client uses the user's login."""
        settings = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        settings["hub_token"] = None
        if isinstance(self.model_init_kwargs, dict):
            settings["model_init_kwargs"] = {k: v for k, v in self.model_init_kwargs.items() if k != "token"}
        return settings


def _copied(value: Any) -> Any:
    """Copy nested dicts and lists, but not the objects in them."""
    if type(value) is dict:
        return {key: _copied(entry) for key, entry in value.items()}
    return [_copied(entry) for entry in value] if type(value) is list else value
