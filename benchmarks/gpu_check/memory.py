"""The estimate of memory against the measured peak of training and evaluation, with prompts as long as they may be."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from peft import LoraConfig

from benchmarks.baseline import use_reply_lengths
from benchmarks.gpu_check.parts import (
    CHECKPOINTING,
    ON_GPU,
    finish,
    is_tiny,
    random_model,
    rooms_trainer,
    small_config,
)
from trl_agents.models.memory import GB, Shape, estimate
from trl_agents.models.shapes import config_of
from trl_agents.recipes.planning import Cards, workload

TOLERANCE = 0.2
# Two rollouts, of which the second has the optimizer's state. On a GPU the evaluation has more episodes than they.
COMMON = dict(num_generations=2, max_episode_steps=1, max_rollouts=2)
ON_A_GPU = COMMON | dict(
    max_prompt_length=2048,
    max_completion_length=128,
    max_packed_tokens=8192,
    tasks_per_rollout=8,
    per_device_eval_batch_size=128,
    num_generations_eval=8,
)
ON_A_CPU = COMMON | dict(
    max_prompt_length=480,
    max_completion_length=32,
    max_packed_tokens=512,
    tasks_per_rollout=1,
    per_device_eval_batch_size=2,
)


@dataclass(frozen=True)
class Case:
    name: str
    config: Any
    lora: bool
    checkpointing: bool = False


def cases() -> list[Case]:
    if is_tiny():
        return [Case("tiny", small_config(4, 256, 16_000), lora=False)]
    if ON_GPU:
        chosen = [("1.5B", lora, checkpointing) for lora in (False, True) for checkpointing in (True, False)]
        chosen += [("0.5B", False, True), ("7B", True, True)]
        return [
            Case(f"Qwen2.5-{size}", config_of(f"Qwen/Qwen2.5-{size}-Instruct"), lora, checkpointing)
            for size, lora, checkpointing in chosen
        ]
    shapes = ((6, 256, 16_000), (10, 512, 32_000), (12, 768, 49_000))
    return [
        Case(f"{layers} x {width}", small_config(layers, width, vocabulary), lora)
        for layers, width, vocabulary in shapes
        for lora in (False, True)
    ]


def peak_on_a_gpu(make_trainer) -> float:
    """The tensors' peak, and what CUDA holds outside of PyTorch's allocator."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer = make_trainer()
    trainer.train()
    trainer.evaluate(trainer.train_dataset)
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() - before + total - free - torch.cuda.memory_reserved()


def peak_on_a_cpu(make_trainer) -> float:
    before = psutil.Process().memory_info().rss
    with open("/proc/self/clear_refs", "w") as counters:
        counters.write("5")
    make_trainer().train()
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) - before


def run(case: Case) -> tuple[float, float | None]:
    """Return the estimate, and the peak if the estimate fits the card."""
    cards = Cards.find(None, None, None)
    dtype = ("bfloat16" if cards.bf16 else "float16") if case.lora and ON_GPU else "float32"
    settings = (ON_A_GPU if ON_GPU else ON_A_CPU) | {"beta": 0.0 if case.lora else 0.01}
    settings[CHECKPOINTING] = case.checkpointing

    def trainer_of(config, **changes):
        # PEFT writes the layers that it finds into the config, so each model needs a new one.
        adapter = LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM") if case.lora else None
        model = random_model(config, getattr(torch, dtype))
        prompt = settings["max_prompt_length"]
        trainer = rooms_trainer(model, config.vocab_size, 10, prompt, adapter, **settings | changes)
        reply = settings["max_completion_length"]
        return use_reply_lengths(trainer, reply, reply)

    warm = trainer_of(small_config(1, 128, 256), max_rollouts=1, max_completion_length=2)
    flags = vars(warm.args) | settings | dict(dtype=dtype, use_peft=case.lora, lora_r=64)
    expected = estimate(Shape.of(case.config), workload(flags, cards)).peak
    if not ON_GPU:
        # This brings in all the libraries, whose memory is no part of the run's.
        warm.train()
        return expected, peak_on_a_cpu(lambda: trainer_of(case.config))
    if expected > 0.95 * cards.memory:
        return expected, None
    return expected, peak_on_a_gpu(lambda: trainer_of(case.config))


def run_in_a_new_process(case: Case) -> tuple[float, float | None]:
    # Or the C library would keep what is freed, and that would count as used.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_", "GLIBC_TUNABLES"):
        os.environ.pop(name, None)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(run, case).result()


def main() -> None:
    lines = ["| model | trained | activations | estimate | measured | ratio |", "| --- " * 6 + "|"]
    errors = []
    for case in cases():
        expected, peak = run(case) if ON_GPU else run_in_a_new_process(case)
        cells = [
            f"{case.name} ({Shape.of(case.config).parameters / 1e6:,.0f}M)",
            "LoRA" if case.lora else "all",
            "computed again" if case.checkpointing else "kept",
            f"{expected / GB:.2f} GB",
        ]
        if peak:
            cells += [f"{peak / GB:.2f} GB", f"{expected / peak:.2f}"]
            errors.append(abs(expected / peak - 1))
        else:
            cells += ["does not fit", ""]
        lines.append(f"| {' | '.join(cells)} |")
        print(lines[-1], flush=True)
        # After each row, so that a later failure loses none.
        finish("passed" if errors and max(errors) <= TOLERANCE else "failed", "\n".join(lines))


if __name__ == "__main__":
    main()
