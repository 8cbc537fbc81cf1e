"""recipes/shadow_webshop.py as it is, and then one more evaluation, whose replies are kept in `sampled.json`."""

import json
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

from benchmarks.gpu_check.parts import PROJECT, prepare_deepspeed, prepare_vllm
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


prepare_deepspeed()
if "--use_vllm=True" in sys.argv:
    prepare_vllm()
with patch("trl_agents.recipes.train_and_report", train_and_sample):
    runpy.run_path(str(PROJECT / "recipes/shadow_webshop.py"), run_name="__main__")
