"""SHADOW on pictures of a BabyAI level: a 3B vision-language model on a GPU, a 256M one on a CPU.

accelerate launch recipes/shadow_babyai_pixels.py [--level NAME] [--use_peft] [--any_setting VALUE]
"""

from dataclasses import dataclass, field

from trl import ModelConfig, get_peft_config

from trl_agents import ShadowConfig, ShadowTrainer
from trl_agents.envs import BabyAI
from trl_agents.recipes import model_init_kwargs, parse_recipe, short_errors, take_tasks, train_and_report

LORA = dict(lora_r=64, lora_alpha=64, lora_target_modules="all-linear", dtype="bfloat16")
COMMON = dict(output_dir="outputs/shadow_babyai_pixels", lr_scheduler_type="constant", action_mode="choose")
# A starting point, adapted from the text recipe.
GPU = COMMON | dict(
    model_name_or_path="Qwen/Qwen2.5-VL-3B-Instruct",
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
# Each new frame takes a core seconds, so this preset shows a run's course and is too short to learn the level.
CPU = COMMON | dict(
    model_name_or_path="HuggingFaceTB/SmolVLM-256M-Instruct",
    level="GoToObjS4",
    actions="move",
    eval_tasks=8,
    tasks_per_rollout=2,
    num_generations=16,
    max_rollouts=4,
    max_episode_steps=4,
    history_length=0,
    gamma=0.9,
    logging_steps=4,
)


@dataclass
class LevelOptions:
    level: str = field(default="GoToLocal", metadata={"help": "A BabyAI level's name."})
    actions: str = field(default="all", metadata={"help": "'all' six, or only those that 'move'."})
    eval_tasks: int = field(default=500, metadata={"help": "Held-out tasks to measure on."})


def main() -> None:
    options, config, model = parse_recipe((LevelOptions, ShadowConfig, ModelConfig), gpu=GPU, cpu=CPU)
    babyai = BabyAI(options.level, options.actions, observations="pixels")
    config.model_init_kwargs = model_init_kwargs(model) | (config.model_init_kwargs or {})
    trainer = ShadowTrainer(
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
