"""Under ZeRO-3: an adapter on a model that is in no files, with an optimizer from DeepSpeed's config."""

import os

import torch
from peft import LoraConfig

from tests.tiny import make_trainer, tiny_model
from trl_agents import Agent

IDS = torch.arange(60, 70)[None]
DEEPSPEED = {
    "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
}


def check_own_base(folder):
    # accelerate refuses a second config beside the launcher's.
    del os.environ["ACCELERATE_CONFIG_DS_FIELDS"]
    parts = {"model": tiny_model(), "peft_config": LoraConfig(task_type="CAUSAL_LM")}
    trainer = make_trainer(
        folder, parts, deepspeed=DEEPSPEED, save_strategy="steps", lr_scheduler_type="constant", ddp_timeout=120
    )
    trainer.train()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    assert trainer.state.log_history[0]["learning_rate"] == 6e-3
    with trainer.gathered_model() as trained, torch.no_grad():
        expected = trained.eval()(IDS).logits
    for place in (folder, folder / "checkpoint-4"):
        assert torch.allclose(Agent.from_pretrained(place).model(IDS).logits, expected, atol=1e-5)
