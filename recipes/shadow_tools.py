"""SHADOW for an agent that answers questions by querying SQLite. docs/tools.md walks through it.

accelerate launch recipes/shadow_tools.py [--use_peft] [--config FILE.yaml] [--any_setting VALUE]
"""

import random
import sqlite3
import time
from dataclasses import dataclass, field

from datasets import Dataset
from transformers.utils import get_json_schema
from trl import ModelConfig, get_peft_config

from trl_agents import ShadowConfig, ShadowTrainer
from trl_agents.envs import Suite, ToolAdapter
from trl_agents.recipes import model_init_kwargs, parse_recipe, short_errors, take_tasks, train_and_report, warm_start

# No person appears in more than one split.
NAMES = {
    "train": "Ada Ben Cleo Dan Eva Finn Gus Hana Ivan Jade Kai Lena Max Nora Omar Pia Ravi Sara Tom Uma Vera Will",
    "validation": "Alan Bea Carl Dina Emil Fay Glen Hugo",
    "test": "Iris Joel Kira Liam Mona Neil Olga Paul Rosa Seth Tara Yuri",
}
CITIES = ["Oslo", "Lima", "Cairo", "Rome", "Paris", "Delhi", "Tokyo", "Berlin", "Madrid", "Dublin", "Sydney", "Boston"]
JOBS = ["baker", "nurse", "pilot", "lawyer", "teacher", "farmer", "doctor", "driver", "painter", "chemist"]
TEAMS = ["red", "blue", "green", "gold", "silver", "black", "white", "orange"]
# Each kind of question, by the column that has its answer. The floor is in a second table.
QUESTIONS = {
    "city": ["Which city does {} live in?", "Which town is home to {}?"],
    "job": ["Which job does {} have?", "What is the profession of {}?"],
    "team": ["Which team is {} in?", "What group does {} belong to?"],
    "floor": ["Which floor does {} work on?", "On what level of the building does {} sit?"],
}
# The probability that the warm start's novice looks up the column that was asked for.
NOVICE_CARE = 0.4

COMMON = dict(
    output_dir="outputs/shadow_tools", lr_scheduler_type="constant", action_mode="tool", history="transcript"
)
COMMON |= dict(max_episode_steps=4, temperature=1.0)
# These settings are untuned.
GPU = COMMON | dict(
    model_name_or_path="Qwen/Qwen2.5-1.5B-Instruct",
    tasks_per_rollout=16,
    num_generations=8,
    max_rollouts=50,
    max_completion_length=128,
    learning_rate=1e-6,
    save_steps=100,
    save_total_limit=2,
    eval_strategy="steps",
    eval_steps=40,
    with_peft=dict(lora_r=64, lora_alpha=64, lora_target_modules="all-linear", dtype="bfloat16", learning_rate=3e-6),
)
CPU = COMMON | dict(
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    warm_start_episodes=320,
    tasks_per_rollout=16,
    num_generations=4,
    updates_per_rollout=4,
    max_rollouts=24,
    max_completion_length=48,
    per_device_train_batch_size=64,
    per_device_eval_batch_size=64,
    max_packed_tokens=1024,
    entropy_coef=0.0,
    learning_rate=1.5e-5,
    lr_scheduler_type="linear",
    trainable_layers=24,
    logging_steps=4,
    with_peft=dict(trainable_layers=None, learning_rate=2e-4),
)


class Office:
    """Each task has a database of its own, so an answer can only be looked up."""

    def reset(self, seed: int, names: list[str], person: str, task_type: str, **_) -> None:
        self.close()
        rng, self._database = random.Random(seed), sqlite3.connect(":memory:")
        self._database.executescript("CREATE TABLE staff (name, city, job, team); CREATE TABLE teams (name, floor)")
        floors = dict(zip(TEAMS, rng.sample(range(1, 10), len(TEAMS)), strict=True))
        staff = {name: dict(city=rng.choice(CITIES), job=rng.choice(JOBS), team=rng.choice(TEAMS)) for name in names}
        self._database.executemany("INSERT INTO staff VALUES (?, ?, ?, ?)", [(n, *staff[n].values()) for n in names])
        self._database.executemany("INSERT INTO teams VALUES (?, ?)", floors.items())
        self._answer = str({**staff[person], "floor": floors[staff[person]["team"]]}[task_type])
        # The model writes the SQL, so it may only read, and only for so long.
        reading = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
        self._database.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY
        )
        self._database.set_progress_handler(lambda: True, 1_000_000)
        self._database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)

    def sql(self, query: str) -> str:
        """Read the tables staff(name, city, job, team) and teams(name, floor).

        Args:
            query: One SELECT.
        """
        rows = self._database.execute(query).fetchmany(10)
        return "\n".join(", ".join(map(str, row)) for row in rows) or "No rows."

    def get_reward(self, final_answer: str | None) -> float:
        return float((final_answer or "").strip(" .").lower() == self._answer.lower())

    def close(self) -> None:
        if hasattr(self, "_database"):
            self._database.close()


class OfficeQuestions(Suite):
    def __call__(self) -> ToolAdapter:
        return ToolAdapter(Office(), success_reward=1)

    def tasks(self, split: str) -> Dataset:
        rng, rows = random.Random(split), []
        for number in range(2000 if split == "train" else 200):
            names, kind = rng.sample(NAMES[split].split(), 6), list(QUESTIONS)[number % len(QUESTIONS)]
            question = rng.choice(QUESTIONS[kind]).format(person := rng.choice(names))
            prompt = [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": question}]
            task = dict(task_id=f"{split}-{number}", seed=rng.getrandbits(31), names=names, person=person)
            rows.append(task | dict(task_type=kind, prompt=prompt))
        return Dataset.from_list(rows)


def novice_chats(tasks: Dataset, seed: int, care: float = NOVICE_CARE) -> Dataset:
    """Return the chats of a novice who looks up the right person, but mostly their city, whatever was asked."""
    rng = random.Random(seed)
    office = Office()
    chats = []
    for task in tasks:
        office.reset(**task)
        messages = list(task["prompt"])
        found = task["person"]
        column = task["task_type"] if rng.random() < care else "city"
        lookups = [("team", "staff"), ("floor", "teams")] if column == "floor" else [(column, "staff")]
        for wanted, table in lookups:
            call = {"name": "sql", "arguments": {"query": f"SELECT {wanted} FROM {table} WHERE name = '{found}'"}}
            found = office.sql(**call["arguments"])
            messages.append({"role": "assistant", "content": "", "tool_calls": [{"function": call}]})
            messages.append({"role": "tool", "content": found})
        messages.append({"role": "assistant", "content": found})
        tools = [get_json_schema(office.sql)]
        chats.append(dict(task_id=task["task_id"], messages=messages, tools=tools, reward=office.get_reward(found)))
    return Dataset.from_list(chats, on_mixed_types="use_json")


@dataclass
class TaskOptions:
    warm_start_episodes: int = field(default=0, metadata={"help": "A novice's chats to imitate first. 0 is none."})
    eval_tasks: int = field(default=200, metadata={"help": "Held-out tasks to measure on."})
    eval_split: str = field(default="test", metadata={"help": "'validation' for tuning."})


def main() -> None:
    started = time.perf_counter()
    options, config, model = parse_recipe((TaskOptions, ShadowConfig, ModelConfig), gpu=GPU, cpu=CPU)
    config.model_init_kwargs = model_init_kwargs(model) | (config.model_init_kwargs or {})
    office = OfficeQuestions()
    start = model.model_name_or_path
    peft_config = get_peft_config(model)
    tasks = office.tasks("train")
    if options.warm_start_episodes:
        shown = take_tasks(tasks, options.warm_start_episodes)
        settings = dict(tasks_per_rollout=4, updates_per_rollout=1, num_train_epochs=1, learning_rate=3e-4)
        start = warm_start(start, config, lambda: novice_chats(shown, config.seed), peft_config, **settings)
    trainer = ShadowTrainer(
        model=start,
        args=config,
        environment_factory=office,
        train_dataset=tasks,
        eval_dataset=take_tasks(office.tasks("validation"), options.eval_tasks),
        peft_config=peft_config,
    )
    train_and_report(trainer, take_tasks(office.tasks(options.eval_split), options.eval_tasks), started)


if __name__ == "__main__":
    with short_errors():
        main()
