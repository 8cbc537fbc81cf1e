"""One iteration of the paper's ALFWorld run, phase by phase, on a random model of Qwen2.5-1.5B's shape.

Replies have 10 to 200 tokens, or with vLLM 105, and prompts about 600. "own" and "vllm" play all 50 steps, or as
many as there is time for. "baseline" plays the first 2 in both our way and TRL's. "deepspeed" is ZeRO-3 on one rank.
"""

import gc
import os
import runpy
import sys
import tempfile
import time
from collections import Counter
from importlib.util import find_spec
from typing import Any

import torch
from trl import ModelConfig, get_peft_config

from benchmarks.baseline import use_baseline, use_reply_lengths
from benchmarks.gpu_check.parts import (
    CHECKPOINTING,
    ON_GPU,
    PROJECT,
    finish,
    free_port,
    is_tiny,
    prepare_deepspeed,
    prepare_vllm,
    random_model,
    rooms_trainer,
    small_config,
    word_tokenizer,
)
from trl_agents import ShadowConfig
from trl_agents.models.memory import Shape
from trl_agents.models.shapes import config_of
from trl_agents.recipes import parse_recipe

# Dense bf16 operations a second, from NVIDIA's data sheets. The first name that matches counts.
PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}
CONFIG = small_config(2, 128, 512) if is_tiny() else config_of("Qwen/Qwen2.5-1.5B-Instruct")
TINY = dict(tasks_per_rollout=2, num_generations=2, max_episode_steps=2)
BUDGET = 380
SHORTEST, LONGEST = (2, 10) if is_tiny() else (10, 200)


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_rate() -> tuple[float, str]:
    name = torch.cuda.get_device_name() if ON_GPU else ""
    known = next((rate for card, rate in PEAKS.items() if card in name), None)
    if known:
        return known, "the data sheet's"
    size, options = (8192, dict(device="cuda", dtype=torch.float16)) if ON_GPU else (1024, {})
    square = torch.randn(size, size, **options)
    times = []
    for _ in range(5):
        start = now()
        square @ square
        times.append(now() - start)
    return 2 * size**3 / min(times), "that of a large matrix product"


def fitted(use_vllm: bool) -> tuple[dict, Any, torch.dtype]:
    """Return the settings, the adapter and the precision that the bare recipe would choose for this card."""
    if is_tiny() or not ON_GPU:
        return (
            dict(vllm_gpu_memory_utilization=0.1, vllm_max_model_length=2560) if use_vllm else {},
            None,
            torch.float32,
        )
    paper = runpy.run_path(str(PROJECT / "recipes/shadow_alfworld.py"))["PAPER"]
    config, model = parse_recipe(
        (ShadowConfig, ModelConfig), paper, paper, [] if use_vllm else ["--use_vllm", "false"]
    )
    names = ["max_packed_tokens", "per_device_train_batch_size", "per_device_eval_batch_size", CHECKPOINTING]
    names += ["beta", "learning_rate"]
    names += ["vllm_gpu_memory_utilization", "vllm_enable_sleep_mode", "vllm_max_model_length"] * use_vllm
    return {name: getattr(config, name) for name in names}, get_peft_config(model), getattr(torch, model.dtype)


def iterate(prepare=lambda trainer: trainer, model=None, **settings) -> dict[str, tuple[float, float]]:
    """Return each phase's seconds and operations: 2 for a weight and a token forwards, and 4 more backwards."""
    own, adapter, dtype = fitted(settings.get("use_vllm", False))
    settings = (
        own | (TINY if is_tiny() else {}) | settings | ({"model_init_kwargs": {"dtype": dtype}} if model else {})
    )
    gc.collect()
    trainer = rooms_trainer(model or random_model(CONFIG, dtype), CONFIG.vocab_size, 300, 50, adapter, **settings)
    trainer = prepare(trainer if trainer.player.vllm else use_reply_lengths(trainer, SHORTEST, LONGEST))
    work = Counter()
    phase = ["rescoring" if trainer.player.vllm else "acting"]
    compute_gradients = trainer.compute_gradients

    def updating(*arguments):
        phase.append("update")
        result = compute_gradients(*arguments)
        phase.pop()
        return result

    def count(_, inputs):
        """A replayed step calls no hook, so the replies' tokens are counted from the episodes."""
        work[phase[-1]] += inputs[0].numel() * (6 if torch.is_grad_enabled() else 2) * (inputs[0].shape[1] > 1)

    for model in filter(None, (trainer.model, trainer.ref_model)):
        trainer.accelerator.unwrap_model(model).get_input_embeddings().register_forward_pre_hook(count)
    trainer.compute_gradients = updating
    start = now()
    trainer.train()
    total = now() - start
    lines = trainer.state.log_history[:-1]
    seconds = {name: sum(line.get(f"time/{name}", 0) for line in lines) for name in ("acting", "rescoring", "update")}
    work["acting"] += sum(
        2 * line.get("environment_steps", 0) * line.get("completions/mean_length", 0) for line in lines
    )
    seconds["the rest"] = total - sum(seconds.values())
    seconds["all"] = total
    work["all"] = sum(work.values())
    print(
        f"{lines[0]['environment_steps']:.0f} steps, {trainer.player.runner.shortcuts}, {seconds}, {dict(work)}",
        flush=True,
    )
    assert all(0 < line["grad_norm"] < float("inf") for line in lines) or trainer.args.fp16
    weights = Shape.of(CONFIG).parameters
    return {name: (seconds[name], work[name] * weights) for name in seconds if seconds[name]}


def table(runs: dict[str, dict[str, tuple[float, float]]]) -> str:
    rate, source = peak_rate()
    lines = [f"| phase | {' | '.join(runs)} |", "| --- " * (len(runs) + 1) + "|"]
    for phase in next(iter(runs.values())):
        cells = (f"{run[phase][0]:.1f} s, {run[phase][1] / run[phase][0] / rate:.0%}" for run in runs.values())
        lines.append(f"| {phase} | {' | '.join(cells)} |")
    note = (
        f"Beside the seconds is the share of the peak of {rate / 1e12:.3g} TFLOP/s, {source}, for the tokens that "
        "were fed. The update has the reference model's pass, and the rest has the optimizer's steps."
    )
    return "\n".join([*lines, "", note])


def steps_in_time() -> int:
    """As many of the paper's 50 as fit the part's limit. The first run compiles the kernels."""
    start = now()
    iterate(max_episode_steps=1, tasks_per_rollout=1)
    one_step = iterate(max_episode_steps=1)["all"][0]
    return 2 if is_tiny() else max(min(int((BUDGET - (now() - start)) / one_step), 50), 1)


def with_vllm(steps: int) -> dict:
    prepare_vllm()
    folder = tempfile.mkdtemp()
    random_model(CONFIG).save_pretrained(folder)
    word_tokenizer(CONFIG.vocab_size).save_pretrained(folder)
    if ON_GPU:
        gc.collect()
        torch.cuda.empty_cache()
    return iterate(
        model=folder, use_vllm=True, max_completion_length=(SHORTEST + LONGEST) // 2, max_episode_steps=steps
    )


def with_deepspeed() -> dict:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    prepare_deepspeed()
    config = dict(zero_optimization={"stage": 3}, bf16={"enabled": "auto"}, fp16={"enabled": "auto"})
    config |= dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    # The second rollout is played by a model that DeepSpeed has stepped.
    return iterate(deepspeed=config, max_episode_steps=1, max_rollouts=2)


if __name__ == "__main__":
    way = sys.argv[3]
    if way in ("vllm", "deepspeed") and not find_spec(way):
        finish("skipped", f"{way} is not installed.")
    elif way == "baseline":
        # The first run compiles kernels, which a real run does once in 150 iterations.
        iterate(max_episode_steps=1, tasks_per_rollout=1)
        runs = {"ours": iterate(max_episode_steps=2)}
        # Its passes are not bounded in tokens, so the room that was planned for ours does not hold for it.
        padded = {"per_device_train_batch_size": 16, CHECKPOINTING: ON_GPU}
        runs["TRL's"] = iterate(use_baseline, max_episode_steps=2, **padded)
        finish("passed", table(runs))
    elif way == "deepspeed":
        finish("passed", table({"two rollouts of one step": with_deepspeed()}))
    else:
        # Starting vLLM takes a good part of the time.
        steps = steps_in_time() if way == "own" else max(steps_in_time() * 2 // 3, 1)
        phases = iterate(max_episode_steps=steps) if way == "own" else with_vllm(steps)
        whole = f"At this rate, all 50 steps take {phases['all'][0] * 50 / steps:.0f} s."
        finish("passed", f"{table({f'{steps} steps': phases})} {whole}")
