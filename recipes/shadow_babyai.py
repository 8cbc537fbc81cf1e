"""SHADOW on a BabyAI level: a 1.5B model on GoToLocal on a GPU, a small preset on a CPU.

accelerate launch recipes/shadow_babyai.py [--level NAME] [--use_peft] [--config FILE.yaml] [--any_setting VALUE]
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from trl import ModelConfig, get_peft_config

from trl_agents import AgentTrainer, ShadowTrainer
from trl_agents.envs import BabyAI
from trl_agents.recipes import model_init_kwargs, parse_recipe, short_errors, take_tasks, train_and_report

LORA = dict(lora_r=64, lora_alpha=64, lora_target_modules="all-linear", dtype="bfloat16")
COMMON = dict(output_dir="outputs/shadow_babyai", lr_scheduler_type="constant", action_mode="choose")
# The SHADOW paper has no BabyAI runs. These are a starting point, adapted from its ALFWorld settings.
GPU = COMMON | dict(
    model_name_or_path="Qwen/Qwen2.5-1.5B-Instruct",
    tasks_per_rollout=16,
    num_generations=8,
    history_length=2,
    temperature=1.0,
    max_rollouts=150,
    samples_per_update=256,
    max_episode_steps=64,
    per_device_train_batch_size=32,
    learning_rate=1e-6,
    delta=3.0,
    entropy_coef=0.03,
    save_steps=100,
    save_total_limit=2,
    eval_strategy="steps",
    eval_steps=200,
    with_peft=LORA | dict(learning_rate=3e-6),
)
CPU = COMMON | dict(
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    level="GoToObj",
    actions="move",
    captions="terse",
    eval_tasks=64,
    tasks_per_rollout=4,
    num_generations=16,
    max_rollouts=20,
    max_episode_steps=16,
    history_length=0,
    per_device_train_batch_size=64,
    max_packed_tokens=768,
    temperature=2.0,
    entropy_coef=0.1,
    gamma=0.9,
    learning_rate=3e-5,
    trainable_layers=8,
    logging_steps=4,
    with_peft=dict(trainable_layers=None, learning_rate=2e-4),
    with_generate=dict(temperature=1.0, entropy_coef=0.001, max_completion_length=48),
)


@dataclass
class LevelOptions:
    level: str = field(default="GoToLocal", metadata={"help": "A BabyAI level's name."})
    actions: str = field(default="all", metadata={"help": "'all' six, or only those that 'move'."})
    captions: str = field(default="full", metadata={"help": "'full' or 'terse'."})
    eval_tasks: int = field(default=500, metadata={"help": "Held-out tasks to measure on."})


def main(trainer_class: type[AgentTrainer] = ShadowTrainer, adapt: Callable[[dict], dict] = dict) -> None:
    """Train and report. `adapt` converts a preset for another `trainer_class`."""
    options, config, model = parse_recipe(
        (LevelOptions, trainer_class.config_class, ModelConfig), gpu=adapt(GPU), cpu=adapt(CPU)
    )
    babyai = BabyAI(options.level, options.actions, options.captions)
    config.model_init_kwargs = model_init_kwargs(model) | (config.model_init_kwargs or {})
    trainer = trainer_class(
        model=model.model_name_or_path,
        args=config,
        environment_factory=babyai,
        train_dataset=babyai.tasks("train"),
        eval_dataset=take_tasks(babyai.tasks("validation"), options.eval_tasks),
        peft_config=get_peft_config(model),
    )
    train_and_report(trainer, take_tasks(babyai.tasks("test"), options.eval_tasks))


if __name__ == "__main__":
    with short_errors():
        main()
