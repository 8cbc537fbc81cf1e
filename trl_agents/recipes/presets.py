"""A recipe's command line: TRL's parser, with defaults that depend on the hardware."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from trl import ModelConfig, get_quantization_config

from trl_agents._utils.hardware import has_accelerator
from trl_agents._utils.ranks import usable_cores
from trl_agents._utils.texts import printable
from trl_agents.recipes.parsing import SettingsParser
from trl_agents.recipes.planning import Cards, Plan, Settings, fit, shape_of
from trl_agents.recipes.resuming import kept_settings, trained_weights
from trl_agents.trainers.run.files import starting_checkpoint, unused_folder, wants_to_resume

# Mutually exclusive settings. If the user sets one of a set, the preset's values for that set are dropped.
_ALTERNATIVES = ({"updates_per_rollout", "samples_per_update"}, {"max_steps", "max_rollouts", "num_train_epochs"})


def parse_recipe(
    classes: Sequence[type],
    gpu: Mapping[str, Any],
    cpu: Mapping[str, Any],
    argv: Sequence[str] | None = None,
    *,
    pocket: Mapping[str, Any] | None = None,
) -> tuple[Any, ...]:
    """Parse flags into an instance of each dataclass. Flags override `--config FILE.yaml`, which overrides presets.

    A resumed run keeps its checkpoint's values where the preset has others.

    Args:
        classes: Dataclasses whose fields are the flags, such as a config and TRL's `ModelConfig`.
        gpu: The defaults on a GPU. They are adjusted to fit its memory.
        cpu: The defaults without a GPU. In both, "with_peft" holds what changes with `--use_peft`, and
            "with_generate" what changes with `--action_mode generate`.
        argv: The flags. By default, those of the command line.
        pocket: The defaults of `--preset pocket`, if the recipe has it.

    Returns:
        The instances, in the order of `classes`.
    """
    parser = SettingsParser(classes)
    presets = {"gpu": gpu, "cpu": cpu, **({"pocket": pocket} if pocket else {})}
    parser.add_argument(
        "--preset", choices=list(presets), help="Which defaults to start from. The hardware decides if unset."
    )
    planning = parser.add_argument_group("planning")
    planning.add_argument("--dry_run", action="store_true", help="Print the plan and its memory, and load no weights.")
    planning.add_argument("--gpu_memory", type=float, metavar="GB", help="Plan for GPUs with this much memory.")
    planning.add_argument("--gpus", type=int, help="Plan for this many GPUs. Defaults to the number of ranks.")
    planning.add_argument(
        "--zero_stage", type=int, choices=range(4), help="Plan for this ZeRO stage. Defaults to the launcher's."
    )
    fallbacks = parser.fallbacks
    flags = list(sys.argv[1:] if argv is None else argv)
    from_file, given = parser.read(flags)

    on_cpu = bool(given.get("use_cpu")) or not has_accelerator()
    cards = Cards.find(
        gpu_memory=given.get("gpu_memory"),
        gpus=given.get("gpus"),
        zero_stage=given.get("zero_stage"),
        deepspeed=given.get("deepspeed"),
    )
    if given.get("use_cpu") or given.get("preset") == "pocket":
        cards = None
    # Apple's MPS is also too slow for the full settings.
    small = not cards and (on_cpu or torch.backends.mps.is_available())
    kind = given.get("preset", "cpu" if small else "gpu")
    preset = dict(presets[kind])
    dry_run = given.get("dry_run") or (on_cpu and "gpu_memory" in given)
    planned = given.keys() & {"gpus", "zero_stage"}
    if planned and not dry_run:
        raise ValueError(f"`{min(planned)}` only plans, so it needs `--dry_run`. The launcher decides for a real run.")
    chosen = preset | given
    if not chosen.get("use_peft"):
        refuse_lora_settings(given)
    if not wants_to_resume(given.get("resume_from_checkpoint")):
        preset["output_dir"] = unused_folder(preset["output_dir"])
    elif "output_dir" not in given:
        raise ValueError("`resume_from_checkpoint` needs the `output_dir` of the run to go on with.")
    # The trainer checks the output folder too, but only after it has loaded the model.
    checkpoint = starting_checkpoint(Path((preset | given)["output_dir"]), given.get("resume_from_checkpoint"))
    saved = trained_weights(checkpoint, kind) if checkpoint else {}
    # Do not switch to LoRA if the user named the preset, chose which weights are trained, or is resuming.
    lora = None if saved or given.keys() & {"preset", "use_peft", "trainable_layers"} else preset.get("with_peft")
    variants = {
        "with_peft": (preset | saved | given).get("use_peft"),
        "with_generate": chosen.get("action_mode") == "generate",
    }
    for name, applies in variants.items():
        changes = preset.pop(name, {})
        if applies:
            preset |= changes
    # By default PEFT targets only two attention projections, and it has no default for newer models.
    if variants["with_peft"] and "lora_target_parameters" not in given:
        preset.setdefault("lora_target_modules", "all-linear")
    preset |= saved
    if checkpoint:
        kept = kept_settings(checkpoint, classes, preset)
        preset |= kept
        listed = ", ".join(f"{name}={value!r}" for name, value in kept.items() if name not in given)
        if listed and os.environ.get("RANK", "0") == "0":
            print(printable(f"As in {checkpoint}, and not as in the preset: {listed}."), flush=True)
    if "eval_strategy" in given:
        preset.pop("eval_steps", None)
    for names in _ALTERNATIVES:
        if names & given.keys():
            preset = {name: value for name, value in preset.items() if name not in names}

    if small and "preset" not in given and os.environ.get("RANK", "0") == "0":
        print(
            "No training GPU here, so this runs a small CPU preset. `--preset gpu` gives the full settings.",
            flush=True,
        )
    if dry_run or (cards and kind == "gpu"):
        base = vars(parser.parse_args([])) | preset
        base |= {name: value for name, value in fallbacks.items() if (base | given)[name] is None}
        values = {name: value for name, value in given.items() if value is not None or name not in fallbacks}
        preset |= _plan(base, values, lora, cards, adapts=kind == "gpu", dry_run=bool(dry_run)).changes
    if on_cpu and given.get("preset") != "pocket":
        use_all_cores()
    return parser.instances(preset | from_file, flags)


def refuse_lora_settings(given: Iterable[str]) -> None:
    """Raise if a LoRA setting is given. Call this for a run without `use_peft`."""
    for name in given:
        if re.match("lora_|use_[dr].*ora", name):
            raise ValueError(f"`{name}` is set, but has no effect without `use_peft`.")


def model_init_kwargs(model: ModelConfig) -> dict[str, Any]:
    """Return the options of `from_pretrained` that TRL's flags in `model` ask for."""
    options = {
        "revision": model.model_revision,
        "dtype": model.dtype,
        "attn_implementation": model.attn_implementation,
        "quantization_config": get_quantization_config(model),
    }
    return {name: value for name, value in options.items() if value is not None}


def _plan(
    base: Settings, given: Settings, lora: Settings | None, cards: Cards | None, adapts: bool, dry_run: bool
) -> Plan:
    """Plan the run and print what was changed to fit the GPUs. A dry run exits here, with 1 if it does not fit."""
    settings = {**base, **given}
    if not settings.get("model_name_or_path"):
        print("The pocket model is built on the spot, and needs next to no memory.")
        sys.exit(0)
    plan = fit(base, given, lora, cards) if cards and adapts else Plan(settings, {}, shape_of(settings), cards)
    if os.environ.get("RANK", "0") == "0":
        for line in [str(plan)] if dry_run else plan.notes():
            print(line, flush=True)
    if dry_run:
        sys.exit(0 if plan.fits else 1)
    return plan


def use_all_cores() -> None:
    """Use all cores in a single-process run, where `accelerate launch` defaults to one thread."""
    launched_alone = "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("WORLD_SIZE", "1") == "1"
    if launched_alone and os.environ.get("OMP_NUM_THREADS") == "1" and not _asked_for_threads():
        torch.set_num_threads(min(usable_cores(), psutil.cpu_count(logical=False) or 1))


def _asked_for_threads() -> bool:
    """Return whether the user set the thread count, which only the launcher's process shows."""
    try:
        launcher = psutil.Process(os.getppid())
        return "OMP_NUM_THREADS" in launcher.environ() or any("--num_cpu_threads" in f for f in launcher.cmdline())
    except psutil.Error:
        return False
