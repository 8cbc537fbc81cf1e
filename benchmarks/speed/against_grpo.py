"""The real `GRPOTrainer` beside `ShadowTrainer`, on the same model, tools and reward function."""

import runpy
import shutil
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.speed.measuring import measured
from trl_agents import ShadowConfig, ShadowTrainer
from trl_agents.recipes import take_tasks, warm_start

RECIPE = runpy.run_path(str(Path(__file__).parents[2] / "recipes/shadow_tools.py"))
TASKS = 6
GENERATIONS = 8
MICRO_BATCH = 4
# TRL's defaults of bf16 and checkpointing would slow it down on a CPU. It samples all 48 episodes in one batch.
SHARED = dict(
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    num_generations=GENERATIONS,
    max_completion_length=160,
    max_tool_calling_iterations=3,
    temperature=1.0,
    learning_rate=1e-5,
    max_steps=1,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
# One batch of 48 episodes and one optimizer step, in each trainer's words.
THEIRS = dict(per_device_train_batch_size=MICRO_BATCH, gradient_accumulation_steps=TASKS * GENERATIONS // MICRO_BATCH)
OURS = dict(tasks_per_rollout=TASKS, updates_per_rollout=1)
# Small groups share less, and an entropy bonus gives a gradient to the samples that have no advantage.
OUR_WORST = dict(tasks_per_rollout=24, num_generations=2, updates_per_rollout=1, entropy_coef=1e-3)


class Database:
    """The recipe's office, as TRL takes a tool class: any public method would be a tool."""

    def __init__(self):
        self.office = RECIPE["Office"]()

    def reset(self, **task):
        self.office.reset(**task)

    def sql(self, query: str) -> str:
        return self.office.sql(query)

    sql.__doc__ = RECIPE["Office"].sql.__doc__


def tool_agent(options):
    """The model has no tool calls of its own. A short warm start teaches them, and leaves room for mistakes."""
    folder = Path(options.tool_agent)
    if not folder.exists():
        tasks = take_tasks(RECIPE["OfficeQuestions"]().tasks("train"), 96)
        config = ShadowConfig(tempfile.mkdtemp(), action_mode="tool", max_episode_steps=4, max_completion_length=48)
        config.trainable_layers = 24
        config.per_device_train_batch_size = 64
        settings = dict(tasks_per_rollout=4, updates_per_rollout=1, num_train_epochs=1, learning_rate=3e-4)
        made = warm_start(options.model, config, lambda: RECIPE["novice_chats"](tasks, 0, care=1.0), **settings)
        shutil.move(made, folder)
    return str(folder)


def build(model, trainer_class, config_class, played, **settings):
    def is_right(completions, environments, **_):
        rewards = [
            one.office.get_reward(chat[-1].get("content")) for one, chat in zip(environments, completions, strict=True)
        ]
        played.extend(zip(completions, rewards, strict=True))
        return rewards

    trainer = trainer_class(
        model=model,
        args=config_class(tempfile.mkdtemp(), **SHARED | settings),
        # The four kinds of question in turn. The floor takes two calls.
        train_dataset=RECIPE["OfficeQuestions"]()
        .tasks("validation")
        .select(range(settings.get("tasks_per_rollout", TASKS))),
        environment_factory=Database,
        reward_funcs=is_right,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def train(label, model, trainer_class, config_class, **settings):
    played = []
    trainer = build(model, trainer_class, config_class, played, **settings)
    with measured(trainer.model) as cost:
        trainer.train()
    turns = fmean(sum(message["role"] == "assistant" for message in chat) for chat, _ in played)
    distinct = len({_without_ids(chat) for chat, _ in played})
    print(
        f"  {label}: {cost.cpu_seconds:.1f} CPU-seconds ({cost}). {len(played)} episodes, {distinct} distinct, "
        f"{turns:.2f} turns each, {fmean(reward for _, reward in played):.0%} solved",
        flush=True,
    )
    return cost.cpu_seconds


def _without_ids(chat):
    return str([(one.get("content"), [call["function"] for call in one.get("tool_calls", ())]) for one in chat])


def profile(model):
    trainer = build(model, ShadowTrainer, ShadowConfig, [], **OURS)
    with torch.profiler.profile() as profiler:
        trainer.train()
    print({name: round(value, 1) for name, value in trainer.state.log_history[0].items() if name.startswith("time/")})
    print(profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=12))


def against_grpo_trainer(options):
    """One rollout of the tool recipe's task and its update of all weights, on one thread."""
    model = tool_agent(options)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    if options.profile:
        profile(model)
    else:
        ours = train("ShadowTrainer", model, ShadowTrainer, ShadowConfig, **OURS)
        worst = train("the same on 24 tasks of 2 episodes", model, ShadowTrainer, ShadowConfig, **OUR_WORST)
        theirs = train("GRPOTrainer", model, GRPOTrainer, GRPOConfig, **THEIRS)
        print(f"  ratio {theirs / ours:.1f}, and {theirs / worst:.1f} for our small groups")
    torch.set_num_threads(threads)
