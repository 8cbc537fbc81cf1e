"""What the parts share: their result, and random models with a trainer around them."""

import json
import runpy
import socket
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback

from benchmarks.baseline import any_action
from benchmarks.rooms import Rooms
from trl_agents import ShadowConfig, ShadowTrainer
from trl_agents._utils.hardware import has_bf16, own_device

PROJECT = Path(__file__).parents[2]
ON_GPU = torch.cuda.is_available()
# transformers 5.23 renamed the option.
CHECKPOINTING = (
    "activation_checkpointing" if hasattr(ShadowConfig, "activation_checkpointing") else "gradient_checkpointing"
)


def finish(status: str, text: str) -> None:
    Path(sys.argv[2]).write_text(json.dumps({"status": status, "text": text}))


def is_tiny() -> bool:
    return sys.argv[1] == "tiny"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def prepare_deepspeed() -> None:
    if not ON_GPU:
        import deepspeed.ops

        # Its optional extension for CPUs takes minutes to build.
        deepspeed.ops.__compatible_ops__ = {}


def prepare_vllm() -> None:
    """For a rehearsal with vLLM's CPU build."""
    if not ON_GPU:
        from vllm.model_executor.layers import utils

        from tests.vllm_run import keep_weights_as_they_are

        utils.dispatch_cpu_unquantized_gemm = keep_weights_as_they_are


def preset(recipe: str, name: str) -> dict:
    """Those of a preset's settings that belong to the trainer."""
    settings = runpy.run_path(str(PROJECT / f"recipes/{recipe}.py"))[name]
    return {field.name: settings[field.name] for field in fields(ShadowConfig) if field.name in settings}


def small_config(layers: int, width: int, vocabulary: int):
    """Qwen2.5's proportions."""
    heads = max(width // 64, 2)
    sizes = dict(num_hidden_layers=layers, hidden_size=width, intermediate_size=width * 11 // 2, vocab_size=vocabulary)
    return AutoConfig.for_model(
        "qwen2", **sizes, num_attention_heads=heads, num_key_value_heads=2, tie_word_embeddings=True
    )


def random_model(config, dtype=torch.float32):
    torch.manual_seed(0)
    config.eos_token_id = 1
    with own_device():
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def word_tokenizer(size: int):
    """Token n is the word "wn"."""
    backend = Tokenizer(models.WordLevel({"?": 0, "<end>": 1} | {f"w{n}": n for n in range(2, size)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} <end> {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)


def rooms_trainer(model, vocabulary, standing, observed, peft_config=None, **changes):
    """The ALFWorld recipe's paper settings, for one rollout of `Rooms`."""
    settings = preset("shadow_alfworld", "PAPER") | dict(output_dir=tempfile.mkdtemp(), eval_strategy="no")
    settings |= dict(max_rollouts=1, save_strategy="no", save_rollouts=False, disable_tqdm=True, eval_steps=None)
    settings |= dict(logging_steps=1, fp16=ON_GPU and not has_bf16())
    tasks = Dataset.from_list([dict(seed=seed, standing=standing, observed=observed) for seed in range(16)])
    trainer = ShadowTrainer(
        model,
        ShadowConfig(**settings | changes),
        tasks,
        environment_factory=Rooms,
        processing_class=word_tokenizer(vocabulary),
        action_parser=any_action,
        peft_config=peft_config,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer
