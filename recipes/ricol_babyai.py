"""RICOL on a BabyAI level: the paper's setting on GPUs, a small preset with a scripted critic on a CPU.

accelerate launch recipes/ricol_babyai.py [--critic scripted|local|endpoint] [--config FILE.yaml] [--any_setting VALUE]

The paper's critic needs GPUs of its own. Hide them from the launcher, and serve it first:
CUDA_VISIBLE_DEVICES=4,5,6,7 vllm serve meta-llama/Llama-3.1-70B-Instruct --host 127.0.0.1 --tensor-parallel-size 4
"""

from dataclasses import dataclass, field

from trl import ModelConfig, get_peft_config

from trl_agents import RICOLConfig, RICOLTrainer
from trl_agents.envs import BabyAI
from trl_agents.recipes import model_init_kwargs, parse_recipe, short_errors, take_tasks, train_and_report
from trl_agents.reflection import Critic, EndpointCritic, LocalCritic, ScriptedCritic

LORA = dict(lora_r=64, lora_alpha=64, lora_target_modules="all-linear", dtype="bfloat16")
COMMON = dict(output_dir="outputs/ricol_babyai", lr_scheduler_type="constant", history_length=0)
# The paper gives the task, the models, the kind of feedback and the ten iterations. The sizes are ours, and untuned.
# So is LoRA, with which the policy fits one GPU. Full training takes `--use_peft false`, and fp32 weights.
PAPER = COMMON | dict(
    model_name_or_path="meta-llama/Llama-3.1-8B-Instruct",
    use_peft=True,
    critic="endpoint",
    feedback_style="verdict",
    max_rollouts=10,
    tasks_per_rollout=64,
    max_episode_steps=16,
    samples_per_update=64,
    learning_rate=1e-5,
    save_steps=16,
    save_total_limit=2,
    eval_strategy="steps",
    eval_steps=48,
    with_peft=LORA | dict(learning_rate=3e-5),
)
CPU = COMMON | dict(
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    level="GoToObj",
    actions="move",
    captions="terse",
    eval_tasks=64,
    critic="scripted",
    target="ratio",
    tasks_per_rollout=8,
    max_rollouts=14,
    max_episode_steps=16,
    per_device_train_batch_size=64,
    max_packed_tokens=768,
    learning_rate=5e-5,
    trainable_layers=8,
    logging_steps=4,
    with_peft=dict(trainable_layers=None, learning_rate=2e-4),
)


@dataclass
class Options:
    level: str = field(default="GoToLocal", metadata={"help": "A BabyAI level's name."})
    actions: str = field(default="all", metadata={"help": "'all' six, or only those that 'move'."})
    captions: str = field(default="full", metadata={"help": "'full' or 'terse'."})
    eval_tasks: int = field(default=500, metadata={"help": "Held-out tasks to measure on."})
    critic: str = field(default="scripted", metadata={"choices": ["scripted", "local", "endpoint"]})
    critic_model: str = field(default="meta-llama/Llama-3.1-70B-Instruct", metadata={"help": "At the endpoint."})
    local_critic: str = field(default="HuggingFaceTB/SmolLM2-1.7B-Instruct", metadata={"help": "Its name or path."})
    critic_url: str = field(default="http://localhost:8000/v1", metadata={"help": "Its key is $OPENAI_API_KEY."})
    critic_max_tokens: int = field(default=256, metadata={"help": "Most tokens in a model critic's reply."})
    critic_lookahead: int = field(default=15, metadata={"help": "Most later steps that a model critic is shown."})
    critic_accuracy: float = field(default=1.0, metadata={"help": "How often the scripted critic is right."})
    feedback_style: str = field(default="name", metadata={"help": "'name' the best action, or give a 'verdict'."})


def make_critic(options: Options) -> Critic:
    if options.critic == "scripted":
        return ScriptedCritic(options.critic_accuracy, options.feedback_style)
    settings = dict(
        style=options.feedback_style, max_new_tokens=options.critic_max_tokens, lookahead=options.critic_lookahead
    )
    if options.critic == "local":
        return LocalCritic(options.local_critic, **settings)
    return EndpointCritic(options.critic_model, options.critic_url, **settings)


def main() -> None:
    options, config, model = parse_recipe((Options, RICOLConfig, ModelConfig), gpu=PAPER, cpu=CPU)
    babyai = BabyAI(options.level, options.actions, options.captions)
    config.model_init_kwargs = model_init_kwargs(model) | (config.model_init_kwargs or {})
    trainer = RICOLTrainer(
        model=model.model_name_or_path,
        args=config,
        critic=make_critic(options),
        environment_factory=babyai,
        train_dataset=babyai.tasks("train"),
        eval_dataset=take_tasks(babyai.tasks("validation"), options.eval_tasks),
        peft_config=get_peft_config(model),
    )
    test_tasks = take_tasks(babyai.tasks("test"), options.eval_tasks)
    train_and_report(trainer, test_tasks, critic_uses_expert=trainer.uses_expert)


if __name__ == "__main__":
    with short_errors():
        main()
