"""SHADOW for a support agent that is written with the OpenAI Agents SDK, and knows nothing of training.

pip install openai-agents
accelerate launch recipes/shadow_agent.py [--use_peft] [--config FILE.yaml] [--any_setting VALUE]
"""

import itertools
import json
import random
import secrets
import time
from dataclasses import dataclass, field
from typing import Literal

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, RunContextWrapper, Runner, function_tool
from agents.models.chatcmpl_converter import Converter
from datasets import Dataset
from openai import AsyncOpenAI
from trl import ModelConfig, get_peft_config

from trl_agents import ShadowConfig, ShadowTrainer
from trl_agents.envs import Harness
from trl_agents.recipes import model_init_kwargs, parse_recipe, short_errors, take_tasks, train_and_report, warm_start

# No customer of one split is in another.
CUSTOMERS = {
    "train": "Ada Ben Cleo Dan Eva Finn Gus Hana Ivan Jade Kai Lena Max Nora Omar Pia Ravi Sara Tom Uma Vera Will",
    "validation": "Alan Bea Carl Dina Emil Fay Glen Hugo",
    "test": "Iris Joel Kira Liam Mona Neil Olga Paul Rosa Seth Tara Yuri",
}
CHANNELS = {"web": ["on the web", "on your web site"], "phone": ["by phone", "over the phone"]}
WISHES = {
    "track": ["Please track it.", "Can you track the parcel?"],
    "cancel": ["Please cancel it.", "I would like to cancel."],
    "refund": ["Please refund it.", "Could I have a refund?"],
}
# How often the novice of the warm start reads the request before a decision.
NOVICE_CARE = 0.4

COMMON = dict(output_dir="outputs/shadow_agent", action_mode="tool", max_episode_steps=3, temperature=1.0)
# These settings are untuned.
GPU = COMMON | dict(
    model_name_or_path="Qwen/Qwen2.5-1.5B-Instruct",
    tasks_per_rollout=16,
    num_generations=8,
    max_rollouts=30,
    max_completion_length=128,
    learning_rate=1e-6,
    lr_scheduler_type="constant",
    with_peft=dict(lora_r=64, lora_alpha=64, lora_target_modules="all-linear", dtype="bfloat16", learning_rate=3e-6),
)
CPU = COMMON | dict(
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    warm_start_episodes=160,
    tasks_per_rollout=12,
    num_generations=4,
    updates_per_rollout=3,
    max_rollouts=12,
    max_completion_length=40,
    per_device_train_batch_size=64,
    per_device_eval_batch_size=64,
    entropy_coef=0.0,
    learning_rate=2e-5,
    lr_scheduler_type="linear",
    trainable_layers=24,
    logging_steps=3,
    with_peft=dict(trainable_layers=None, learning_rate=2e-4),
)


@dataclass
class Shop:
    """It has one order. Like a real service, it stamps each answer with an id and the time."""

    customer: str
    channel: str
    order: int
    done: list[tuple[int, str]] = field(default_factory=list)

    def find(self, customer: str, channel: str) -> str:
        is_known = (customer, channel) == (self.customer, self.channel)
        return stamped(order=self.order if is_known else None)


def stamped(**fields: object) -> str:
    return json.dumps({"id": secrets.token_hex(3), "at": time.strftime("%H:%M:%S"), **fields})


@function_tool
def find(shop: RunContextWrapper[Shop], customer: str, channel: Literal["web", "phone"]) -> str:
    """Find an order."""
    return shop.context.find(customer, channel)


@function_tool
def handle(shop: RunContextWrapper[Shop], order: int, action: Literal["track", "cancel", "refund"]) -> str:
    """Act on an order."""
    shop.context.done.append((order, action))
    return stamped(done=action)


SUPPORT = Agent(
    name="Support",
    instructions="Find the order, then handle it.",
    tools=[find, handle],
    tool_use_behavior={"stop_at_tool_names": ["handle"]},
)


async def serve_customer(base_url, api_key, request, customer, channel, order, wish, model="policy") -> bool:
    """Run the agent on one task, and return whether it did what the customer wished."""
    shop = Shop(customer, channel, order)
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        config = RunConfig(model=OpenAIChatCompletionsModel(model, client), tracing_disabled=True)
        await Runner.run(SUPPORT, request, context=shop, run_config=config, max_turns=3)
    return shop.done == [(order, wish)]


def requests(split: str) -> Dataset:
    rng = random.Random(split)
    kinds = list(itertools.product(CHANNELS, WISHES))
    rows = []
    for number in range(1200 if split == "train" else 96):
        channel, wish = kinds[number % len(kinds)]
        customer = rng.choice(CUSTOMERS[split].split())
        request = f"I am {customer} and ordered {rng.choice(CHANNELS[channel])}. {rng.choice(WISHES[wish])}"
        task = dict(request=request, customer=customer, channel=channel, order=rng.randrange(10, 100), wish=wish)
        rows.append(dict(task_id=f"{split}-{number}", **task))
    return Dataset.from_list(rows)


def novice_chats(tasks: Dataset, seed: int) -> Dataset:
    """A novice knows how to call the tools, but mostly searches the web orders and tracks, whatever was asked."""
    rng = random.Random(seed)
    tools = [Converter.tool_to_openai(tool) for tool in SUPPORT.tools]
    chats = []
    for task in tasks:
        channel = task["channel"] if rng.random() < NOVICE_CARE else "web"
        action = task["wish"] if rng.random() < NOVICE_CARE else "track"
        is_found = channel == task["channel"]
        shop = Shop(task["customer"], task["channel"], task["order"])
        giving_up = {"role": "assistant", "content": "Not found."}
        messages = [
            {"role": "system", "content": SUPPORT.instructions},
            {"role": "user", "content": task["request"]},
            calling("find", customer=task["customer"], channel=channel),
            {"role": "tool", "content": shop.find(task["customer"], channel)},
            calling("handle", order=task["order"], action=action) if is_found else giving_up,
        ]
        reward = float(is_found and action == task["wish"])
        chats.append(dict(task_id=task["task_id"], messages=messages, tools=tools, reward=reward))
    return Dataset.from_list(chats, on_mixed_types="use_json")


def calling(name: str, **arguments: object) -> dict:
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


@dataclass
class TaskOptions:
    warm_start_episodes: int = field(default=0, metadata={"help": "A novice's chats to imitate first. 0 is none."})
    eval_tasks: int = field(default=96, metadata={"help": "Held-out tasks to measure on."})
    eval_split: str = field(default="test", metadata={"help": "'validation' for tuning."})


def main() -> None:
    started = time.perf_counter()
    options, config, model = parse_recipe((TaskOptions, ShadowConfig, ModelConfig), gpu=GPU, cpu=CPU)
    config.model_init_kwargs = model_init_kwargs(model) | (config.model_init_kwargs or {})
    start = model.model_name_or_path
    peft_config = get_peft_config(model)
    tasks = requests("train")
    if options.warm_start_episodes:
        shown = tasks.select(range(options.warm_start_episodes))
        settings = dict(tasks_per_rollout=4, updates_per_rollout=1, num_train_epochs=1, learning_rate=3e-4)
        start = warm_start(start, config, lambda: novice_chats(shown, config.seed), peft_config, **settings)
    trainer = ShadowTrainer(
        model=start,
        args=config,
        environment_factory=Harness(serve_customer),
        train_dataset=tasks,
        eval_dataset=take_tasks(requests("validation"), options.eval_tasks),
        peft_config=peft_config,
    )
    train_and_report(trainer, take_tasks(requests(options.eval_split), options.eval_tasks), started)


if __name__ == "__main__":
    with short_errors():
        main()
