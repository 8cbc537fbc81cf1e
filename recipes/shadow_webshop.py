"""SHADOW on WebShop: the paper's settings on a GPU, a small preset on a CPU.

accelerate launch recipes/shadow_webshop.py [--data_dir FOLDER] [--use_peft] [--config FILE.yaml] [--any_setting VALUE]
accelerate launch recipes/shadow_webshop.py --preset pocket    # a very small model on the real shop, in minutes
"""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from datasets import Dataset
from trl import ModelConfig, get_peft_config

from trl_agents import AgentTrainer, ShadowConfig, ShadowTrainer, collect_episodes
from trl_agents.envs import WebShop
from trl_agents.pocket import pocket_model, webshop_prompt
from trl_agents.recipes import model_init_kwargs, parse_recipe, short_errors, take_tasks, train_and_report, warm_start

LORA = dict(lora_r=64, lora_alpha=64, lora_target_modules="all-linear", dtype="bfloat16")
COMMON = dict(output_dir="outputs/shadow_webshop", lr_scheduler_type="constant", gae_lambda=0.0, dca_weight=30.0)
PAPER = COMMON | dict(
    model_name_or_path="Qwen/Qwen2.5-1.5B-Instruct",
    action_mode="generate",
    state_matching="exact",
    history_length=2,
    temperature=1.0,
    tasks_per_rollout=16,
    num_generations=8,
    max_rollouts=150,
    samples_per_update=64,
    max_episode_steps=15,
    max_prompt_length=4096,
    max_completion_length=512,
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
    eval_steps=300,
    with_peft=LORA | dict(learning_rate=3e-6, beta=0.0),
)
CPU = COMMON | dict(
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    demo_shop=True,
    pages="compact",
    warm_start_tasks=64,
    action_mode="choose",
    prompt_style="brief",
    history_length=1,
    tasks_per_rollout=3,
    num_generations=16,
    updates_per_rollout=1,
    max_rollouts=30,
    max_episode_steps=5,
    per_device_train_batch_size=64,
    max_packed_tokens=768,
    temperature=1.0,
    entropy_coef=0.3,
    learning_rate=1e-4,
    trainable_layers=8,
    logging_steps=5,
    with_peft=dict(trainable_layers=None, learning_rate=3e-4),
    with_generate=dict(prompt_style="full", entropy_coef=0.001, max_completion_length=48),
)
POCKET = COMMON | dict(
    output_dir="outputs/pocket_webshop",
    use_cpu=True,
    pocket_prompt=True,
    action_mode="choose",
    tasks_per_rollout=16,
    num_generations=8,
    max_rollouts=200,
    max_episode_steps=15,
    history_length=1000,
    per_device_train_batch_size=256,
    per_device_eval_batch_size=256,
    max_packed_tokens=512,
    temperature=1.0,
    entropy_coef=0.02,
    learning_rate=2e-3,
    lr_scheduler_type="linear",
    logging_steps=20,
)


@dataclass
class ShopOptions:
    data_dir: str | None = field(default=None, metadata={"help": "A folder with the real shop's files."})
    demo_shop: bool = field(default=False, metadata={"help": "Without --data_dir: the built-in shop, no download."})
    catalogue: str = field(default="small", metadata={"help": "'small' (1,000 products) or 'full' (1.18 million)."})
    goals: str = field(default="synthetic", metadata={"help": "'synthetic' or 'human'."})
    pages: str = field(default="original", metadata={"help": "'original' or 'compact'."})
    reward: str = field(default="success", metadata={"help": "'success' (10 or 0) or 'score' (graded)."})
    warm_start_tasks: int = field(default=0, metadata={"help": "First imitate a careless shopper on so many goals."})
    pocket_prompt: bool = field(default=False, metadata={"help": "Pages in a few words, for a model from nothing."})
    eval_tasks: int | None = field(default=None, metadata={"help": "Held-out goals to measure on. All if unset."})


def careless_shopping(shop: WebShop, count: int, config: ShadowConfig) -> Dataset:
    """Collect demonstrations that buy the right product, but with the options of any of its goals, or with none.

    They show how to shop, which random play hardly ever discovers, and leave the rewards to teach what to pick.
    """
    tasks = shop.tasks("train")
    rng = random.Random(config.seed)
    sample = tasks.select(rng.sample(range(len(tasks)), min(len(tasks), 10_000))).to_list()
    options = defaultdict(list)
    for task in sample:
        options[task["asin"]].append(task["options"])
    muddled = [
        task | {"options": rng.choice(options[task["asin"]]) if rng.random() < 0.75 else []} for task in sample[:count]
    ]
    return collect_episodes("expert", shop, muddled, max_episode_steps=config.max_episode_steps)


def main(trainer_class: type[AgentTrainer] = ShadowTrainer, adapt: Callable[[dict], dict] = dict) -> None:
    """Train and report. `adapt` converts a preset for another `trainer_class`."""
    started = time.perf_counter()
    options, config, model = parse_recipe(
        (ShopOptions, trainer_class.config_class, ModelConfig), gpu=adapt(PAPER), cpu=adapt(CPU), pocket=adapt(POCKET)
    )
    if options.demo_shop and options.data_dir is None and (options.catalogue, options.goals) == ("small", "synthetic"):
        shop = WebShop.demo(pages=options.pages, reward=options.reward)
    else:
        shop = WebShop(
            options.data_dir,
            catalogue=options.catalogue,
            goals=options.goals,
            pages=options.pages,
            reward=options.reward,
        )
    policy = model.model_name_or_path
    tokenizer = None
    if policy is None:
        policy, tokenizer = pocket_model(webshop_prompt.words, config.seed)
    else:
        config.model_init_kwargs = model_init_kwargs(model) | (config.model_init_kwargs or {})
        if options.warm_start_tasks:
            demonstrate = partial(careless_shopping, shop, options.warm_start_tasks, config)
            settings = dict(tasks_per_rollout=4, updates_per_rollout=1, num_train_epochs=1, learning_rate=2e-4)
            policy = warm_start(policy, config, demonstrate, get_peft_config(model), **settings)
    trainer = trainer_class(
        model=policy,
        processing_class=tokenizer,
        prompt_builder=webshop_prompt if options.pocket_prompt else None,
        args=config,
        environment_factory=shop,
        train_dataset=shop.tasks("train"),
        eval_dataset=take_tasks(shop.tasks("validation"), options.eval_tasks),
        peft_config=get_peft_config(model),
    )
    train_and_report(
        trainer, take_tasks(shop.tasks("test"), options.eval_tasks), started, noun_source=shop.noun_source
    )


if __name__ == "__main__":
    with short_errors():
        main()
