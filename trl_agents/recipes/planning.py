"""Fitting a recipe's preset to the GPUs, and the plan that `--dry_run` prints. No weights are loaded for either."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch
from transformers.utils import find_adapter_config_file

from trl_agents._utils.bars import duration
from trl_agents._utils.checks import check_count, check_range
from trl_agents._utils.files import hub_options
from trl_agents._utils.hardware import has_accelerator, has_bf16, own_device
from trl_agents.models.duration import Traffic, rollout_seconds
from trl_agents.models.memory import GB, Estimate, Shape, Workload, device_memory, estimate, vllm_bytes
from trl_agents.models.shapes import SHAPES, config_of
from trl_agents.policy.settings import find_agent_file
from trl_agents.trainers.base_config import CHECKPOINTING_OPTIONS, SAMPLES_ON_A_GPU

Settings = Mapping[str, Any]

# With cache for fewer concurrent replies than this, vLLM is no faster than the built-in sampler.
_MIN_VLLM_REPLIES = 16
_TOKENS_OF_ALL_ACTIONS = 256
# The usable share of GPU memory. The rest is a safety margin, which is wider for changes that only add speed.
_USABLE = 0.95
_USABLE_FOR_SPEED = 0.85
# Most prompts and replies are far below their limits. vLLM queues requests that do not fit its KV cache.
_KV_CACHE_SHARE = 0.5
# Typical lengths for the time estimate, from ALFWorld: 600 of 2,048 prompt tokens and 100 of 512 reply tokens.
_TYPICAL_PROMPT_SHARE = 0.3
_TYPICAL_REPLY_SHARE = 0.2
_EVAL_BATCH_SIZES = (64, 32, 16)
_SMALLER_PACKS = (4096, 2048)
# Fastest first: a multiple of the preset's `max_packed_tokens`, and whether gradient checkpointing stays on.
_FASTER_UPDATES = ((2, False), (1.5, False), (1, False), (0.75, False), (2, True))
# The batch size is raised to one sample per this many tokens, so that the token limit is what bounds a batch.
_TOKENS_PER_SAMPLE = 256
# These settings use more memory than is estimated, so spare memory is not spent on speed.
_UNESTIMATED = ("load_in_8bit", "load_in_4bit", "use_dora", "lora_modules_to_save", "separate_value_model")


@dataclass(frozen=True)
class Cards:
    """The GPUs of a run, and how the launcher shards the model over them. `memory` is in bytes per GPU."""

    memory: float
    count: int = 1
    zero_stage: int = 0
    offload: bool = False
    bf16: bool = True

    @classmethod
    def find(
        cls, gpu_memory: float | None, gpus: int | None, zero_stage: int | None, deepspeed: str | None = None
    ) -> Self | None:
        """Return the GPUs that the flags describe, with defaults from this launch, or None if there are no GPUs."""
        present = device_memory(own_device()) if has_accelerator() and torch.cuda.is_available() else 0
        if gpu_memory is None and not present:
            return None
        if gpu_memory is not None:
            check_range("gpu_memory", gpu_memory, low=1)
        count = int(os.environ.get("WORLD_SIZE", 1)) if gpus is None else gpus
        check_count("gpus", count)
        stage = int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 0)) if zero_stage is None else zero_stage
        offload = os.environ.get("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "none") != "none"
        file = deepspeed or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")
        if file and os.path.isfile(file) and zero_stage is None:
            zero = json.loads(Path(file).read_bytes()).get("zero_optimization", {})
            stage = stage if zero.get("stage") == "auto" else zero.get("stage", 0)
            offload = zero.get("offload_optimizer", {}).get("device", "none") != "none"
        # The common 16 GB GPUs, the T4 and the V100, do not support bf16.
        bf16 = has_bf16() if present else (gpu_memory or 0) > 16
        return cls(gpu_memory * GB if gpu_memory else present, count, stage, offload, bf16)

    def __str__(self) -> str:
        gpus = "GPUs" if self.count > 1 else "GPU"
        offload = " with offload" if self.offload else ""
        sharding = f", ZeRO-{self.zero_stage}{offload}" if self.zero_stage else ""
        return f"{self.count} {gpus} of {self.memory / GB:.0f} GB{sharding}"


@dataclass(frozen=True)
class Plan:
    """A run's settings and their estimated memory. `changes` holds what was changed in the preset to fit the GPUs."""

    settings: Settings
    changes: Settings
    shape: Shape
    cards: Cards | None

    @property
    def memory(self) -> Estimate:
        return estimate(self.shape, workload(self.settings, self.cards))

    @property
    def fits(self) -> bool:
        return self.fits_in(_USABLE)

    def fits_in(self, share: float) -> bool:
        """Return whether the peak memory is at most this share of a GPU's memory."""
        return self.cards is None or (self.memory.peak <= share * self.cards.memory and not self._vllm_lacks_room())

    def changed(self, changes: Settings, given: Settings) -> Self:
        """Return the plan with `changes` applied, except to settings that the user has `given`."""
        own = {name: value for name, value in changes.items() if name not in given}
        own = {name: value for name, value in own.items() if value != self.settings.get(name)}
        return replace(self, settings={**self.settings, **own}, changes={**self.changes, **own})

    def _vllm_lacks_room(self) -> bool:
        work = workload(self.settings, self.cards)
        return 0 < work.vllm < vllm_bytes(self.shape, 1, work.longest)

    def notes(self) -> list[str]:
        """Return the messages to print before the run starts."""
        notes = []
        settings = self.settings
        if self.changes:
            listed = ", ".join(f"{name}={value!r}" for name, value in self.changes.items())
            notes.append(f"For {self.cards}, these differ from the full preset: {listed}.")
        if self.cards and settings["action_mode"] != "choose" and not settings["use_vllm"]:
            why = "is not used" if find_spec("vllm") else "is not installed (pip install '.[vllm]')"
            notes.append(f"vLLM {why}, so the trainer's own sampler writes the replies.")
        if self._vllm_lacks_room():
            notes.append(
                f"The model does not fit `vllm_gpu_memory_utilization` of {self.cards}. Raise it, or do without vLLM."
            )
        elif not self.fits:
            notes.append(
                f"This needs about {self.memory.peak / GB:.0f} GB on each GPU, and with a margin does not fit "
                f"{self.cards}. Try `--use_peft`, a smaller model, or more GPUs with accelerate_configs/zero3.yaml."
            )
        return notes

    def __str__(self) -> str:
        settings = self.settings
        tasks = settings["tasks_per_rollout"]
        group = settings["num_generations"]
        steps = settings["max_episode_steps"]
        trained = f"LoRA of rank {settings['lora_r']}" if settings.get("use_peft") else "its own weights"
        rollouts = f"{settings['max_rollouts']} rollouts" if settings["max_rollouts"] else "Rollouts"
        verdict = f", and fits {self.cards}" if self.cards and self.fits else ""
        return "\n".join(
            [
                f"{settings['model_name_or_path']} ({self.shape.parameters / 1e9:.2g}B), training {trained}.",
                f"{rollouts} of {tasks} tasks x {group} episodes, each of at most {steps} steps in "
                f'"{settings["action_mode"]}", into {settings["output_dir"]}.',
                f"Estimated memory of each {'GPU' if self.cards else 'process'}, at the longest prompts and replies:",
                str(self.memory),
                f"The peak is {self.memory.peak / GB:.1f} GB{verdict}.",
                self._time(),
                *self.notes(),
            ]
        )

    def _time(self) -> str:
        if self.cards is None:
            return "For an estimated time on GPUs, add `--gpu_memory GB`."
        usual = traffic(self.settings, self.cards)
        phases = rollout_seconds(self.shape, workload(self.settings, self.cards), usual)
        seconds = sum(phases.values())
        listed = ", ".join(f"{name} {duration(part)}" for name, part in phases.items())
        rollouts = self.settings["max_rollouts"]
        whole = f", and {duration(rollouts * seconds)} for the run" if rollouts else ""
        return (
            f"Estimated time, if each GPU is an H100: {duration(seconds)} a rollout ({listed}){whole}.\n"
            f"  That assumes episodes that reach their step limit, with {usual.prompt} prompt tokens and "
            f"{usual.reply} reply tokens a step.\n  It leaves out environments, critics and evaluations."
        )


def shape_of(settings: Settings) -> Shape:
    options = settings.get("model_init_kwargs")
    trusted = bool(settings.get("trust_remote_code"))
    where = {"revision": settings.get("model_revision"), **hub_options(options if isinstance(options, dict) else {})}
    name = settings["model_name_or_path"]
    if name not in SHAPES:
        # Called only to raise a clear error if the model cannot be found.
        find_agent_file(name, where)
        adapter = find_adapter_config_file(name, **where)
        if adapter:
            name = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]
            where = {}
    return Shape.of(config_of(name, trust_remote_code=trusted, **where), trusted)


def workload(settings: Settings, cards: Cards | None) -> Workload:
    """Return the quantities that determine the memory of training and evaluation."""
    writes = settings["action_mode"] != "choose"
    half = bool(settings["bf16"] or settings["fp16"])
    if settings.get("load_in_4bit"):
        weight_bytes = 0.5
    elif settings.get("load_in_8bit"):
        weight_bytes = 1.0
    else:
        weight_bytes = 4 if settings.get("dtype", "float32") == "float32" else 2
    colocated = settings["use_vllm"] and settings["vllm_mode"] == "colocate"
    flags = [settings.get(name) for name in CHECKPOINTING_OPTIONS]
    reply = settings["max_completion_length"] if writes else _TOKENS_OF_ALL_ACTIONS
    work = Workload(
        weight_bytes=weight_bytes,
        half=half or (cards is not None and cards.bf16 and settings["bf16"] is None),
        lora_rank=settings["lora_r"] if settings.get("use_peft") else 0,
        trainable_layers=settings["trainable_layers"],
        reference=bool(settings["beta"]) or settings.get("teacher") == "start",
        value_model=bool(settings.get("separate_value_model")),
        checkpointing=any(flags) or (cards is not None and False not in flags),
        max_packed_tokens=settings["max_packed_tokens"],
        longest=settings["max_prompt_length"] + reply,
        reply=reply,
        steps=_episodes_at_once(settings, cards) * settings["max_episode_steps"],
        # An evaluation fills the whole batch, however few episodes a rank has in a rollout.
        replies=settings["per_device_eval_batch_size"] if writes and not settings["use_vllm"] else 0,
        sleeps=settings["vllm_enable_sleep_mode"],
    )
    if cards is None:
        return work
    vllm = settings["vllm_gpu_memory_utilization"] * cards.memory if colocated else 0.0
    return replace(
        work, vllm=vllm, ranks=cards.count, zero_stage=cards.zero_stage, offload=cards.offload, card=cards.memory
    )


def traffic(settings: Settings, cards: Cards) -> Traffic:
    """Return the quantities that determine the duration of a rollout."""
    return Traffic(
        episodes=_episodes(settings, cards),
        episode_steps=settings["max_episode_steps"],
        prompt=round(_TYPICAL_PROMPT_SHARE * settings["max_prompt_length"]),
        reply=round(_TYPICAL_REPLY_SHARE * workload(settings, cards).reply),
        writes=settings["action_mode"] != "choose",
        uses_vllm=settings["use_vllm"],
        iterations=settings["num_iterations"],
    )


def fit(base: Settings, given: Settings, lora: Settings | None, cards: Cards) -> Plan:
    """Return the least-changed plan that fits the GPUs, tuned for speed. If none fits, return the smallest plan.

    Args:
        base: The defaults, overridden by the preset.
        given: The user's settings, which are never changed.
        lora: The preset's changes for LoRA, or None if the plan may not switch to LoRA.
    """
    settings = {**base, **given}
    preset = Plan(settings, {}, shape_of(settings), cards)
    for changes in _candidates(base, lora, cards):
        plan = _with_vllm(preset.changed(changes, given), given)
        if plan.fits:
            return _with_faster_updates(plan, given)
    return plan


def _candidates(base: Settings, lora: Settings | None, cards: Cards) -> Iterator[dict[str, Any]]:
    """Yield changes to the preset that save memory, the cheapest first."""
    packs = _shrinking(base["max_packed_tokens"], _SMALLER_PACKS)
    batches = _shrinking(base["per_device_eval_batch_size"], _EVAL_BATCH_SIZES)
    passes = sorted(product(packs, batches), key=math.prod, reverse=True)
    trainings: list[dict[str, Any]] = [{}] if lora is None else [{}, {"use_peft": True, **lora}]
    for training in trainings:
        if not cards.bf16:
            training["fp16"] = True
        if not cards.bf16 and {**base, **training}.get("dtype") == "bfloat16":
            training["dtype"] = "float16"
        for tokens, replies in passes:
            yield training | {"max_packed_tokens": tokens, "per_device_eval_batch_size": replies}


def _shrinking(start: int, sizes: Sequence[int]) -> list[int]:
    return [start, *(size for size in sizes if size < start)]


def _with_vllm(plan: Plan, given: Settings) -> Plan:
    """Enable vLLM if it is installed and fits.

    It gets the memory that a rank's episodes need at typical lengths, or else the memory that is left.
    """
    settings = plan.settings
    cards = plan.cards
    assert cards is not None
    # TRL cannot send such weights to vLLM, and vLLM may not run on a GPU without bf16.
    unsuited = any(map(settings.get, ("load_in_8bit", "load_in_4bit", "lora_modules_to_save"))) or not cards.bf16
    wanted = given.get("use_vllm", settings["action_mode"] != "choose" and find_spec("vllm") and not unsuited)
    if not wanted or settings["vllm_mode"] != "colocate" or (settings["bf16"] is False and "use_vllm" not in given):
        return plan
    longest = settings["max_prompt_length"] + settings["max_completion_length"]

    def percent_for(replies: int) -> int:
        needed = vllm_bytes(plan.shape, replies, round(_KV_CACHE_SHARE * longest))
        return math.ceil(100 * needed / cards.memory)

    least = percent_for(_MIN_VLLM_REPLIES)
    most = percent_for(max(_episodes_at_once(settings, cards), _MIN_VLLM_REPLIES))
    # If the user sets `use_vllm`, sleep mode keeps TRL's default, because not every set-up supports it.
    own = {"use_vllm": True, "vllm_enable_sleep_mode": "use_vllm" not in given, "vllm_max_model_length": longest}
    for percent in range(most, least - 1, -1):
        trial = plan.changed(own | {"vllm_gpu_memory_utilization": percent / 100}, given)
        if trial.fits_in(_USABLE if percent == least else _USABLE_FOR_SPEED):
            return trial
    return plan


def _with_faster_updates(plan: Plan, given: Settings) -> Plan:
    """Spend spare memory on larger batches and on disabling gradient checkpointing. Neither affects learning."""
    settings = plan.settings
    attends_with_sdpa = settings.get("attn_implementation") in (None, "sdpa")
    if not (plan.shape.is_plain and attends_with_sdpa) or any(map(settings.get, _UNESTIMATED)):
        return plan
    checkpointing = next(name for name in CHECKPOINTING_OPTIONS if name in settings)
    for multiple, recomputes in _FASTER_UPDATES:
        changes: dict[str, Any] = {}
        if not recomputes and given.keys().isdisjoint(CHECKPOINTING_OPTIONS):
            changes[checkpointing] = False
        if "max_packed_tokens" not in given:
            tokens = round(multiple * settings["max_packed_tokens"])
            changes["max_packed_tokens"] = tokens
            changes["per_device_train_batch_size"] = max(
                settings["per_device_train_batch_size"] or SAMPLES_ON_A_GPU, tokens // _TOKENS_PER_SAMPLE
            )
        trial = plan.changed(changes, given)
        if trial.fits_in(_USABLE_FOR_SPEED):
            return trial
    return plan


def _episodes(settings: Settings, cards: Cards | None) -> int:
    """Return the number of episodes that one rank plays in a rollout."""
    return math.ceil(settings["tasks_per_rollout"] * settings["num_generations"] / (cards.count if cards else 1))


def _episodes_at_once(settings: Settings, cards: Cards | None) -> int:
    """Return the most episodes that one rank plays at once, in a rollout or an evaluation."""
    return max(_episodes(settings, cards), settings["per_device_eval_batch_size"])
