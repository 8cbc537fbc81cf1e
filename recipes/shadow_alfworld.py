"""SHADOW on ALFWorld: the paper's settings on a GPU, a small preset on a CPU.

trl-agents data alfworld
accelerate launch recipes/shadow_alfworld.py [--data_dir FOLDER] [--use_peft] [--config FILE.yaml] [--setting VALUE]
accelerate launch recipes/shadow_alfworld.py --preset pocket    # a very small model on the real games, in minutes
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from transformers import AutoConfig
from trl import ModelConfig, get_peft_config

from trl_agents import AgentConfig, AgentTrainer, ShadowTrainer
from trl_agents.envs import ALFWorld
from trl_agents.pocket import alfworld_prompt, pocket_model
from trl_agents.recipes import model_init_kwargs, parse_recipe, short_errors, take_tasks, train_and_report
from trl_agents.trainers.run.files import starting_checkpoint

LORA = dict(lora_r=64, lora_alpha=64, lora_target_modules="all-linear", dtype="bfloat16")
COMMON = dict(output_dir="outputs/shadow_alfworld", lr_scheduler_type="constant", gae_lambda=0.5, dca_weight=6.0)
PAPER = COMMON | dict(
    model_name_or_path="Qwen/Qwen2.5-1.5B-Instruct",
    action_mode="generate",
    state_matching="exact",
    history_length=2,
    temperature=1.0,
    tasks_per_rollout=16,
    num_generations=8,
    max_rollouts=150,
    samples_per_update=256,
    max_episode_steps=50,
    max_prompt_length=2048,
    max_completion_length=512,
    per_device_train_batch_size=32,
    per_device_eval_batch_size=128,
    max_packed_tokens=8192,
    learning_rate=1e-6,
    weight_decay=0.01,
    delta=3.0,
    beta=0.01,
    use_bias_correction_kl=False,
    entropy_coef=0.001,
    save_steps=100,
    save_total_limit=2,
    eval_strategy="steps",
    eval_steps=200,
    with_peft=LORA | dict(learning_rate=3e-6, beta=0.0),
)
# Enough to see every part work, and far too little to learn ALFWorld.
CPU = COMMON | dict(
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    demo_games=True,
    eval_tasks=4,
    action_mode="choose",
    tasks_per_rollout=2,
    num_generations=4,
    max_rollouts=2,
    max_episode_steps=8,
    history_length=0,
    max_packed_tokens=768,
    temperature=3.0,
    entropy_coef=0.01,
    learning_rate=3e-5,
    trainable_layers=8,
    logging_steps=4,
    with_peft=dict(trainable_layers=None, learning_rate=2e-4),
    with_generate=dict(temperature=1.0, entropy_coef=0.001, max_completion_length=48),
)
POCKET = COMMON | dict(
    output_dir="outputs/pocket_alfworld",
    use_cpu=True,
    pocket_prompt=True,
    train_tasks=240,
    environment_workers=0,
    credit_method="shadow_plus",
    action_mode="choose",
    # Each action is one word, so none begins another.
    end_of_turn="",
    tasks_per_rollout=8,
    num_generations=8,
    max_rollouts=200,
    max_episode_steps=50,
    history_length=1000,
    per_device_train_batch_size=256,
    per_device_eval_batch_size=256,
    max_packed_tokens=1024,
    temperature=1.0,
    entropy_coef=0.02,
    learning_rate=5e-3,
    lr_scheduler_type="linear",
    logging_steps=20,
)
POCKET_SIZE = dict(layers=1, heads=8)


@dataclass
class GameOptions:
    data_dir: str | None = field(default=None, metadata={"help": "The folder with json_2.1.1; else $ALFWORLD_DATA."})
    demo_games: bool = field(default=False, metadata={"help": "If no folder is named: the built-in games."})
    pocket_prompt: bool = field(default=False, metadata={"help": "Rooms in a few words, for a model from nothing."})
    train_tasks: int | None = field(default=None, metadata={"help": "Games to train on, kept loaded. All if unset."})
    eval_tasks: int | None = field(default=None, metadata={"help": "Held-out games to measure on. All if unset."})


def pocket_size(config: AgentConfig) -> dict[str, int]:
    """Return the pocket model's size, which for a resumed run is its checkpoint's."""
    checkpoint = starting_checkpoint(Path(config.output_dir), config.resume_from_checkpoint)
    if checkpoint and (checkpoint / "config.json").exists():
        saved = AutoConfig.from_pretrained(checkpoint)
        return dict(layers=saved.num_hidden_layers, heads=saved.num_attention_heads)
    return POCKET_SIZE


def main(trainer_class: type[AgentTrainer] = ShadowTrainer, adapt: Callable[[dict], dict] = dict) -> None:
    """Train and report. `adapt` converts a preset for another `trainer_class`."""
    options, config, model = parse_recipe(
        (GameOptions, trainer_class.config_class, ModelConfig), gpu=adapt(PAPER), cpu=adapt(CPU), pocket=adapt(POCKET)
    )
    named = options.data_dir or os.environ.get("ALFWORLD_DATA")
    kept = {"games_in_memory": options.train_tasks} if options.train_tasks else {}
    alfworld = ALFWorld.demo() if options.demo_games and not named else ALFWorld(options.data_dir, **kept)
    policy = model.model_name_or_path
    tokenizer = None
    if policy is None:
        size = pocket_size(config)
        policy, tokenizer = pocket_model(alfworld_prompt.words, config.seed, **size)
        if size != POCKET_SIZE:
            # A checkpoint of release 0.1.0, which trained on all games.
            options.train_tasks = None
    else:
        config.model_init_kwargs = model_init_kwargs(model) | (config.model_init_kwargs or {})
    unseen = take_tasks(alfworld.tasks("validation"), options.eval_tasks)
    seen = take_tasks(alfworld.tasks("test"), options.eval_tasks)
    trainer = trainer_class(
        model=policy,
        processing_class=tokenizer,
        prompt_builder=alfworld_prompt if options.pocket_prompt else None,
        args=config,
        environment_factory=alfworld,
        train_dataset=take_tasks(alfworld.tasks("train"), options.train_tasks),
        eval_dataset=unseen,
        peft_config=get_peft_config(model),
    )
    train_and_report(trainer, seen, other_tests={"valid_unseen": unseen}, wording=seen.unique("wording"))


if __name__ == "__main__":
    with short_errors():
        main()
