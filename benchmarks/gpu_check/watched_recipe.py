"""recipes/shadow_webshop.py as it is, and then one more evaluation, whose replies are kept in `sampled.json`."""

import json
import runpy
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import deepspeed.ops
import torch

from benchmarks.gpu_check.parts import ON_GPU, PROJECT
from trl_agents.recipes import train_and_report


def train_and_sample(trainer, tasks, *arguments, **options):
    train_and_report(trainer, tasks, *arguments, **options)
    episodes, _ = trainer.evaluate_episodes(tasks)
    responses = [step.decision.response for episode in episodes for step in episode.steps]
    seen = {
        "zero_stage": trainer.model_wrapped.zero_optimization_stage(),
        "use_vllm": trainer.args.use_vllm,
        "replies": [
            {"prompt": one.query.prompt, "reply": one.query.replies[0], "logps": one.logps} for one in responses
        ],
    }
    if trainer.is_world_process_zero():
        Path(trainer.args.output_dir, "sampled.json").write_text(json.dumps(seen))


def keep_weights_as_they_are(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


with ExitStack() as stack:
    stack.enter_context(patch("trl_agents.recipes.train_and_report", train_and_sample))
    if not ON_GPU:
        # DeepSpeed's optional extension for CPUs takes minutes to build.
        deepspeed.ops.__compatible_ops__ = {}
    if not ON_GPU and find_spec("vllm"):
        # vLLM's CPU back end repacks weights as it loads them, and could then take no new ones.
        stack.enter_context(
            patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm", keep_weights_as_they_are)
        )
    runpy.run_path(str(PROJECT / "recipes/shadow_webshop.py"), run_name="__main__")
