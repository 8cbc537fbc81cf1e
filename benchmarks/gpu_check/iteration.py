"""One iteration of the paper's ALFWorld run, phase by phase, on a random model of Qwen2.5-1.5B's shape.

Replies have 10 to 200 tokens, or with vLLM 105, and prompts about 600. "own" and "vllm" play all 50 steps. "baseline"
plays the first 2 in both our way and TRL's, and "deepspeed" plays those under ZeRO-3, on one rank.
"""

import os
import sys
import tempfile
import time
from collections import Counter
from importlib.util import find_spec

import torch

from benchmarks.baseline import use_baseline, use_reply_lengths
from benchmarks.gpu_check.parts import (
    ON_GPU,
    finish,
    is_tiny,
    random_model,
    rooms_trainer,
    small_config,
    word_tokenizer,
)
from trl_agents.models.memory import Shape
from trl_agents.models.shapes import config_of

# Dense bf16 operations a second, from NVIDIA's data sheets. The first name that matches counts.
PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}
CONFIG = small_config(2, 128, 512) if is_tiny() else config_of("Qwen/Qwen2.5-1.5B-Instruct")
TINY = dict(tasks_per_rollout=2, num_generations=2, max_episode_steps=2)
SHORTEST, LONGEST = (2, 10) if is_tiny() else (10, 200)


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_rate() -> tuple[float, str]:
    name = torch.cuda.get_device_name() if ON_GPU else ""
    if known := next((rate for card, rate in PEAKS.items() if card in name), None):
        return known, "the data sheet's"
    size, options = (8192, dict(device="cuda", dtype=torch.float16)) if ON_GPU else (1024, {})
    square, times = torch.randn(size, size, **options), []
    for _ in range(5):
        start, _ = now(), square @ square
        times.append(now() - start)
    return 2 * size**3 / min(times), "that of a large matrix product"


def iterate(prepare=lambda trainer: trainer, model=None, **settings) -> dict[str, tuple[float, float]]:
    """Return each phase's seconds and operations: 2 for a weight and a token forwards, and 4 more backwards."""
    settings = (TINY if is_tiny() else {}) | settings
    trainer = rooms_trainer(model or random_model(CONFIG), CONFIG.vocab_size, 300, 50, **settings)
    trainer = prepare(trainer if trainer.vllm else use_reply_lengths(trainer, SHORTEST, LONGEST))
    work, phase, compute_gradients = Counter(), ["rescoring" if trainer.vllm else "acting"], trainer.compute_gradients

    def updating(*arguments):
        phase.append("update")
        return compute_gradients(*arguments)

    def count(_, inputs):
        """A replayed step calls no hook, so the replies' tokens are counted from the episodes."""
        work[phase[-1]] += inputs[0].numel() * (6 if torch.is_grad_enabled() else 2) * (inputs[0].shape[1] > 1)

    for model in filter(None, (trainer.model, trainer.ref_model)):
        trainer.accelerator.unwrap_model(model).get_input_embeddings().register_forward_pre_hook(count)
    trainer.compute_gradients, start = updating, now()
    trainer.train()
    total, lines = now() - start, trainer.state.log_history[:-1]
    seconds = {name: sum(line.get(f"time/{name}", 0) for line in lines) for name in ("acting", "rescoring", "update")}
    work["acting"] += 2 * lines[0]["environment_steps"] * lines[0]["completions/mean_length"]
    seconds["the rest"], work["the rest"] = total - sum(seconds.values()), 0
    seconds["all"], work["all"] = total, sum(work.values())
    print(f"{lines[0]['environment_steps']:.0f} steps, {trainer.runner.shortcuts}, {seconds}", flush=True)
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


def with_vllm() -> dict:
    random_model(CONFIG).save_pretrained(folder := tempfile.mkdtemp())
    word_tokenizer(CONFIG.vocab_size).save_pretrained(folder)
    options = dict(vllm_gpu_memory_utilization=0.25, vllm_enable_sleep_mode=ON_GPU, vllm_max_model_length=2560)
    return iterate(model=folder, use_vllm=True, max_completion_length=(SHORTEST + LONGEST) // 2, **options)


def with_deepspeed() -> dict:
    from tests.ranks.launching import free_port

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    if not ON_GPU:
        import deepspeed.ops

        # Its optional extension for CPUs takes minutes to build.
        deepspeed.ops.__compatible_ops__ = {}
    config = dict(zero_optimization={"stage": 3}, bf16={"enabled": "auto"}, fp16={"enabled": "auto"})
    config |= dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    return iterate(deepspeed=config, max_episode_steps=2)


if __name__ == "__main__":
    way = sys.argv[3]
    if way in ("vllm", "deepspeed") and not find_spec(way):
        finish("skipped", f"{way} is not installed.")
    elif way == "baseline":
        # The first run compiles kernels, which a real run does once in 150 iterations.
        iterate(max_episode_steps=1, tasks_per_rollout=1)
        runs = {"ours": iterate(max_episode_steps=2)}
        runs["TRL's"] = iterate(use_baseline, max_episode_steps=2, per_device_train_batch_size=16)
        finish("passed", table(runs))
    else:
        finish("passed", table({way: {"own": iterate, "vllm": with_vllm, "deepspeed": with_deepspeed}[way]()}))
