"""The estimate of memory against the measured peak, in full and with LoRA, with prompts as long as they may be."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
from peft import LoraConfig

from benchmarks.baseline import use_reply_lengths
from benchmarks.gpu_check.parts import ON_GPU, finish, is_tiny, random_model, rooms_trainer, small_config
from trl_agents.models.memory import GB, Shape, estimate
from trl_agents.models.shapes import config_of
from trl_agents.recipes.planning import Cards, workload

TOLERANCE = 0.2


def configs() -> dict:
    if is_tiny():
        return {"tiny": small_config(4, 256, 16_000)}
    if ON_GPU:
        return {f"Qwen2.5-{size}": config_of(f"Qwen/Qwen2.5-{size}-Instruct") for size in ("0.5B", "1.5B", "7B")}
    return {
        f"{n} x {w}": small_config(n, w, v) for n, w, v in ((6, 256, 16_000), (10, 512, 32_000), (12, 768, 49_000))
    }


def run(config, lora: bool) -> tuple[float, float | None]:
    """Return the estimate, and the peak of two rollouts, of which the second has the optimizer's state."""
    cards, (prompt, reply, episodes) = Cards.find(None, None, None), (2048, 128, 32) if ON_GPU else (480, 32, 2)
    dtype = ("bfloat16" if cards.bf16 else "float16") if lora and ON_GPU else "float32"
    settings = dict(max_prompt_length=prompt, max_completion_length=reply, max_packed_tokens=8192 if ON_GPU else 512)
    settings |= dict(tasks_per_rollout=episodes // 2, num_generations=2, max_episode_steps=1, max_rollouts=2)
    settings |= dict(per_device_eval_batch_size=episodes)
    settings |= dict(beta=0.0 if lora else 0.01)

    def trainer_of(config, **changes):
        # PEFT writes the layers that it finds into the config, so each model needs a new one.
        adapter = LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
        model = random_model(config, getattr(torch, dtype))
        trainer = rooms_trainer(model, config.vocab_size, 10, prompt, adapter, **settings | changes)
        return use_reply_lengths(trainer, reply, reply)

    # On a CPU this also brings in all the libraries, whose memory is no part of the run's.
    warm = trainer_of(small_config(1, 128, 256), max_rollouts=1, max_completion_length=2)
    if not ON_GPU:
        warm.train()
    flags = vars(warm.args) | settings | dict(dtype=dtype, use_peft=lora, lora_r=64)
    expected = estimate(Shape.of(config), workload(flags, cards)).peak
    if cards and expected > 0.95 * cards.memory:
        return expected, None
    floor = psutil.Process().memory_info().rss
    if not ON_GPU:
        with open("/proc/self/clear_refs", "w") as counters:
            counters.write("5")
    trainer_of(config).train()
    if ON_GPU:
        free, total = torch.cuda.mem_get_info()
        return expected, torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()
    with open("/proc/self/status") as status:
        return expected, 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) - floor


def main() -> None:
    # Or the C library would keep what is freed, and that would count as used.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_", "GLIBC_TUNABLES"):
        os.environ.pop(name, None)
    lines, errors = ["| model | trained | estimate | measured | ratio |", "| --- | --- | --- | --- | --- |"], []
    for name, config in configs().items():
        for lora in (False,) if is_tiny() else (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                expected, peak = fresh.submit(run, config, lora).result()
            found = f"{peak / GB:.2f} GB | {expected / peak:.2f}" if peak else "does not fit |"
            label = f"{name} ({Shape.of(config).parameters / 1e6:,.0f}M)"
            lines.append(f"| {label} | {'LoRA' if lora else 'all'} | {expected / GB:.2f} GB | {found} |")
            errors += [abs(expected / peak - 1)] if peak else []
            print(lines[-1], flush=True)
            # After each row, so that a later failure loses none.
            finish("passed" if errors and max(errors) <= TOLERANCE else "failed", "\n".join(lines))


if __name__ == "__main__":
    main()
