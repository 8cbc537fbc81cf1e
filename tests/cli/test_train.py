"""`trl-agents train`."""

import json
from pathlib import Path

import pytest

from tests.chats import dictating
from tests.tiny import tiny_tokenizer
from trl_agents import episodes_from_rollouts, load_rollouts
from trl_agents.cli import main

CODE = """
class Garden:
    def __init__(self, litres):
        self.litres = litres

    def reset(self, **_):
        pass

    def water(self, plant: str) -> str:
        return "wet"

def poured(environments, **_):
    return [garden.litres * isinstance(garden, Garden) for garden in environments]
"""
SMALL = """
output_dir: out
max_rollouts: 1
tasks_per_rollout: 1
num_generations: 2
updates_per_rollout: 1
temperature: 1
learning_rate: 1e-4
save_strategy: no
disable_tqdm: true
"""


@pytest.fixture
def train(tmp_path, monkeypatch, saved_model):
    monkeypatch.chdir(tmp_path)
    Path("garden.py").write_text(CODE)
    Path("data").mkdir()
    for split in ("train", "test"):
        row = {"prompt": [{"role": "user", "content": f"Water the {split} fern."}]}
        Path(f"data/{split}.jsonl").write_text(json.dumps(row))

    def run(lines, *flags):
        Path("run.yaml").write_text(f"model_name_or_path: {saved_model}{SMALL}{lines}")
        with dictating(tiny_tokenizer(), lambda *_: "<think>Dry.</think>Done."):
            main(["train", "--config", "run.yaml", *flags])
        return episodes_from_rollouts(load_rollouts("out"))

    return run


def test_a_file_for_trl_grpo_trains_evaluates_and_saves(train, capsys):
    lines = "dataset_name: data\nreward_funcs:\n  - think_format_reward\ngradient_accumulation_steps: 2\n"
    episodes = train(lines + "eval_strategy: epoch\nuse_peft: true\nlora_r: 2", "--num_generations", "3")
    assert [episode.rewards for episode in episodes] == [{"think_format_reward": 1.0}] * 3
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2
    assert '"eval"' in Path("out/progress.jsonl").read_text() and "The model is in" in capsys.readouterr().out
    flags = "--model_name_or_path out --tasks data/test.jsonl --reward_funcs think_format_reward --success_reward 1"
    with dictating(tiny_tokenizer(), lambda *_: "<think>Dry.</think>Done."):
        main(["eval", "none", *flags.split(), "--output_dir", "eval"])
    assert [row["success"] for row in load_rollouts("eval")] == [True]


def test_an_environment_and_its_reward_function_share_their_file(train):
    lines = "environment: garden.py:Garden\nenvironment_options: {litres: 4}\nreward_funcs: garden.py:poured\n"
    assert [episode.total_reward for episode in train(lines + "tasks: data/train.jsonl")] == [4, 4]


def test_a_suite_brings_its_tasks_to_any_trainer(train):
    lines = "trainer: ppo\nenvironment: babyai\nenvironment_options:\n  level: GoToObj\nmax_episode_steps: 1\n"
    episodes = train(lines + "action_mode: choose\nprompt_style: brief\nvalue_warmup_rollouts: 0")
    assert (
        "go to" in episodes[0].goal and json.loads(Path("out/agent_config.json").read_text())["run"]["method"] == "PPO"
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("reward_func: x", "did you mean reward_funcs"),
        ("reward_funcs: [kindness]", "no reward function 'kindness'. Use accuracy_reward"),
        ("trainer: dpo", "`trainer`"),
        ("trainer: ricol", "`critic` is needed"),
        ("lora_r: 4", "`use_peft`"),
        ("tasks: data/train.jsonl", "Pass `reward_funcs`"),
        ("tasks: data/train.jsonl\ndataset_name: data", "Keep one of them"),
        ("tasks: data/train.jsonl\neval_strategy: epoch", "`validation_tasks`"),
        ("dataset_name: data\ndataset_train_split: all", "splits are: train, test"),
        ("max_rollouts: 2", "`max_rollouts` is set twice, at lines 3 and 11"),
    ],
)
def test_a_mistake_is_named(train, lines, message):
    with pytest.raises(SystemExit, match=message):
        train(lines)
