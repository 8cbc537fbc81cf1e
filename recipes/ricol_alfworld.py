"""RICOL on ALFWorld, with feedback from the suite's expert or from a served model. The paper has no such run.

trl-agents data alfworld
accelerate launch recipes/ricol_alfworld.py [--data_dir FOLDER] [--critic_model NAME] [--any_setting VALUE]
"""

import os
from dataclasses import dataclass, field

from trl import ModelConfig, get_peft_config

from trl_agents import RICOLConfig, RICOLTrainer
from trl_agents.envs import ALFWorld
from trl_agents.recipes import model_init_kwargs, parse_recipe, short_errors, take_tasks, train_and_report
from trl_agents.reflection import EndpointCritic, ScriptedCritic

LORA = dict(lora_r=64, lora_alpha=64, lora_target_modules="all-linear", dtype="bfloat16")
COMMON = dict(output_dir="outputs/ricol_alfworld", lr_scheduler_type="constant", target="ratio")
# These sizes are untuned.
GPU = COMMON | dict(
    model_name_or_path="Qwen/Qwen2.5-1.5B-Instruct",
    history_length=2,
    tasks_per_rollout=32,
    max_rollouts=50,
    samples_per_update=64,
    max_packed_tokens=8192,
    learning_rate=1e-5,
    save_steps=50,
    save_total_limit=2,
    eval_strategy="steps",
    eval_steps=200,
    with_peft=LORA | dict(learning_rate=3e-5),
)
CPU = COMMON | dict(
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    demo_games=True,
    eval_tasks=4,
    tasks_per_rollout=4,
    max_rollouts=2,
    max_episode_steps=8,
    history_length=0,
    max_packed_tokens=768,
    learning_rate=5e-5,
    trainable_layers=8,
    logging_steps=4,
    with_peft=dict(trainable_layers=None, learning_rate=2e-4),
)


@dataclass
class Options:
    data_dir: str | None = field(default=None, metadata={"help": "The folder with json_2.1.1; else $ALFWORLD_DATA."})
    demo_games: bool = field(default=False, metadata={"help": "If no folder is named: the built-in games."})
    eval_tasks: int | None = field(default=None, metadata={"help": "Held-out games to measure on. All if unset."})
    critic_model: str | None = field(default=None, metadata={"help": "A model at --critic_url. If unset, the expert."})
    critic_url: str = field(default="http://localhost:8000/v1", metadata={"help": "Its key is $OPENAI_API_KEY."})


def main() -> None:
    options, config, model = parse_recipe((Options, RICOLConfig, ModelConfig), gpu=GPU, cpu=CPU)
    named = options.data_dir or os.environ.get("ALFWORLD_DATA")
    alfworld = ALFWorld.demo() if options.demo_games and not named else ALFWorld(options.data_dir)
    config.model_init_kwargs = model_init_kwargs(model) | (config.model_init_kwargs or {})
    unseen = take_tasks(alfworld.tasks("validation"), options.eval_tasks)
    seen = take_tasks(alfworld.tasks("test"), options.eval_tasks)
    trainer = RICOLTrainer(
        model=model.model_name_or_path,
        args=config,
        critic=EndpointCritic(options.critic_model, options.critic_url) if options.critic_model else ScriptedCritic(),
        environment_factory=alfworld,
        train_dataset=alfworld.tasks("train"),
        eval_dataset=unseen,
        peft_config=get_peft_config(model),
    )
    train_and_report(trainer, seen, wording=seen.unique("wording"), critic_uses_expert=trainer.uses_expert)


if __name__ == "__main__":
    with short_errors():
        main()
