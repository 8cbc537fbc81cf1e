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

# With room for fewer replies than this, vLLM is no faster than our own sampler.
_FEWEST_VLLM_REPLIES = 16
_TOKENS_OF_ALL_ACTIONS = 256
# The rest of a card is a margin for the estimate. What is taken only for speed must leave a wider one.
_USABLE = 0.95
_USABLE_FOR_SPEED = 0.85
# Most prompts and replies are far below their limits. vLLM queues those for which its cache has no room.
_CACHED_SHARE_OF_THE_LIMIT = 0.5
# For the estimate of time, as in ALFWorld: 600 of 2,048 tokens, and 100 of 512.
_USUAL_SHARE_OF_A_PROMPT = 0.3
_USUAL_SHARE_OF_A_REPLY = 0.2
_REPLIES_AT_ONCE = (64, 32, 16)
_SMALLER_PACKS = (4096, 2048)
# The fastest first: a multiple of the preset's pack, and whether activations are computed again.
_FASTER_UPDATES = ((2, False), (1.5, False), (1, False), (0.75, False), (2, True))
# A larger pack gets room for one sample in so many tokens, so that the tokens are what bounds it.
_TOKENS_PER_SAMPLE = 256
# With these, a pass keeps more than is estimated, so no room is spent on speed.
_UNESTIMATED = ("load_in_8bit", "load_in_4bit", "use_dora", "lora_modules_to_save", "separate_value_model")


@dataclass(frozen=True)
class Cards:
    """The GPUs of a run, and how the launcher shards the model over them. `memory` is each one's bytes."""

    memory: float
    count: int = 1
    zero_stage: int = 0
    offload: bool = False
    bf16: bool = True

    @classmethod
    def find(
        cls, gpu_memory: float | None, gpus: int | None, zero_stage: int | None, deepspeed: str | None = None
    ) -> Self | None:
        """Return those that the flags describe, and for the rest those of this launch. None if there are none."""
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
        # The usual cards of 16 GB, the T4 and the V100, have no bf16.
        bf16 = has_bf16() if present else (gpu_memory or 0) > 16
        return cls(gpu_memory * GB if gpu_memory else present, count, stage, offload, bf16)

    def __str__(self) -> str:
        sharding = f", ZeRO-{self.zero_stage}{' with offload' * self.offload}" if self.zero_stage else ""
        return f"{self.count} GPU{'s' * (self.count > 1)} of {self.memory / GB:.0f} GB{sharding}"


@dataclass(frozen=True)
class Plan:
    """A run's settings with their memory. `changes` are those that were made to the preset for these cards."""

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
        """Whether the peak is at most this share of a card."""
        return self.cards is None or (self.memory.peak <= share * self.cards.memory and not self._vllm_lacks_room())

    def changed(self, changes: Settings, given: Settings) -> Self:
        """Return the plan with those of the changes that the user has not `given` another value."""
        own = {name: value for name, value in changes.items() if name not in given}
        own = {name: value for name, value in own.items() if value != self.settings.get(name)}
        return replace(self, settings={**self.settings, **own}, changes={**self.changes, **own})

    def _vllm_lacks_room(self) -> bool:
        work = workload(self.settings, self.cards)
        return 0 < work.vllm < vllm_bytes(self.shape, 1, work.longest)

    def notes(self) -> list[str]:
        """Return what a run says before it starts."""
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
        # For its error, if the model cannot be found.
        find_agent_file(name, where)
        adapter = find_adapter_config_file(name, **where)
        if adapter:
            name = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]
            where = {}
    return Shape.of(config_of(name, trust_remote_code=trusted, **where), trusted)


def workload(settings: Settings, cards: Cards | None) -> Workload:
    """Return what decides the memory of training, and of evaluation."""
    writes = settings["action_mode"] != "choose"
    half = bool(settings["bf16"] or settings["fp16"])
    bits = 4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else None
    colocated = settings["use_vllm"] and settings["vllm_mode"] == "colocate"
    flags = [settings.get(name) for name in CHECKPOINTING_OPTIONS]
    reply = settings["max_completion_length"] if writes else _TOKENS_OF_ALL_ACTIONS
    work = Workload(
        weight_bytes=bits / 8 if bits else 4 if settings.get("dtype", "float32") == "float32" else 2,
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
    vllm = settings["vllm_gpu_memory_utilization"] * cards.memory * colocated
    return replace(
        work, vllm=vllm, ranks=cards.count, zero_stage=cards.zero_stage, offload=cards.offload, card=cards.memory
    )


def traffic(settings: Settings, cards: Cards) -> Traffic:
    """Return what decides the time of a rollout."""
    return Traffic(
        episodes=_episodes(settings, cards),
        episode_steps=settings["max_episode_steps"],
        prompt=round(_USUAL_SHARE_OF_A_PROMPT * settings["max_prompt_length"]),
        reply=round(_USUAL_SHARE_OF_A_REPLY * workload(settings, cards).reply),
        writes=settings["action_mode"] != "choose",
        uses_vllm=settings["use_vllm"],
        iterations=settings["num_iterations"],
    )


def fit(base: Settings, given: Settings, lora: Settings | None, cards: Cards) -> Plan:
    """Return the plan that fits with the least change, made as fast as the cards allow. Or else the smallest one.

    Args:
        base: The defaults, with the preset over them.
        given: What the user has set, which is never changed.
        lora: What the preset changes for LoRA, if it may turn to that.
    """
    settings = {**base, **given}
    preset = Plan(settings, {}, shape_of(settings), cards)
    for changes in _candidates(base, lora, cards):
        plan = _with_vllm(preset.changed(changes, given), given)
        if plan.fits:
            return _with_faster_updates(plan, given)
    return plan


def _candidates(base: Settings, lora: Settings | None, cards: Cards) -> Iterator[dict[str, Any]]:
    """Changes to the preset that save memory, the cheapest first."""
    packs = _shrinking(base["max_packed_tokens"], _SMALLER_PACKS)
    batches = _shrinking(base["per_device_eval_batch_size"], _REPLIES_AT_ONCE)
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
    """Where vLLM is installed and has room, it gets what a rank's episodes need at usual lengths, or what is left."""
    settings = plan.settings
    cards = plan.cards
    assert cards is not None
    # TRL cannot send such weights to vLLM, and vLLM may not run on a card without bf16.
    unsuited = any(map(settings.get, ("load_in_8bit", "load_in_4bit", "lora_modules_to_save"))) or not cards.bf16
    wanted = given.get("use_vllm", settings["action_mode"] != "choose" and find_spec("vllm") and not unsuited)
    if not wanted or settings["vllm_mode"] != "colocate" or (settings["bf16"] is False and "use_vllm" not in given):
        return plan
    longest = settings["max_prompt_length"] + settings["max_completion_length"]

    def percent_for(replies: int) -> int:
        needed = vllm_bytes(plan.shape, replies, round(_CACHED_SHARE_OF_THE_LIMIT * longest))
        return math.ceil(100 * needed / cards.memory)

    least = percent_for(_FEWEST_VLLM_REPLIES)
    most = percent_for(max(_episodes_at_once(settings, cards), _FEWEST_VLLM_REPLIES))
    # Someone who asks for vLLM keeps TRL's default for its sleep, which not every set-up can do.
    own = {"use_vllm": True, "vllm_enable_sleep_mode": "use_vllm" not in given, "vllm_max_model_length": longest}
    for percent in range(most, least - 1, -1):
        trial = plan.changed(own | {"vllm_gpu_memory_utilization": percent / 100}, given)
        if trial.fits_in(_USABLE if percent == least else _USABLE_FOR_SPEED):
            return trial
    return plan


def _with_faster_updates(plan: Plan, given: Settings) -> Plan:
    """Spend the room that is left on larger passes, and on keeping activations. Neither changes what is learnt."""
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
    """Of one rank, in a rollout."""
    return math.ceil(settings["tasks_per_rollout"] * settings["num_generations"] / (cards.count if cards else 1))


def _episodes_at_once(settings: Settings, cards: Cards | None) -> int:
    """Of one rank, in a rollout or in an evaluation."""
    return max(_episodes(settings, cards), settings["per_device_eval_batch_size"])
