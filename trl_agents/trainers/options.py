"""How a config declares a setting: its help text, its default if unset, and what changing it means for a run."""

from dataclasses import MISSING, Field, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

# In `float | Unset`, this is None. Type checkers see no None, since a trainer's `args` has a value there.
if TYPE_CHECKING:
    Unset = Any
else:
    Unset = None


@dataclass(frozen=True)
class Role:
    """What a setting means for a run.

    Attributes:
        on_resume: What happens if the setting differs from the checkpoint's: "refuse" raises, "tell" warns, and
            "ignore" does nothing. With None, checkpoints do not record the setting.
        is_fixed: The trainer builds a part from it, so it cannot be changed on `trainer.args`.
    """

    on_resume: Literal["refuse", "tell", "ignore"] | None
    is_fixed: bool = False


# Decides which tasks are played and what is learnt from them, or is part of the optimizer's state.
DEFINES_THE_RUN = Role("refuse")
AFFECTS_LEARNING = Role("tell")
BUILDS_A_PART = Role("tell", is_fixed=True)
# May change with the length of the run or with its hardware.
INCIDENTAL = Role("ignore")
UNRECORDED = Role(None)
SET_UP = Role(None, is_fixed=True)
_HARDWARE = Role("ignore", is_fixed=True)

# Roles of the fields that are inherited from TRL and transformers without being redeclared.
_INHERITED_ROLES = {
    "seed": DEFINES_THE_RUN,
    "data_seed": DEFINES_THE_RUN,
    "shuffle_dataset": DEFINES_THE_RUN,
    "optim": DEFINES_THE_RUN,
    "weight_decay": DEFINES_THE_RUN,
    "adam_beta1": DEFINES_THE_RUN,
    "adam_beta2": DEFINES_THE_RUN,
    "adam_epsilon": DEFINES_THE_RUN,
    "num_iterations": AFFECTS_LEARNING,
    "temperature": AFFECTS_LEARNING,
    "beta": AFFECTS_LEARNING,
    "use_bias_correction_kl": AFFECTS_LEARNING,
    "epsilon": AFFECTS_LEARNING,
    "epsilon_high": AFFECTS_LEARNING,
    "delta": AFFECTS_LEARNING,
    "entropy_coef_min": AFFECTS_LEARNING,
    "max_grad_norm": AFFECTS_LEARNING,
    "lr_scheduler_type": AFFECTS_LEARNING,
    "lr_scheduler_kwargs": AFFECTS_LEARNING,
    "warmup_steps": AFFECTS_LEARNING,
    "chat_template_kwargs": AFFECTS_LEARNING,
    "max_tool_calling_iterations": SET_UP,
    "max_steps": INCIDENTAL,
    "num_train_epochs": INCIDENTAL,
    "use_vllm": _HARDWARE,
    "bf16": _HARDWARE,
    "fp16": _HARDWARE,
    "use_cpu": SET_UP,
    "deepspeed": SET_UP,
    "model_init_kwargs": SET_UP,
    "report_to": SET_UP,
    "reward_weights": SET_UP,
}


class Declaration(NamedTuple):
    """The metadata that a config declares for one field.

    Attributes:
        fallback: The value used for None when the trainer has no rule. MISSING if None is itself a valid value.
        is_chosen: The trainer may choose a value other than the fallback.
    """

    role: Role
    fallback: Any = MISSING
    is_chosen: bool = False


# A field's own `metadata` cannot hold these, since `HfArgumentParser` passes all of that to argparse.
_DECLARATIONS: dict[Field, Declaration] = {}


def option(default: Any, text: str, role: Role = AFFECTS_LEARNING) -> Any:
    """Declare a config field. `text` is its description and its `--help`."""
    return _declare(default, text, Declaration(role))


def chosen_option(fallback: Any, text: str, role: Role = AFFECTS_LEARNING) -> Any:
    """Declare a field whose value the trainer chooses if it is None. `fallback` applies when there is no rule."""
    return _declare(None, text, Declaration(role, fallback, is_chosen=True))


def telling_option(fallback: Any, text: str) -> Any:
    """Declare a field that defaults to `fallback`. Whether the user set it affects the trainer's other choices."""
    return _declare(None, text, Declaration(AFFECTS_LEARNING, fallback))


def declaration_of(setting: Field) -> Declaration:
    if setting.name.startswith("vllm_"):
        return Declaration(SET_UP)
    return _DECLARATIONS.get(setting) or Declaration(_INHERITED_ROLES.get(setting.name, UNRECORDED))


def declared_fallbacks(config_class: Any) -> dict[str, Any]:
    declared = {one.name: _DECLARATIONS[one].fallback for one in fields(config_class) if one in _DECLARATIONS}
    return {name: fallback for name, fallback in declared.items() if fallback is not MISSING}


def _declare(default: Any, text: str, declaration: Declaration) -> Any:
    setting: Any = field(default=default, metadata={"help": text})
    _DECLARATIONS[setting] = declaration
    return setting
