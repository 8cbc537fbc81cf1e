"""The pocket model has to learn the demo shop from rewards, in bf16."""

import tempfile

from transformers import PrinterCallback

from benchmarks.gpu_check.parts import ON_GPU, finish, preset
from trl_agents import ShadowConfig, ShadowTrainer
from trl_agents._utils.hardware import has_bf16
from trl_agents.envs import WebShop
from trl_agents.pocket import pocket_model, webshop_prompt

LEAST_GAIN = 0.4

shop = WebShop.demo()
(model, tokenizer) = pocket_model(webshop_prompt.words, 0)
half = "fp16" if ON_GPU and not has_bf16() else "bf16"
settings = dict(output_dir=tempfile.mkdtemp(), use_cpu=not ON_GPU, max_rollouts=30, save_strategy="no")
config = ShadowConfig(**preset("shadow_webshop", "POCKET") | settings | {half: True, "disable_tqdm": True})
parts = dict(environment_factory=shop, processing_class=tokenizer, prompt_builder=webshop_prompt)
trainer = ShadowTrainer(model, config, shop.tasks("train"), shop.tasks("validation"), **parts)
trainer.remove_callback(PrinterCallback)
before = trainer.evaluate()["eval_success_rate"]
trainer.train()
after = trainer.evaluate()["eval_success_rate"]
shares = trainer.player.runner.shortcuts.share_prefixes
finish(
    "passed" if after >= before + LEAST_GAIN and shares else "failed",
    f"Held-out success went from {before:.2f} to {after:.2f} in {config.max_rollouts} rollouts, in {half}. It has to "
    f"gain {LEAST_GAIN}. Prefixes were {'shared' if shares else 'not shared, which is a fault'}.",
)
