"""SHADOW for a support agent that is written with the OpenAI Agents SDK, and knows nothing of training.

pip install openai-agents
accelerate launch recipes/shadow_agent.py [--use_peft] [--config FILE.yaml] [--any_setting VALUE]
"""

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

# No order of one split is in another.
ORDERS = {"train": range(100, 700), "validation": range(700, 800), "test": range(800, 1000)}
COMPLAINTS = {
    "track": ["Order {} has not arrived.", "Where is my order {}?", "I am still waiting for order {}."],
    "invoice": ["The bill for order {} looks wrong.", "What did I pay for order {}?", "Order {} cost me too much."],
}
# The tool that a complaint calls for, what it finds, and the right remedy.
CASES = [
    ("track", "lost", "resend"),
    ("invoice", "charged twice", "refund"),
    ("track", "on its way", "explain"),
    ("track", "lost", "resend"),
    ("invoice", "charged twice", "refund"),
    ("invoice", "paid once", "explain"),
]
REMEDIES = ["resend", "refund", "explain"]
ALL_IS_WELL = {"track": "on its way", "invoice": "paid once"}
# How often the novice of the warm start thinks about a decision, and does not guess.
NOVICE_CARE = 0.2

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
    tasks_per_rollout=9,
    num_generations=4,
    updates_per_rollout=3,
    max_rollouts=24,
    max_completion_length=32,
    per_device_train_batch_size=64,
    per_device_eval_batch_size=64,
    entropy_coef=0.0,
    learning_rate=3e-5,
    lr_scheduler_type="linear",
    trainable_layers=12,
    logging_steps=3,
    with_peft=dict(trainable_layers=None, learning_rate=2e-4),
)


@dataclass
class Ticket:
    order: int
    statuses: dict[str, str]
    remedy: str | None = None

    def look_up(self, tool: str, order: int) -> str:
        """Like a real service, it stamps each answer with an id and the time."""
        status = self.statuses[tool] if order == self.order else "no such order"
        return json.dumps({"id": secrets.token_hex(3), "at": time.strftime("%H:%M:%S"), "status": status})


@function_tool
def track(ticket: RunContextWrapper[Ticket], order: int) -> str:
    """Find the parcel."""
    return ticket.context.look_up("track", order)


@function_tool
def invoice(ticket: RunContextWrapper[Ticket], order: int) -> str:
    """Check the payment."""
    return ticket.context.look_up("invoice", order)


@function_tool
def resolve(ticket: RunContextWrapper[Ticket], remedy: Literal["resend", "refund", "explain"]) -> str:
    """Close the ticket."""
    ticket.context.remedy = ticket.context.remedy or remedy
    return "Closed."


SUPPORT = Agent(
    name="Support",
    instructions="Look the order up, then resolve the ticket.",
    tools=[track, invoice, resolve],
    tool_use_behavior={"stop_at_tool_names": ["resolve"]},
)


async def handle_ticket(base_url, api_key, complaint, order, statuses, remedy, model="policy") -> bool:
    """Run the agent on one task, and return whether it chose the right remedy."""
    ticket = Ticket(order, statuses)
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        config = RunConfig(model=OpenAIChatCompletionsModel(model, client), tracing_disabled=True)
        await Runner.run(SUPPORT, complaint, context=ticket, run_config=config, max_turns=3)
    return ticket.remedy == remedy


def tickets(split: str) -> Dataset:
    rng = random.Random(split)
    rows = []
    for number in range(1200 if split == "train" else 198):
        tool, status, remedy = CASES[number % len(CASES)]
        order = rng.choice(ORDERS[split])
        complaint = rng.choice(COMPLAINTS[tool]).format(order)
        statuses = ALL_IS_WELL | {tool: status}
        task = dict(complaint=complaint, order=order, statuses=statuses, remedy=remedy, needed_tool=tool)
        rows.append(dict(task_id=f"{split}-{number}", task_type=remedy, **task))
    return Dataset.from_list(rows)


def novice_chats(tasks: Dataset, seed: int) -> Dataset:
    """A novice knows how to call the tools, but mostly guesses which one to call and which remedy to pick."""
    rng = random.Random(seed)
    remedies = {status: remedy for _, status, remedy in CASES}
    chats = []
    for task in tasks:
        tool = task["needed_tool"] if rng.random() < NOVICE_CARE else rng.choice(list(COMPLAINTS))
        remedy = remedies[task["statuses"][tool]] if rng.random() < NOVICE_CARE else rng.choice(REMEDIES)
        messages = [
            {"role": "system", "content": SUPPORT.instructions},
            {"role": "user", "content": task["complaint"]},
            calling(tool, order=task["order"]),
            {"role": "tool", "content": Ticket(task["order"], task["statuses"]).look_up(tool, task["order"])},
            calling("resolve", remedy=remedy),
        ]
        tools = [Converter.tool_to_openai(one) for one in SUPPORT.tools]
        reward = float(remedy == task["remedy"])
        chats.append(dict(task_id=task["task_id"], messages=messages, tools=tools, reward=reward))
    return Dataset.from_list(chats, on_mixed_types="use_json")


def calling(name: str, **arguments: object) -> dict:
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


@dataclass
class TaskOptions:
    warm_start_episodes: int = field(default=0, metadata={"help": "A novice's chats to imitate first. 0 is none."})
    eval_tasks: int = field(default=120, metadata={"help": "Held-out tasks to measure on."})
    eval_split: str = field(default="test", metadata={"help": "'validation' for tuning."})


def main() -> None:
    started = time.perf_counter()
    options, config, model = parse_recipe((TaskOptions, ShadowConfig, ModelConfig), gpu=GPU, cpu=CPU)
    config.model_init_kwargs = model_init_kwargs(model) | (config.model_init_kwargs or {})
    start = model.model_name_or_path
    peft_config = get_peft_config(model)
    tasks = tickets("train")
    if options.warm_start_episodes:
        shown = tasks.select(range(options.warm_start_episodes))
        settings = dict(tasks_per_rollout=4, updates_per_rollout=1, num_train_epochs=1, learning_rate=3e-4)
        start = warm_start(start, config, lambda: novice_chats(shown, config.seed), peft_config, **settings)
    trainer = ShadowTrainer(
        model=start,
        args=config,
        environment_factory=Harness(handle_ticket),
        train_dataset=tasks,
        eval_dataset=take_tasks(tickets("validation"), options.eval_tasks),
        peft_config=peft_config,
    )
    train_and_report(trainer, take_tasks(tickets(options.eval_split), options.eval_tasks), started)


if __name__ == "__main__":
    with short_errors():
        main()
