"""The WebShop recipe under `accelerate launch`, with ZeRO-3 and LoRA on all GPUs, for two rollouts and an evaluation.

It passes if the sampler, our own or vLLM, ends up with the newest weights: the log-probabilities that it reports must
be those of the saved adapter, and not those of the start or of the rollout before.
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import torch
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.gpu_check.parts import ON_GPU, PROJECT, finish, free_port, is_tiny, random_model, small_config
from trl_agents._utils.hardware import own_device
from trl_agents.models.shapes import config_of

UPDATES_PER_ROLLOUT = 2
# The sampler must be so many times nearer to the newest weights than to any older ones.
MARGIN = 3
FLAGS = {
    "preset": "gpu",
    "use_peft": True,
    "demo_shop": True,
    "max_rollouts": 2,
    "max_episode_steps": 2,
    "max_completion_length": 32,
    "updates_per_rollout": UPDATES_PER_ROLLOUT,
    "save_steps": UPDATES_PER_ROLLOUT,
    "eval_steps": 2 * UPDATES_PER_ROLLOUT,
    "eval_tasks": 8,
    "eval_temperature": 1.0,
    "logging_steps": 1,
    # A random model earns no reward. With these, the entropy bonus moves it far more than rounding does.
    "entropy_coef": 1.0,
    "learning_rate": 1e-3,
}
TINY_FLAGS = {
    "tasks_per_rollout": 2,
    "num_generations": 2,
    "eval_tasks": 2,
    "max_episode_steps": 1,
    "max_completion_length": 8,
    "max_prompt_length": 1024,
    "pages": "compact",
    "prompt_style": "brief",
    "learning_rate": 1e-2,
}


def byte_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """It reads a token for each byte. The rest of the vocabulary is words that only the model writes."""
    symbols = ["<start>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"w{number}" for number in range(len(symbols), size)]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(symbols[:2])
    template = "{% for message in messages %}<start>{{ message.content }}<end>{% endfor %}"
    template += "{% if add_generation_prompt %}<start>{% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)


def save_random_model(folder: Path) -> None:
    config = small_config(2, 128, 512) if is_tiny() else config_of("Qwen/Qwen2.5-1.5B-Instruct")
    random_model(config, torch.bfloat16).save_pretrained(folder)
    byte_tokenizer(config.vocab_size).save_pretrained(folder)
    if ON_GPU:
        torch.cuda.empty_cache()


def launch(model: Path, output: Path, use_vllm: bool, ranks: int) -> None:
    flags = FLAGS | {"model_name_or_path": model, "output_dir": output}
    variables = dict(os.environ)
    if is_tiny():
        flags |= TINY_FLAGS
    # On a GPU the recipe has to choose vLLM by itself, and its share of the memory.
    if not use_vllm:
        flags["use_vllm"] = False
    elif not ON_GPU:
        flags |= {"use_vllm": True, "vllm_gpu_memory_utilization": 0.1, "vllm_max_model_length": 1280}
    if not ON_GPU:
        flags |= {"use_cpu": True, "bf16": True}
        variables["DS_ACCELERATOR"] = "cpu"
    command = [sys.executable, "-m", "accelerate.commands.launch"]
    command += ["--config_file", "accelerate_configs/zero3.yaml", "--num_processes", str(ranks)]
    command += ["--main_process_port", str(free_port()), "-m", "benchmarks.gpu_check.watched_recipe"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    subprocess.run(command, cwd=PROJECT, env=variables, check=True)


@torch.no_grad()
def mean_gap(model: torch.nn.Module, replies: list[dict]) -> float:
    """Between the sampler's log-probability of a token and that of a plain forward pass."""
    gaps = []
    for one in replies:
        ids = torch.tensor([one["prompt"] + one["reply"][:-1]], device=own_device())
        logits = model(input_ids=ids, logits_to_keep=len(one["reply"])).logits[0].cpu()
        logps = logits.log_softmax(-1)[range(len(logits)), one["reply"]]
        gaps += (logps - torch.tensor(one["logps"])).abs().tolist()
    return fmean(gaps)


def gaps_to_weights(model: Path, output: Path, replies: list[dict]) -> dict[str, float]:
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(own_device())
    gaps = {"at the start": mean_gap(base, replies)}
    adapted = PeftModel.from_pretrained(base, output / f"checkpoint-{UPDATES_PER_ROLLOUT}")
    gaps["after one rollout"] = mean_gap(adapted, replies)
    adapted.load_adapter(str(output), "newest")
    adapted.set_adapter("newest")
    gaps["at the end"] = mean_gap(adapted, replies)
    return gaps


def main(use_vllm: bool) -> None:
    for package in ["deepspeed", "vllm"] if use_vllm else ["deepspeed"]:
        if not find_spec(package):
            finish("skipped", f"{package} is not installed.")
            return
    ranks = torch.cuda.device_count() or 2
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        output = Path(folder, "run")
        save_random_model(model)
        launch(model, output, use_vllm, ranks)
        results = json.loads((output / "results.json").read_text())
        seen = json.loads((output / "sampled.json").read_text())
        gaps = gaps_to_weights(model, output, seen["replies"])
    has_new_weights = MARGIN * gaps["at the end"] < min(gaps["at the start"], gaps["after one rollout"])
    ran_as_asked = results["rollouts"] == 2 and seen["zero_stage"] == 3 and seen["use_vllm"] == use_vllm
    listed = ", ".join(f"{gap:.3f} for the weights {when}" for when, gap in gaps.items())
    finish(
        "passed" if has_new_weights and ran_as_asked else "failed",
        f"{results['rollouts']} rollouts with LoRA, ZeRO-{seen['zero_stage']} on {ranks} rank{'s' * (ranks > 1)}, and "
        f"{'vLLM' if seen['use_vllm'] else 'our own sampler'}. The mean gap to the sampler's log-probabilities is "
        f"{listed}. The last has to be under 1/{MARGIN} of the others.",
    )


if __name__ == "__main__":
    main(use_vllm=sys.argv[3] == "vllm")
